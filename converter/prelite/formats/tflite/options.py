"""The ops of the installed schema, and their options as attributes.

An op is `tfl.` and its name in lower case. An option keeps its name in the schema, but one that
holds a subgraph's index names a function instead: `body_subgraph_index` becomes `body`.
One that holds a flexbuffer is read as bytes, and may also be given as a dictionary.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from prelite.formats.tflite import flexbuffer, tables
from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType, FunctionRef, Node, Tensor, Type
from prelite_passes.ir.definitions import AttributeDefinition, OpDefinition, Port
from prelite_passes.ir.op_check import attribute_fault
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ops.tfl import STATEFUL
from prelite_passes.pipeline.base import nearest

OPS = {
    code: opcodes.PREFIX + name.lower()
    for code, name in tables.members(schema.BuiltinOperator).items()
}
CODES = {op: code for code, op in OPS.items()}
OTHER_TABLE = "tfl.options"
"""The attribute that names a node's table of options, if that is not its op's usual one."""

# The schema has two unions of options, as one cannot have more than 255 members.
UNIONS = {
    "builtinOptions": tables.members(schema.BuiltinOptions),
    "builtinOptions2": tables.members(schema.BuiltinOptions2),
}
_PLACES = {
    name: (union, number)
    for union, names in UNIONS.items()
    for number, name in names.items()
    if number and hasattr(schema, f"{name}T")
}
# The schema does not say which table an op takes. It is named after the op, except for these.
_SHARED_TABLES = {
    "Pool2D": "average_pool_2d max_pool_2d l2_pool_2d",
    "Reducer": "mean sum reduce_all reduce_any reduce_max reduce_min reduce_prod",
    "MaximumMinimum": "maximum minimum",
    "Random": "multinomial random_standard_normal random_uniform",
    "Conv3D": "conv_3d_transpose",
    "L2Norm": "l2_normalization",
    "SequenceRNN": "unidirectional_sequence_rnn",
}
# The generated code does not say which fields are enumerations.
_ENUMERATIONS = {
    "padding": schema.Padding,
    "fused_activation_function": schema.ActivationFunctionType,
    "weights_format": schema.FullyConnectedOptionsWeightsFormat,
    "mode": schema.MirrorPadMode,
    "kernel_type": schema.LSTMKernelType,
    "combiner": schema.CombinerType,
    "type": schema.LSHProjectionType,
}
_ELEMENT_TYPE = re.compile(r"(quantized_bias|\w+_data|(idx_)?out(put)?)_type|\w+_dtype")
_SUBGRAPH = re.compile(r"(?:(\w+)_)?subgraph(?:_index|_indices)?|called_computations")
_ALSO_ACCEPTED = frozenset({"qtype"})
"""TensorFlow's own text has these attributes, which repeat a result's type."""


@dataclass(frozen=True)
class _Option:
    field: str
    kind: AttributeDefinition
    default: Any
    """The default, in the form that the schema's field has."""
    names: Mapping[int, Any]
    """For an enumeration, the attribute value that each number stands for."""


def usual_table(op: str) -> str | None:
    return _tables_by_op().get(op.removeprefix(opcodes.PREFIX).replace("_", ""))


@cache
def _tables_by_op() -> dict[str, str]:
    own = {name.removesuffix("Options").lower(): name for name in _PLACES}
    shared = ((op, name) for name, ops in _SHARED_TABLES.items() for op in ops.split())
    return own | {op.replace("_", ""): f"{name}Options" for op, name in shared}


@cache
def _options_in(table: str | None) -> dict[str, _Option]:
    fields = tables.fields_in(getattr(schema, f"{table}T")) if table else {}
    return dict(_option(table or "", key, *field) for key, field in fields.items())


def _option(table: str, key: str, field: str, default: Any) -> tuple[str, _Option]:
    is_list = hasattr(getattr(schema, table), f"{field[0].upper()}{field[1:]}AsNumpy")
    names: Mapping[int, Any] = {}
    if match := _SUBGRAPH.fullmatch(key):
        key, kind = match[1] or key, "list(func)" if is_list else "func"
    elif is_list:
        kind = "tensor" if key.endswith("_attributes") else "list(number)"
    elif key in _ENUMERATIONS:
        kind, names = "string", tables.members(_ENUMERATIONS[key])
    elif _ELEMENT_TYPE.fullmatch(key):
        kind, names = "type", tables.DTYPES
    else:
        kind = "string" if default is None else type(default).__name__
    key = "composite_name" if key == "name" else key  # In MLIR, `name` is the node's own name.
    return key, _Option(field, AttributeDefinition(kind, tuple(names.values())), default, names)


