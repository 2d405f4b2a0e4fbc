"""What passes take for granted about a `tfl` module. It is checked once, when a file is read."""

from collections.abc import Mapping
from typing import Any

from prelite_passes.errors import PreliteError
from prelite_passes.ir.attributes import Attributes, FunctionRef, Tensor
from prelite_passes.ir.calls import named_functions
from prelite_passes.ir.graph import Node
from prelite_passes.ir.module import Function, Module
from prelite_passes.ir.tfl import metadata, opcodes, tensors
from prelite_passes.ir.tfl.signatures import SIGNATURES
from prelite_passes.ir.types import DType, Type, is_static

_BY_COUNT = {
    0: "custom call call_once delegate hashtable var_handle while stablehlo_composite "
    "stablehlo_custom_call stablehlo_iota stablehlo_while",
    2: "add arg_max arg_min assign_variable atan2 batch_matmul broadcast_args broadcast_to conv_2d "
    "conv_3d cumsum depthwise_conv_2d div embedding_lookup equal expand_dims fill floor_div "
    "floor_mod fully_connected gather gather_nd greater greater_equal less less_equal logical_and "
    "logical_or maximum mean minimum mirror_pad mul not_equal pad pow prelu reduce_all reduce_any "
    "reduce_max reduce_min reduce_prod resize_bilinear resize_nearest_neighbor reverse_v2 split "
    "squared_difference sub sum tile topk_v2 transpose",
    3: "batch_to_space_nd dynamic_update_slice padv2 range scatter_nd select select_v2 slice "
    "space_to_batch_nd split_v transpose_conv",
    4: "one_hot strided_slice",
    20: "unidirectional_sequence_lstm",
}
_LEAST_OPERANDS = {
    opcodes.PREFIX + name: count for count, names in _BY_COUNT.items() for name in names.split()
}
"""The least number of operands that these ops take. Every other op needs one."""
_WITHOUT_RESULTS = frozenset(
    {opcodes.CUSTOM, opcodes.CALL_ONCE, opcodes.IF, opcodes.WHILE, opcodes.COMPOSITE}
    | {"tfl.assign_variable", "tfl.hashtable_import", "tfl.call", "tfl.stablehlo_custom_call"}
)
_SUBGRAPHS = {
    opcodes.WHILE: ("cond", "body"),
    opcodes.IF: ("then", "else"),
    opcodes.CALL_ONCE: ("init",),
}

# A form is a class, a list with the form of every item, a tuple with the form of each item, or a
# dictionary with the forms of its keys. A key that ends in "?" may be missing.
_TENSOR_FIELDS = {
    "name?": str,
    "shape?": [int],
    "is_variable?": bool,
    "range?": (float, float),
    "data?": Tensor,
    "scales_name?": str,
    "quantization?": {"details?": dict},
}
_PORTS = [(str, int)]
_MODULE = {
    f"{SIGNATURES}?": [{"key": str, "function": FunctionRef, "inputs": _PORTS, "outputs": _PORTS}],
    f"{metadata.DESCRIPTION}?": str,
    f"{metadata.METADATA}?": [{"name": str, "data": Tensor}],
    f"{metadata.UNNAMED_METADATA}?": [Tensor],
    f"{metadata.PACKED_FILES}?": Tensor,
    f"{metadata.OTHER_FIELDS}?": dict,
    f"{opcodes.SCHEMA_VERSION}?": int,
}
_FUNCTION = {
    f"{metadata.SUBGRAPH_NAME}?": str,
    f"{metadata.TENSOR_ORDER}?": Tensor,
    f"{metadata.OTHER_FIELDS}?": dict,
}
_NODE = {
    f"{tensors.FIELDS}?": [_TENSOR_FIELDS],
    f"{tensors.INTERMEDIATES}?": int,
    f"{opcodes.STATED_VERSION}?": int,
    "custom_code?": str,
    "custom_option?": Tensor,
    f"{metadata.OTHER_FIELDS}?": dict,
}


def check_tflite(module: Module) -> None:
    """Raise unless the module has the form of a TFLite file."""
    if not len(module.functions):
        raise PreliteError("a TFLite file needs at least one function")
    if module.graph.body.nodes:
        where = module.graph.where(module.graph.body.nodes[0])
        raise PreliteError("a TFLite file has no ops outside its functions", where)
    _check_attributes(module.graph.attrs, _MODULE, module.graph.where())
    for function in module.functions:
        _check_function(module, function)
    for signature in module.graph.attrs.get(SIGNATURES, ()):
        _check_signature(module, signature)


