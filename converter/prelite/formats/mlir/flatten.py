"""Rewriting MLIR functions with only what a GraphDef can hold."""

import re
from itertools import islice
from typing import Any

from prelite.formats import schema
from prelite.formats.graphdef.attributes import read_value
from prelite.formats.graphdef.encoding import parse_text
from prelite.formats.graphdef.op_registry import OPS
from prelite.formats.mlir.text import is_elided, subtypes
from prelite_passes.analysis.effects import Effects
from prelite_passes.errors import PreliteError
from prelite_passes.ir import (
    Attributes,
    DType,
    Function,
    Module,
    Node,
    Opaque,
    ShapeAttr,
    Tensor,
    Type,
    Value,
    walk,
)
from prelite_passes.ir.clone import clone_function
from prelite_passes.ir.names import Names
from prelite_passes.ir.opcodes import DERIVED_ATTRIBUTES, DIRECT_CALL, WHILES
from prelite_passes.ops.effects import Effect
from prelite_passes.rewrite.outline import outline_regions
from prelite_passes.rewrite.splice import chain_effects
from prelite_passes.rewrite.unwrap import unwrap_executor

_EQUIVALENTS = {
    "arith.constant": "Const",
    "func.call": "StatefulPartitionedCall",
    "tensor.cast": "Identity",
    "tf.Placeholder.input": "Identity",
}
_MANGLED = {"tfdtype": "type: {}", "tfshape": "shape {{ {} }}", "tftensor": "tensor {{ {} }}"}
_MLIR_ONLY = ("tf_saved_model.", "signature.is_stateful", "entry_function", "gradient", "sym_")


def flattened_functions(module: Module) -> Module:
    """A module with a copy of each function: one unordered block of TensorFlow's own ops."""
    flat = Module(gradients=dict(module.gradients))
    for function in module.functions:
        flat.functions.add(clone_function(function, function.name)).public = function.public
        if len(function.blocks) > 1:
            raise PreliteError(
                "a GraphDef cannot hold a function of several blocks", function.where()
            )
        for node in walk(flat.functions[function.name]):
            node.op = _EQUIVALENTS.get(node.op, node.op)
    outline_regions(flat)
    effects = Effects(flat, OPS)
    for function in flat.functions:
        _make_order_explicit(function, effects)
        unwrap_executor(flat, function, effects)
    return flat


def _make_order_explicit(function: Function, effects: Effects) -> None:
    body = function.body
    if body.ordered:
        body.ordered = False
        chain_effects(body.nodes, effects)
        body.control_results = [node for node in body.nodes if effects.of(node) == Effect.WRITES]


def legalize(function: Function, names: Names, named: set[Node]) -> None:
    """Give a flattened function valid, unique names and attributes. `named` nodes keep theirs."""
    for position, value in enumerate(function.arguments):
        value.node.name = names.fresh(f"arg{position}")
        value.node.attrs = _plain_attributes(value.node.attrs)
    for position, result in enumerate(function.results):
        result.name = f"result{position}"
    for value in function.arguments:
        _check_type(value.type, function, None)
    function.attrs = _plain_attributes(function.attrs)
    # Nodes with a name choose first, so that no generated name takes theirs.
    for node in sorted(function.body.nodes, key=lambda node: not node.name):
        if "." in node.op or node.regions:
            raise PreliteError(f"a GraphDef cannot hold the op '{node.op}'", function.where(node))
        if node not in named:
            node.name = names.fresh(valid_name(node.name or node.op))
        for value in node.outputs:
            _check_type(value.type, function, node)
        node.attrs = _node_attributes(function, node)


def valid_name(name: str) -> str:
    return re.sub(r"^(?![A-Za-z0-9.])", "n", re.sub(r"[^A-Za-z0-9_./>-]", "_", name))


def _check_type(type: Type, function: Function, node: Node | None) -> None:
    if type.dtype is None:
        raise PreliteError(f"a GraphDef cannot hold the type {type}", function.where(node))