def read_options(op: str, table: Any, function_at: Callable[[int], FunctionRef]) -> dict[str, Any]:
    name = type(table).__name__.removesuffix("T")
    options = _options_in(name)
    attrs = {
        key: _as_attribute(option, value, function_at)
        for key, option in options.items()
        if (value := getattr(table, option.field)) is not None
    }
    if options and name != usual_table(op):
        attrs[OTHER_TABLE] = name
    return attrs


def _as_attribute(option: _Option, value: Any, function_at: Callable[[int], FunctionRef]) -> Any:
    if option.names:
        if value not in option.names:
            raise PreliteError(f"the option {option.field} has the unknown value {value}")
        return option.names[value]
    match option.kind.kind:
        case "func":
            return function_at(value)
        case "list(func)":
            return tuple(map(function_at, value.tolist()))
        case "list(number)":
            return tuple(value.tolist())
        case "tensor":
            return Tensor.of(value)
        case "string":
            return tables.text_of(value)
    return value


def check_options(node: Node) -> None:
    """Raise if the node has an attribute that its op does not take, or one of the wrong kind."""
    if node.op not in CODES:
        hint = nearest(node.op, CODES) if node.op.startswith(opcodes.PREFIX) else ""
        raise PreliteError(f"TFLite has no op {node.op}", hint=hint)
    options = _options_in(_table_of(node))
    for key in _option_keys(node):
        if key not in options:
            raise PreliteError(f"{node.op} has no option '{key}'", hint=nearest(key, options))
        if options[key].kind.kind == "tensor" and isinstance(node.attrs[key], dict):
            continue
        if fault := attribute_fault(node.attrs[key], options[key].kind, takes_placeholders=False):
            raise PreliteError(f"the option '{key}' of {node.op} {fault}")


def _table_of(node: Node) -> str | None:
    if (name := node.attrs.get(OTHER_TABLE)) is None:
        return usual_table(node.op)
    if not isinstance(name, str) or name not in _PLACES:
        raise PreliteError(f"TFLite has no table of options '{name}'")
    return name


def _option_keys(node: Node) -> list[str]:
    own = (opcodes.PREFIX, "_", "custom_code", "custom_option")
    return [key for key in node.attrs if not key.startswith(own) and key not in _ALSO_ACCEPTED]


def write_options(node: Node, operator: schema.OperatorT, indices: Mapping[str, int]) -> None:
    """Store the node's options in the operator.

    `indices` are those of the subgraphs. A node that sets no option gets no table.
    """
    name, keys = _table_of(node), _option_keys(node)
    options = _options_in(name)
    if name is None or not (keys or node.origin == name or OTHER_TABLE in node.attrs):
        return
    table = getattr(schema, f"{name}T")()
    for key in keys:
        setattr(table, options[key].field, _as_field(options[key], node.attrs[key], indices))
    union, number = _PLACES[name]
    setattr(operator, union, table)
    setattr(operator, f"{union}Type", number)


def _as_field(option: _Option, value: Any, indices: Mapping[str, int]) -> Any:
    if option.names:
        return next(number for number, name in option.names.items() if name == value)
    if isinstance(value, tuple):
        return [_as_field(option, each, indices) for each in value]
    if isinstance(value, FunctionRef):
        return indices[value.name]
    if isinstance(value, dict):
        return flexbuffer.pack(value)
    if isinstance(value, Tensor):
        return np.array(tables.bytes_in(value))
    return tables.bytes_of(value) if isinstance(value, str) else value


_ANY_OPERANDS: Sequence[Port] = [Port("operands", Type(type_list_attr="_operand_types"))]
_ANY_RESULTS: Sequence[Port] = [Port("results", Type(type_list_attr="_result_types"))]


@cache
def definition(op: str) -> OpDefinition | None:
    """Return the op's definition, or None for an unknown op.

    The schema knows an op's options, but not its operands or results.
    """
    if op not in CODES and op not in opcodes.PSEUDO_OPS:
        return None
    options = _options_in(usual_table(op))
    defaults = {key: _default(option) for key, option in options.items()}
    return OpDefinition(
        _ANY_OPERANDS,
        _ANY_RESULTS,
        {key: value for key, value in defaults.items() if value is not None},
        op in STATEFUL,
        {key: option.kind for key, option in options.items()},
        optional=frozenset(options),
    )


def _default(option: _Option) -> DType | str | float | None:
    if option.names:
        default: DType | str = option.names[option.default]
        return default
    return None if option.kind.kind == "func" else option.default