def _check_function(module: Module, function: Function) -> None:
    if function.is_declaration or len(function.blocks) != 1 or not function.body.ordered:
        raise PreliteError("a TFLite subgraph must be one block of ops", function.where())
    _check_attributes(function.attrs, _FUNCTION, function.where())
    for result in function.results:
        _check_attributes(result.attrs, {f"{tensors.OUTPUT_NAME}?": str}, function.where())
    for value in function.arguments:
        _check_attributes(value.node.attrs, _NODE, function.where())
    if any(map(tensors.is_absent, (*function.arguments, *function.body.results))):
        raise PreliteError(
            "an input or output is not a tensor that TFLite can hold", function.where()
        )
    defined = set(function.arguments)
    for node in function.body.nodes:
        _check_attributes(node.attrs, _NODE, function.where(node))
        if not defined.issuperset(node.inputs):
            raise PreliteError(f"this {node.op} reads a later op's result", function.where(node))
        if fault := _fault(module, node):
            raise PreliteError(f"this {node.op} {fault}", function.where(node))
        defined.update(node.outputs)


def _fault(module: Module, node: Node) -> str:
    if node.regions:
        return "has a region; name a function in an attribute instead"
    if unknown := [each for each in node.outputs if not _is_known(each.type)]:
        return f"has a result of type {unknown[0].type}, which TFLite cannot hold"
    if node.op in opcodes.PSEUDO_OPS:
        return _pseudo_op_fault(node)
    least = _LEAST_OPERANDS.get(node.op, 1)
    required = node.inputs[:least]
    if node.op == opcodes.FUSED_LSTM:  # Some of its gates and projections are optional.
        required = [*required[:1], *required[-2:]]
    if len(node.inputs) < least or any(map(tensors.is_absent, required)):
        return f"needs {least} operand{'s' * (least != 1)}"
    if not 0 <= node.attrs.get(tensors.INTERMEDIATES, 0) <= len(node.outputs):
        return "has more intermediates than results"
    outputs = tensors.outputs_of(node)
    if node.op not in _WITHOUT_RESULTS and (not outputs or tensors.is_absent(outputs[0])):
        return "needs a result"
    if missing := [name for name in named_functions(node.attrs) if name not in module.functions]:
        return f"names the undefined function '{missing[0]}'"
    return _control_flow_fault(module, node)


def _is_known(type: Type) -> bool:
    return isinstance(type.dtype, DType) or type.spelling == tensors.NONE.spelling


def _pseudo_op_fault(node: Node) -> str:
    if node.inputs or len(node.outputs) != 1:
        return "must have no operand and one result"
    type = node.output.type
    if (node.op == opcodes.NO_VALUE) != (type.dtype is None):
        return "must give `none` if it is tfl.no_value, and otherwise a tensor"
    if node.op not in opcodes.CONSTANTS or "data" in tensors.fields_of(node.output):
        return ""
    value = node.attrs.get("value")
    if not isinstance(value, Tensor) or not is_static(type.shape):
        return "needs a fixed shape, and the attribute 'value'"
    fits = (value.dtype, value.shape) == (type.dtype, type.shape)
    return "" if fits else "has a value of another type than its result"


def _control_flow_fault(module: Module, node: Node) -> str:
    operands = {opcodes.WHILE: len(node.inputs), opcodes.IF: len(node.inputs) - 1}
    for key in _SUBGRAPHS.get(node.op, ()):
        if not isinstance(target := node.attrs.get(key), FunctionRef):
            return f"needs a function as its attribute '{key}'"
        function = module.functions[target.name]
        results = 1 if key == "cond" else len(node.outputs)
        if (len(function.arguments), len(function.results)) != (operands.get(node.op, 0), results):
            return f"does not have the operands and results of its function '{function.name}'"
    is_uneven = node.op == opcodes.WHILE and len(node.inputs) != len(node.outputs)
    return "needs one result for each operand" if is_uneven else ""


def _check_signature(module: Module, signature: Mapping[str, Any]) -> None:
    where = f"signature {signature['key']}"
    if (function := module.functions.get(signature["function"].name)) is None:
        raise PreliteError(f"undefined function '{signature['function'].name}'", where)
    for side, count in ("inputs", len(function.arguments)), ("outputs", len(function.results)):
        for name, position in signature[side]:
            if not 0 <= position < count:
                raise PreliteError(f"the port '{name}' is not one of the function's {side}", where)


def _check_attributes(attrs: Attributes, forms: Mapping[str, Any], where: str) -> None:
    for key, form in forms.items():
        if (name := key.removesuffix("?")) in attrs and not _has_form(attrs[name], form):
            raise PreliteError(f"the attribute '{name}' is malformed", where)


def _has_form(value: Any, form: Any) -> bool:
    if isinstance(form, list):
        return isinstance(value, tuple) and all(_has_form(item, form[0]) for item in value)
    if isinstance(form, tuple):
        is_as_long = isinstance(value, tuple) and len(value) == len(form)
        return is_as_long and all(map(_has_form, value, form))
    if isinstance(form, dict):
        return isinstance(value, dict) and all(
            _has_form(value[name], inner)
            if (name := key.removesuffix("?")) in value
            else name != key
            for key, inner in form.items()
        )
    return isinstance(value, form)
