"""TensorFlow 1's TensorArray ops as TensorList ops.

An array is a handle to shared storage, and a float, its flow, that orders the ops on it. The flow
becomes the list, and the handle a number that nothing reads.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from prelite_passes.analysis.constants import constant_of, source_of
from prelite_passes.analysis.effects import Effects
from prelite_passes.analysis.flow import inference_functions, invocations, live_nodes
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.control_flow.extraction import forget_colocation
from prelite_passes.control_flow.split_lists import lower_split_lists
from prelite_passes.ir import Function, Module, Node, Rewriter, ShapeAttr, Type, Value
from prelite_passes.ir.opcodes import CONTROL_FLOW, DERIVED_ATTRIBUTES, IDENTITIES, WHILES
from prelite_passes.ir.types import INT32, INT64, VARIANT
from prelite_passes.ops.effects import Effect
from prelite_passes.pipeline import Context, Pass
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.emitter import Operand
from prelite_passes.rewrite.expr import Expr
from prelite_passes.rewrite.retype import restate_results
from prelite_passes.rewrite.unshare import unshare_functions

_CREATE = "TensorArrayV3"
_WRITERS = ("TensorArrayWriteV3", "TensorArrayScatterV3", "TensorArraySplitV3")
_READERS = ("TensorArrayReadV3", "TensorArrayGatherV3", "TensorArraySizeV3", "TensorArrayConcatV3")
_CLOSE = "TensorArrayCloseV3"
_LIST = Type(VARIANT, ())


@dataclass(frozen=True)
class TensorArraysToLists(Pass):
    """Turn TensorArray ops into TensorList ops.

    Run `functionalize-control-flow` first. An array stays, with a remark, if its handle or its flow
    goes anywhere but to reads, writes, branches and loops; a gradient is such a place. Reading
    a list that `TensorArray.split` has made becomes slicing the tensor that was split.
    """

    name = "tensor-arrays-to-lists"

    def run(self, module: Module, context: Context) -> None:
        if any(n.op == _CREATE for f in module.all_functions() for n in live_nodes(module, f)):
            self._to_lists(module, context)
        lower_split_lists(module, context)

    def _to_lists(self, module: Module, context: Context) -> None:
        unshare_functions(module)
        functions = inference_functions(module)
        analysis = analyze(module, context)
        flow = _Flow(module, functions)
        arrays: dict[Node, Node] = {}
        only_read: set[Node] = set()  # These are filled at once, so their size does not matter.
        for function in functions:
            for node in (each for each in live_nodes(module, function) if each.op == _CREATE):
                handles, lists = map(flow.copies, node.outputs)
                users = flow.users(handles | lists)
                if other := next((n for n in users if not _fits(n, handles, lists)), None):
                    message = f"this TensorArray stays: {other.op} uses it"
                    context.remarks.remark(message, function.where(node))
                    continue
                arrays |= dict.fromkeys([node, *users], node)
                if sum(each.op != "TensorArrayReadV3" for each in users) == 1:
                    only_read.add(node)
                flow.retype(handles, Type(INT32, ()))
                flow.retype(lists, _LIST)
                context.remarks.count("tensor arrays lowered")
        rewriters = {function: Rewriter(module, function) for function in functions}
        sites = [(rewriters[f], n) for f in functions for n in live_nodes(module, f) if n in arrays]
        # All are built before any is replaced, since each looks at the others.
        made = [
            _as_list_op(Builder.before(n, rewriter, analysis), arrays[n], arrays[n] in only_read)
            for rewriter, n in sites
        ]
        for (rewriter, node), results in zip(sites, made, strict=True):
            rewriter.replace(node, [each.value for each in results])
        for function, rewriter in rewriters.items():
            rewriter.apply()
            forget_colocation(live_nodes(module, function))
            restate_results(function)
        _forget_effects(module, context, functions)


class _Flow:
    """The values that are copies of each other, through identities, writes, calls and loops."""

    def __init__(self, module: Module, functions: list[Function]) -> None:
        self._links: defaultdict[Value, list[Value]] = defaultdict(list)
        self._users: defaultdict[Value, list[Node]] = defaultdict(list)
        self._carriers: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in (node for function in functions for node in live_nodes(module, function)):
            inner = invocations(module, node)
            for value in (*node.inputs, *node.outputs) if inner or node.op in IDENTITIES else ():
                self._carriers[value].append(node)
            for each in inner or ():
                self._link(each.operands, each.function.arguments)
                self._link(each.function.body.results if each.gives_outputs else [], node.outputs)
            if node.op in WHILES or node.op in IDENTITIES:
                self._link(node.inputs, node.outputs)
            elif not inner:
                self._link(node.inputs[-1:] if node.op in _WRITERS else [], node.outputs)
                for value in node.inputs:
                    self._users[value].append(node)

    def copies(self, start: Value) -> set[Value]:
        found, pending = {start}, [start]
        while pending:
            pending += (fresh := set(self._links[pending.pop()]) - found)
            found |= fresh
        return found

    def users(self, values: set[Value]) -> list[Node]:
        return sorted({node for value in values for node in self._users[value]}, key=_name)

    def retype(self, values: set[Value], type: Type) -> None:
        for value in values:
            value.type = type
            value.node.attrs = value.node.attrs.without("_output_shapes")
            for node in self._carriers[value]:
                node.attrs = node.attrs.without(*DERIVED_ATTRIBUTES)
        for node in {node for value in values for node in self._carriers[value]}:
            if node.op in WHILES:
                node.attrs["output_shapes"] = tuple(ShapeAttr(v.type.shape) for v in node.outputs)

    def _link(self, first: list[Value], second: list[Value]) -> None:
        for one, other in zip(first, second, strict=False):
            self._links[one].append(other)
            self._links[other].append(one)


def _name(node: Node) -> str:
    return node.name


def _fits(node: Node, handles: set[Value], lists: set[Value]) -> bool:
    if node.op not in (*_WRITERS, *_READERS, _CLOSE) or node.inputs[0] not in handles:
        return False
    return node.op == _CLOSE or node.inputs[-1] in lists


def _as_list_op(b: Builder, array: Node, any_size: bool) -> list[Expr]:
    node, module = b.node, b.analysis.module
    shape, dtype = _element_shape(node, array), array.attrs["dtype"]
    grows = bool(array.attrs.get("dynamic_size"))

    def op(name: str, *operands: Operand, **attrs: object) -> list[Expr]:
        types = [_LIST] if node.op == _CREATE else [each.type for each in node.outputs]
        return b.unchecked(f"TensorList{name}", operands, types, **attrs)

    if node.op == _CREATE:
        return [b.expr(0), *op("Reserve", shape, node.inputs[0], element_dtype=dtype)]
    _, *operands, flow = node.inputs if node.op != _CLOSE else node.inputs * 2
    is_new = source_of(flow, module).node is array
    match node.op:
        case "TensorArrayWriteV3":
            return op("SetItem", flow, *operands, resize_if_index_out_of_bounds=grows)
        case "TensorArrayReadV3":
            return op("GetItem", flow, *operands, shape)
        case "TensorArraySizeV3":
            return op("Length", flow)
        case "TensorArrayScatterV3" if is_new and _fills(operands, array, b.analysis, any_size):
            return op("FromTensor", operands[1], shape)
        case "TensorArrayScatterV3":
            return op("ScatterIntoExistingList", flow, operands[1], operands[0])
        case "TensorArraySplitV3":
            return op("Split", operands[0], -1, operands[1])
        case "TensorArrayGatherV3" if _takes_all(operands[0], flow, array, module):
            return op("Stack", flow, shape)
        case "TensorArrayGatherV3":
            return op("Gather", flow, *operands, shape)
        case "TensorArrayConcatV3":
            return op("ConcatV2", flow, shape, b.expr([], INT64))
    return []


def _element_shape(node: Node, array: Node) -> int | list[int]:
    declared = (each.attrs.get("element_shape") for each in (node, array))
    shape = next((each.shape for each in declared if each and each.shape is not None), None)
    if shape is None and (rest := node.attrs.get("element_shape_except0")):
        shape = None if rest.shape is None else (None, *rest.shape)
    return -1 if shape is None else [-1 if size is None else size for size in shape]


def _count(indices: Value, module: Module) -> Value | int | None:
    """Return the number of indices if they are 0, 1, 2 and so on, or else None."""
    if (listed := constant_of(indices, module)) is not None:
        return len(listed) if np.array_equal(listed, np.arange(len(listed))) else None
    node = source_of(indices, module).node
    if node.op != "Range" or [constant_of(each, module) for each in node.inputs[::2]] != [0, 1]:
        return None
    return _number(node.inputs[1], module)


def _number(value: Value, module: Module) -> Value | int:
    known = constant_of(value, module)
    return source_of(value, module) if known is None else int(known)


def _fills(operands: list[Value], array: Node, analysis: Analysis, any_size: bool) -> bool:
    """Whether a scatter gives a new array all its items, in order."""
    module = analysis.module
    count, size = _count(operands[0], module), _number(array.inputs[0], module)
    if count is None or any_size or size in (count, 0):
        return count is not None
    rows = (analysis[operands[1]].dims or [None])[0]
    return rows is not None and rows == analysis[array.inputs[0]].scalar()


def _takes_all(indices: Value, flow: Value, array: Node, module: Module) -> bool:
    count = _count(indices, module)
    if isinstance(count, Value) and count.node.op == "TensorArraySizeV3":
        return source_of(count.node.inputs[-1], module) is source_of(flow, module)
    return count == _number(array.inputs[0], module) and not array.attrs.get("dynamic_size")


def _forget_effects(module: Module, context: Context, functions: list[Function]) -> None:
    """Mark as stateless the control flow that has no effects left.

    A write to an array was an effect, and a write to a list is not.
    """
    effects = Effects(module, context.ops)
    for function in functions:
        for node in live_nodes(module, function):
            if node.op in CONTROL_FLOW and "Stateless" not in node.op and not effects.of(node):
                node.op = f"Stateless{node.op}"
        if function.name and not function.public:
            results = function.body.control_results
            function.body.control_results = [n for n in results if effects.of(n) != Effect.NONE]
