"""Reading a list that `TensorArray.split` has made, whose items may differ in length."""

from collections.abc import Iterator, Sequence

from prelite_passes.analysis.flow import invocations, live_nodes
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.list_groups import CONCATS, ListGroup, list_groups
from prelite_passes.control_flow.loop_edits import Loop
from prelite_passes.ir import Function, Module, Node, Rewriter, Value
from prelite_passes.ir.graph import argument
from prelite_passes.ir.opcodes import DERIVED_ATTRIBUTES, WHILES
from prelite_passes.ir.types import INT32
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr
from prelite_passes.rewrite.unshare import unshare_functions

_SPLIT = "TensorListSplit"
_READERS = (
    "TensorListGetItem",
    "TensorListStack",
    "TensorListGather",
    "TensorListLength",
    *CONCATS,
)


def lower_split_lists(module: Module, context: Context) -> None:
    """Turn the reads of such a list into slices of the tensor that was split.

    A list whose items are known to have one length becomes an ordinary one, which may be written.
    """
    if not any(n.op == _SPLIT for f in module.all_functions() for n in live_nodes(module, f)):
        return
    unshare_functions(module)
    analysis = analyze(module, context)
    rewriters = {function: Rewriter(module, function) for function in analysis.functions}
    for group in list_groups(analysis):
        for function, split in (pair for pair in group.nodes if pair[1].op == _SPLIT):
            if reason := _lower(group, function, split, rewriters, analysis):
                context.remarks.declined.setdefault(_SPLIT, reason)
                context.remarks.remark(f"this {_SPLIT} stays: {reason}", function.where(split))
    for rewriter in rewriters.values():
        rewriter.apply()


def _lower(
    group: ListGroup,
    function: Function,
    split: Node,
    rewriters: dict[Function, Rewriter],
    analysis: Analysis,
) -> str | None:
    """Rewrite one split and the reads of its list, or return the reason why it has to stay."""
    if not analysis[split.inputs[0]].dims:
        return "the rank of its tensor is unknown"
    b = Builder.before(split, rewriters[function], analysis)
    tensor, _, lengths = map(b.wrap, split.inputs)
    if (known := lengths.constant) is not None and len(set(known.tolist())) == 1:
        items = b.reshape(tensor, [len(known), int(known[0]), *tensor.sizes[1:]])
    else:
        readers = [pair for pair in group.nodes if pair[1] is not split]
        if other := next((node for _, node in readers if node.op not in _READERS), None):
            return f"its items may differ in length, and {other.op} uses it"
        calls = list(_calls_below(function, group, analysis.module))
        reached = {function, *(callee for _, _, callees in calls for callee in callees)}
        if group.escapes or not reached.issuperset(each for each, _ in readers):
            return "its items may differ in length, and it leaves the function that makes it"
        passed = {function: [tensor.value, lengths.value]}
        for caller, call, callees in calls:
            added = [_pass_in(call, callees, each, rewriters, analysis) for each in passed[caller]]
            passed |= {callee: list(own) for callee, *own in zip(callees, *added, strict=True)}
        for each, node in readers:
            at = Builder.before(node, rewriters[each], analysis)
            results = _read(at, *map(at.wrap, passed[each]))
            rewriters[each].replace(node, [result.value for result in results])
        items = lengths  # Nothing reads the list now, but loops and branches still pass it on.
    (made,) = b.unchecked("TensorListFromTensor", [items, -1], [split.output.type])
    rewriters[function].replace(split, [made.value])
    return None


def _calls_below(
    function: Function, group: ListGroup, module: Module
) -> Iterator[tuple[Function, Node, list[Function]]]:
    """The loops, branches and calls that pass the list down from this function, outermost first."""
    callers = [function]
    for caller in callers:
        for node in live_nodes(module, caller):
            if node in group.carriers and (inner := invocations(module, node)):
                callers += (callees := [each.function for each in inner])
                yield caller, node, callees


def _pass_in(
    call: Node,
    callees: Sequence[Function],
    value: Value,
    rewriters: dict[Function, Rewriter],
    analysis: Analysis,
) -> list[Value]:
    """Give a node one more operand. Returns the new argument of each function that it runs."""
    if call.op in WHILES:
        Loop(analysis.module, call).carry(value)
    else:
        call.inputs.append(value)
        call.attrs = call.attrs.without(*DERIVED_ATTRIBUTES)
        for callee in callees:
            callee.arguments.append(argument(rewriters[callee].names.fresh("split"), value.type))
            callee.attrs = callee.attrs.without("_input_shapes")
    for callee in callees:
        analysis.assume(callee.arguments[-1], analysis[value])
    return [callee.arguments[-1] for callee in callees]


def _read(b: Builder, tensor: Expr, lengths: Expr) -> list[Expr]:
    node = b.node
    if node.op in CONCATS:
        return [tensor, lengths]
    if node.op == "TensorListLength":
        return [b.expr(lengths.size(0))]
    lengths = b.cast(lengths, INT32)
    starts = b.op("Cumsum", lengths, 0, exclusive=True)
    if node.op != "TensorListStack":
        starts, lengths = (b.gather(each, node.inputs[1]) for each in (starts, lengths))
    if node.op == "TensorListGetItem":
        return [b.gather(tensor, starts + b.range(lengths))]
    # TensorFlow stacks only items of one length.
    return [b.gather(tensor, starts[:, None] + b.range(b.max(b.concat([lengths, [0]], 0), 0)))]
