"""Clearing away what hides a graph's dataflow."""

from dataclasses import dataclass

from prelite_passes.analysis.effects import Effects
from prelite_passes.analysis.flow import inference_functions, invocations, owned_functions
from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.ir import Function, Module, Node, Rewriter, Uses, Value
from prelite_passes.ir.opcodes import DERIVED_ATTRIBUTES, FRAME_OPS, WHILES
from prelite_passes.ir.traversal import ancestors, in_execution_order
from prelite_passes.ir.types import DType
from prelite_passes.ops.effects import HANDLES, Effect
from prelite_passes.pipeline import Context, Pass
from prelite_passes.rewrite.unshare import unshare_functions


@dataclass(frozen=True)
class Simplify(Pass):
    """Drop identities, needless control edges, and the nodes and loop values that nothing needs.

    Two nodes stay in order if both have effects and one of them writes. Composites, and functions
    with TensorFlow 1 control flow, are left alone.
    """

    name = "simplify"

    def run(self, module: Module, context: Context) -> None:
        unshare_functions(module)
        effects = Effects(module, context.ops)
        owned = owned_functions(module)
        functions = [each for each in inference_functions(module) if can_simplify(each)]
        has_writes = Effect.WRITES in map(effects.of_function, inference_functions(module))
        for function in functions:
            _relax_order(module, function, effects, has_writes=has_writes)
            _forward_identities(module, function)
        # Pruning a loop frees nodes on both sides of it, and so other loops' values.
        pruned = True
        while pruned:
            pruned = False
            for function in functions:
                context.remarks.count("nodes dropped", _drop_dead_nodes(module, function, effects))
                loops = [node for node in function.body.nodes if node.op in WHILES]
                uses = Uses(function)
                for loop in loops:
                    inner = [each.function for each in invocations(module, loop) or ()]
                    if inner and all(f.name in owned and can_simplify(f) for f in inner):
                        pruned |= _prune_loop(module, loop, inner, uses, effects)


def can_simplify(function: Function) -> bool:
    if is_guarded(function) or len(function.blocks) != 1:
        return False
    return not any(
        node.op in FRAME_OPS or node.op.startswith("tf_") for node in function.body.nodes
    )


def _relax_order(module: Module, function: Function, effects: Effects, *, has_writes: bool) -> None:
    """Keep an order between two nodes only if both have effects, and one of them writes."""
    body = function.body
    if body.ordered:
        return
    nodes = [node for node in in_execution_order(body) if node not in module.housekeeping]
    kinds = {node: Effect.NONE if node.op in HANDLES else effects.of(node) for node in nodes}
    anything_writes = Effect.WRITES in kinds.values()
    ends = [*body.control_results, *(value.node for value in body.results)]
    # A graph's fetches are run one at a time, so each keeps its own effects.
    is_graph = not function.name or "entry_function" in function.attrs
    apart = {*module.anchors, *ends} if is_graph else set()
    before: dict[Node, dict[Node, None]] = {}  # The nearest nodes with effects, as ordered sets.
    for node in nodes:
        earlier: dict[Node, None] = {}
        for other in (*(v.node for v in node.inputs), *node.controls) if anything_writes else ():
            earlier |= before.get(other, {})
        if kinds[node] == Effect.WRITES:
            node.controls, before[node] = list(earlier), {node: None}
            continue
        waits = kinds[node] == Effect.READS or node in apart or bool(node.regions)
        node.controls = [each for each in earlier if kinds[each] == Effect.WRITES] if waits else ()
        before[node] = earlier | {node: None} if kinds[node] == Effect.READS else earlier
    if not is_graph:
        last = {each: None for end in ends for each in before.get(end, {})}
        body.control_results = [each for each in last if kinds[each] == Effect.WRITES]
        # A write that waits for a call waits only for its control results, so reads must be those.
        needed = ancestors(value.node for value in body.results) if has_writes else ()
        body.control_results += [n for n in nodes if kinds[n] == Effect.READS and n in needed]


def _forward_identities(module: Module, function: Function) -> None:
    with Rewriter(module, function) as rewriter:
        for node in function.body.nodes:
            is_copy = node.op in ("Identity", "IdentityN", "StopGradient") and not node.controls
            is_end = node in module.anchors or node in function.body.control_results
            # A template's list operands do not pair up.
            is_paired = len(node.inputs) == len(node.outputs)
            if is_copy and is_paired and not is_end and not any(map(_is_reference, node.inputs)):
                rewriter.substitute(node, node.inputs, [value.node for value in node.inputs])


def _is_reference(value: Value) -> bool:
    """Whether the value is a reference variable, which TensorFlow 1 reads with an Identity."""
    dtype = value.type.dtype
    return value.node.op.startswith("Variable") or (isinstance(dtype, DType) and dtype.is_reference)


def _required(module: Module, function: Function, effects: Effects) -> list[Node]:
    """The nodes that run whether or not the function's results are used."""
    body = function.body
    if not function.name:
        return [node for node in body.nodes if node in module.anchors or not module.anchors]
    return [*body.control_results, *(n for n in body.nodes if effects.of(n) == Effect.WRITES)]


def _drop_dead_nodes(module: Module, function: Function, effects: Effects) -> int:
    body = function.body
    live = ancestors([*_required(module, function, effects), *(v.node for v in body.results)])
    count = len(body.nodes)
    body.nodes = [node for node in body.nodes if node in live]
    return count - len(body.nodes)


def _prune_loop(
    module: Module, loop: Node, inner: list[Function], uses: Uses, effects: Effects
) -> bool:
    """Drop the loop values that nothing needs, and return whether any were dropped."""
    if loop in module.anchors:
        return False
    body, condition = inner
    needed = ancestors([condition.body.results[0].node, *_required(module, condition, effects)])
    needed |= ancestors(_required(module, body, effects))
    kept: list[int] = []
    while True:
        wanted = [
            position
            for position, output in enumerate(loop.outputs)
            if uses.is_used(output) or any(f.arguments[position].node in needed for f in inner)
        ]
        if wanted == kept:
            break
        kept = wanted
        needed |= ancestors(body.body.results[position].node for position in kept)
    if len(kept) in (0, len(loop.outputs)):
        return False
    for values in (
        loop.inputs,
        loop.outputs,
        body.arguments,
        condition.arguments,
        body.body.results,
    ):
        values[:] = [values[position] for position in kept]
    body.results = [body.results[position] for position in kept]
    for position, output in enumerate(loop.outputs):
        output.index = position
    shapes = loop.attrs.get("output_shapes")
    loop.attrs = loop.attrs.without(*DERIVED_ATTRIBUTES)
    if shapes:
        loop.attrs["output_shapes"] = tuple(shapes[position] for position in kept)
    for function in inner:
        _drop_dead_nodes(module, function, effects)
    return True
