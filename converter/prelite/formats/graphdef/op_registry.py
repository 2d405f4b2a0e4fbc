"""TensorFlow's op definitions in the IR's terms, each decoded when first asked for."""

from functools import cache
from typing import Any

from prelite.formats import schema
from prelite.formats.graphdef.attributes import read_value
from prelite_passes.ir import AttrRef, DType, Type
from prelite_passes.ir.definitions import AttributeDefinition, OpDefinition, Port


def read_port(arg: Any) -> Port:
    dtype: DType | AttrRef | None = None
    if arg.type_attr:
        dtype = AttrRef(arg.type_attr)
    elif arg.type:
        dtype = DType(arg.type)
    return Port(arg.name, Type(dtype, None, "", arg.number_attr, arg.type_list_attr, arg.is_ref))


def _allowed(attribute: Any) -> tuple[Any, ...]:
    return read_value(attribute.allowed_values) if attribute.HasField("allowed_values") else ()


def read_definition(op: Any) -> OpDefinition:
    return OpDefinition(
        [read_port(arg) for arg in op.input_arg],
        [read_port(arg) for arg in op.output_arg],
        {a.name: read_value(a.default_value) for a in op.attr if a.HasField("default_value")},
        op.is_stateful,
        {a.name: AttributeDefinition(a.type, _allowed(a)) for a in op.attr},
    )


@cache
def definition(op: str) -> OpDefinition | None:
    proto = schema.op_defs().get(op)
    return None if proto is None else read_definition(proto)


class RegisteredOps:
    def get(self, op: str, /) -> OpDefinition | None:
        return definition(op)


OPS = RegisteredOps()