def checked_tensor(tensor: Tensor, where: str) -> Tensor:
    if is_elided(tensor):
        raise PreliteError(
            "the values of this constant were elided",
            where,
            "print the file again without --mlir-elide-elementsattrs-if-larger",
        )
    return tensor


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return not isinstance(value, Type) and all(map(_is_plain, value))
    return not isinstance(value, Opaque | dict)


def _plain_attributes(attrs: Attributes) -> Attributes:
    kept = {key: attrs[key] for key in attrs if not key.startswith(_MLIR_ONLY)}
    return Attributes({key: value for key, value in kept.items() if _is_plain(value)})


def _node_attributes(function: Function, node: Node) -> Attributes:
    attrs = dict(_plain_attributes(node.attrs.without("name", "device")))
    for value in attrs.values():
        if isinstance(value, Tensor):
            checked_tensor(value, function.where(node))
    if (definition := schema.op_defs().get(node.op)) is None or node.op == DIRECT_CALL:
        return Attributes(attrs)
    declared = {attr.name: attr for attr in definition.attr}
    attrs = {key: _unmangled(value) if key in declared else value for key, value in attrs.items()}
    attrs = _from_segments(node, definition) | attrs
    # TensorFlow's passes leave these stale when they change an op's operands.
    stale = (
        set(DERIVED_ATTRIBUTES) if node.attrs.function_keys() and "Dataset" not in node.op else ()
    )
    attrs = {
        key: value
        for key, value in attrs.items()
        if (key in declared or key.startswith("_")) and key not in stale
    }
    for key, attr in declared.items():
        wanted = not attr.HasField("default_value") or node.attrs.get("shape_invariant")
        if key not in attrs and wanted and (value := _from_types(node, key)) is not None:
            attrs[key] = value
    if node.op == "Const" and "value" not in attrs:
        raise PreliteError("a GraphDef cannot hold this constant", function.where(node))
    return Attributes(attrs)


def _unmangled(value: Any) -> Any:
    """Decode a type, shape or tensor that older MLIR spells as a string of protobuf text."""
    if isinstance(value, tuple):
        return tuple(map(_unmangled, value))
    prefix, _, text = value.partition("$") if isinstance(value, str) else ("", "", "")
    if prefix not in _MANGLED:
        return value
    spelled = _MANGLED[prefix].format(text).encode(errors="replace")
    return read_value(parse_text("AttrValue", spelled, f"the attribute {value[:40]!r}"))


def _from_segments(node: Node, definition: Any) -> dict[str, Any]:
    """The lengths and types of an op's lists of operands, if it has several such lists."""
    spelled = node.attrs.get("operandSegmentSizes", node.attrs.get("operand_segment_sizes"))
    text = str(spelled.content).partition(":")[2] if isinstance(spelled, Opaque) else ""
    sizes = [int(digits) for digits in re.findall(r"[0-9]{1,9}", text)]
    if isinstance(spelled, Tensor) and spelled.array is not None:
        sizes = spelled.array.ravel().tolist()
    if len(sizes) != len(definition.input_arg) or sum(sizes) != len(node.inputs):
        return {}
    attrs: dict[str, Any] = {}
    values = iter(node.inputs)
    for port, size in zip(definition.input_arg, sizes, strict=True):
        dtypes = tuple(value.type.dtype for value in islice(values, size))
        attrs |= {port.type_list_attr: dtypes, port.number_attr: size}
    attrs.pop("", None)
    return attrs


def _from_types(node: Node, key: str) -> Any:
    """An attribute that MLIR keeps in a type, and that no operand's own type repeats."""
    values: list[Value] = [*node.outputs, *node.inputs]
    inner = next((each for value in values for each in subtypes(value.type)), None)
    if key == "output_shapes" and (node.op in WHILES or not node.attrs.function_keys()):
        return tuple(ShapeAttr(value.type.shape) for value in node.outputs)
    if (node.op, key) == ("PlaceholderWithDefault", "shape"):
        return ShapeAttr(node.output.type.shape)
    if inner and node.op == "VarHandleOp":
        return {"dtype": inner.dtype, "shape": ShapeAttr(inner.shape)}.get(key)
    is_list = key == "element_dtype" and all(subtypes(value.type) for value in node.outputs)
    return inner.dtype if inner and is_list and isinstance(inner.dtype, DType) else None
