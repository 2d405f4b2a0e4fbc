"""Whether a node is one that its op's definition allows."""

from collections.abc import Mapping, Sequence
from typing import Any

from prelite_passes.ir.attributes import FunctionRef, Opaque, ShapeAttr, Tensor
from prelite_passes.ir.definitions import AttributeDefinition, OpDefinition, Port
from prelite_passes.ir.derived import missing_attributes
from prelite_passes.ir.graph import Node, Value
from prelite_passes.ir.types import AttrRef, DType

_KINDS: dict[str, Any] = {
    "string": str,
    "int": int,
    "float": float,
    "number": int | float,
    "bool": bool,
    "type": DType,
    "shape": ShapeAttr,
    "tensor": Tensor,
    "func": FunctionRef,
}


def find_fault(node: Node, definition: OpDefinition) -> str | None:
    """Describe what is wrong with the node's operands, results or attributes, or return None."""
    values = (*node.inputs, *node.outputs)
    if any(value.port is not None or not isinstance(value.type.dtype, DType) for value in values):
        return None  # The types are not known in a template, or next to an unknown op.
    attrs = {**definition.defaults, **missing_attributes(node, definition), **node.attrs}
    for key, declared in definition.attributes.items():
        if key in attrs and (fault := attribute_fault(attrs[key], declared)):
            return f"its attribute '{key}' {fault}"
    fault = _port_fault("operand", definition.inputs, node.inputs, attrs)
    fault = fault or _port_fault("result", definition.outputs, node.outputs, attrs)
    required = (key for key in definition.attributes if key not in definition.optional)
    missing = next((key for key in required if key not in attrs), None)
    return fault or (missing and f"it lacks the attribute '{missing}'")


def attribute_fault(
    value: Any, declared: AttributeDefinition, *, takes_placeholders: bool = True
) -> str | None:
    if takes_placeholders and isinstance(value, AttrRef | Opaque):
        return None
    is_list = declared.kind.startswith("list(")
    kind = _KINDS.get(declared.kind.removeprefix("list(").removesuffix(")"), object)
    items = value if isinstance(value, tuple) else (value,)
    if is_list != isinstance(value, tuple) or not all(_is_a(item, kind) for item in items):
        return f"must be of kind {declared.kind}, and is {value!r}"
    if declared.allowed and (wrong := [item for item in items if item not in declared.allowed]):
        return f"cannot be {wrong[0]}"
    return None


def _is_a(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not (kind is int and isinstance(value, bool))


def _port_fault(
    noun: str, ports: Sequence[Port], values: Sequence[Value], attrs: Mapping[str, Any]
) -> str | None:
    expected = []
    for port in ports:
        if (types := port.expand(attrs, {})) is None:
            return None
        expected += types
    if len(expected) != len(values):
        return f"it needs {len(expected)} {noun}{'s' * (len(expected) != 1)}, and has {len(values)}"
    for position, (type, value) in enumerate(zip(expected, values, strict=True)):
        wanted, found = type.dtype, value.type.dtype
        if isinstance(wanted, DType) and isinstance(found, DType) and wanted.base != found.base:
            return f"its {noun} {position} must be {wanted}, and is {found}"
    return None
