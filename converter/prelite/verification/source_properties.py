"""This module derives `SourceProperties` from a graph whose function calls have been inlined."""

from collections.abc import Iterator, Mapping

from prelite.verification.dataflow import dataflow_of
from prelite.verification.reference import SourceProperties
from prelite_passes.analysis.flow import inference_functions, invocations, live_nodes
from prelite_passes.analysis.interfaces import is_composite, is_guarded, is_padded_nms
from prelite_passes.ir import DType, Function, Module, Node, walk
from prelite_passes.ir.calls import callee_name
from prelite_passes.ir.opcodes import CONTROL_FLOW, IFS, WHILES
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.tfl.signatures import entry_points
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ops.tfl import STATEFUL, tensorflow_op

_SHAPE_ONLY_OPS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_QUANTIZING = "FakeQuant", "Quantize", "Round"
"""The names of the ops with which a model rounds its own tensors start with these."""
_MANY_CONVOLUTIONS = 20
_UNITS_OF_ROUNDING = {DType.named("float16"): 2.0**-10, DType.named("bfloat16"): 2.0**-7}


def properties_of(module: Module, aliases: Mapping[str, str]) -> SourceProperties:
    input_independent, stubs = set(), {}
    inputs = {value.node for each in module.signatures.values() for value in each.inputs.values()}
    for name in (*module.signatures, *aliases):
        for key, value in module.signatures[aliases.get(name, name)].outputs.items():
            needed = ancestors([value.node], _sources_of_values)
            if needed.isdisjoint(inputs):
                input_independent.add((name, key))
            for node in needed:
                if stub := stub_called(module, node):
                    stubs[name, key] = stub.name
    nodes = [(f, node) for f in inference_functions(module) for node in live_nodes(module, f)]
    branches = dict(pair for f, n in nodes if not is_guarded(f) for pair in _branches(module, n))
    dtypes = {value.type.dtype for _, node in nodes for value in node.outputs}
    precision = max(unit * (dtype in dtypes) for dtype, unit in _UNITS_OF_ROUNDING.items())
    served = {
        name: module.signatures[aliases.get(name, name)] for name in (*module.signatures, *aliases)
    }
    dataflow = dataflow_of(module, served, (node for _, node in nodes))
    is_slow = sum("Conv" in node.op for _, node in nodes) >= _MANY_CONVOLUTIONS
    rounds = any(node.op.startswith(_QUANTIZING) for _, node in nodes)
    return SourceProperties(
        branches,
        frozenset(input_independent),
        stubs,
        precision,
        dataflow,
        is_slow,
        rounds_activations=rounds,
    )


def properties_of_file(module: Module) -> SourceProperties:
    """Return the properties of a source that is a TFLite file."""
    input_independent = set()
    for name, entry in entry_points(module).items():
        inputs = {value.node for value in entry.function.arguments}
        for key, value in entry.outputs.items():
            needed = ancestors([value.node], _sources_of_values)
            if needed.isdisjoint(inputs) and not any(node.op in STATEFUL for node in needed):
                input_independent.add((name, key))
    nodes = list(opcodes.all_operators(module))
    dtypes = {value.type.dtype for node in nodes for value in node.outputs}
    precision = max(unit * (dtype in dtypes) for dtype, unit in _UNITS_OF_ROUNDING.items())
    dataflow = dataflow_of(module, entry_points(module), nodes)
    rounds = any(value.type.quantization for node in nodes for value in node.inputs)
    return SourceProperties(
        {}, frozenset(input_independent), {}, precision, dataflow, rounds_activations=rounds
    )


def stub_called(module: Module, node: Node) -> Function | None:
    """Return the callee if it is a stub: a composite whose body does not define its fused op.

    Either the body's results ignore its arguments, or it is TensorFlow's padded NMS, whose result
    is undefined for boxes with swapped corners or no positive coordinate.
    """
    callee = module.functions.get(callee_name(node) or "")
    if callee is None or not is_composite(callee) or not callee.arguments:
        return None
    if is_padded_nms(callee):
        return callee
    needed = ancestors((value.node for value in callee.body.results), _sources_of_values)
    return callee if needed.isdisjoint(value.node for value in callee.arguments) else None


def _sources_of_values(node: Node) -> list[Node]:
    """List the nodes whose values, and not just whose shapes, can affect this node."""
    return (
        []
        if tensorflow_op(node) in _SHAPE_ONLY_OPS
        else [*(value.node for value in node.inputs), *node.controls]
    )


def _branches(module: Module, node: Node) -> Iterator[tuple[str, str]]:
    """Yield the function name and a description of each branch or loop body of the node.

    The name is the one in the source model, because passes may have copied the function. Functions
    that a pass created, and conditionals that guard an assertion, are skipped.
    """
    inner = (invocations(module, node) or []) if node.op in CONTROL_FLOW else []
    if any(each.op == "Assert" for one in inner for each in walk(one.function)) and node.op in IFS:
        return
    for position, each in enumerate(inner[:1] if node.op in WHILES else inner):
        if node.op in WHILES:
            what = "the loop body"
        else:
            what = f"the {('true', 'false')[position]} branch" if node.op in IFS else ""
        if signature := getattr(each.function.origin, "signature", None):
            yield signature.name, f"{what or f'branch {position}'} of '{node.name}'"
