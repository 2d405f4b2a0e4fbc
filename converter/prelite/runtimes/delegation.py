"""The LiteRT worker's job: find the ops that XNNPACK leaves to the plain kernels."""

import contextlib
from collections import Counter

from ai_edge_litert.interpreter import Interpreter

from prelite.formats.tflite.layout import tensors_in_order
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite_passes.ir import Block, Function, Module, Node, Tensor, Type, Value
from prelite_passes.ir.calls import named_functions
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.tflite.excerpts import unpacks_weights
from prelite_passes.tflite.summary import stored_bytes

_LARGE_BYTES = 1 << 16


def outside_xnnpack(content: bytes) -> dict[str, int]:
    """Count by name the ops that XNNPACK leaves to the plain kernels, in all subgraphs."""
    module = read_tflite(content)
    names = [opcodes.operator_name(node) for node in opcodes.all_operators(module)]
    left = (name for name, is_taken in zip(names, _verdicts(module), strict=True) if not is_taken)
    return dict(sorted(Counter(left).items()))


def taken_by_xnnpack(content: bytes) -> list[bool]:
    """Return whether XNNPACK takes each op, in the order of `opcodes.all_operators`."""
    return _verdicts(read_tflite(content))


def _verdicts(module: Module) -> list[bool]:
    """Return whether XNNPACK takes each op. This changes the module, which is then unusable."""
    every = list(opcodes.all_operators(module))
    whole = _as_one_function(module)
    _share_weights(whole)
    for value in tensors_in_order(whole):  # LiteRT fails to list a name that is not UTF-8.
        tensors.set_fields(value, name="")
    (merged := Module()).functions.add(whole)
    interpreter = Interpreter(model_content=write_tflite(merged))
    with contextlib.suppress(RuntimeError):  # Open sizes count as 1, which a kernel may refuse.
        interpreter.allocate_tensors()
    values, operators = dict(enumerate(tensors_in_order(whole))), set(opcodes.operators(whole))
    taken: set[Node] = set()
    # The interpreter lists each part that XNNPACK takes as one more op, behind the file's own.
    for part in interpreter._get_ops_details()[len(operators) :]:
        pending = [values[index] for index in part["outputs"] if index in values]
        edge = {values.get(index) for index in part["inputs"]}
        while pending:
            node = (value := pending.pop()).node
            # XNNPACK unpacks constant weights itself, and lists the unpacked ones as its inputs.
            is_inside = value not in edge or unpacks_weights(node)
            if node in operators and node not in taken and is_inside:
                taken.add(node)
                pending += node.inputs
    return [node in taken for node in every]


def _share_weights(function: Function) -> None:
    """Make all large constants of one type and shape share a buffer, to keep the file small.

    Their values do not affect what XNNPACK takes.
    """
    first: dict[Type, Tensor] = {}
    for node in function.body.nodes:
        if "value" in node.attrs and stored_bytes(node.output) > _LARGE_BYTES:
            type = Type(node.output.type.dtype, node.output.type.shape)
            node.attrs["value"] = first.setdefault(type, node.attrs["value"])


def _as_one_function(module: Module) -> Function:
    """Merge all subgraphs into one function, as the interpreter lists only the first one's ops."""
    block, results = Block(ordered=True), list[Value]()
    for function in module.functions:
        block.arguments += function.arguments
        results += function.body.results
        for node in function.body.nodes:
            if node.op == opcodes.CUSTOM or named_functions(node.attrs):
                # The op is left out: its operands become outputs, and its results inputs.
                results += node.inputs
                block.arguments += [v for v in node.outputs if not tensors.is_absent(v)]
                node.op = ARGUMENT
            else:
                block.nodes.append(node)
    whole = Function("whole", [block])
    computed = (v for v in results if v.node.op != ARGUMENT and not tensors.is_absent(v))
    tensors.set_results(whole, list(dict.fromkeys(computed)))
    return whole
