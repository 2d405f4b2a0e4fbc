"""TensorFlow 1 control flow as functions."""

from dataclasses import dataclass

from prelite_passes.analysis.effects import Effects
from prelite_passes.control_flow.dead_branches import fold_switches
from prelite_passes.control_flow.extraction import (
    Extractor,
    MalformedError,
    forget_colocation,
    forward_order,
)
from prelite_passes.control_flow.frames import collapse, frames_of
from prelite_passes.control_flow.switches import Branches
from prelite_passes.ir import Function, Module, Node, Value
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.names import Names
from prelite_passes.ir.opcodes import ENTERS, EXITS, FRAME_OPS, MERGES, SWITCHES
from prelite_passes.ir.traversal import dependencies
from prelite_passes.pipeline import Context, Pass
from prelite_passes.rewrite.unwrap import unwrap_executor


@dataclass(frozen=True)
class FunctionalizeControlFlow(Pass):
    """Turn Switch, Merge, Enter, Exit and NextIteration into If, Case and While.

    A Switch on a constant, or on a default that is not fed, folds away first. A malformed frame is
    an error. A graph stays as it is, with a warning, if it writes a reference variable inside a
    loop or a branch, or if a value from inside one is fetched. The nodes that only train a
    SavedModel are removed along with the nodes that they read.
    """

    name = "functionalize-control-flow"

    def run(self, module: Module, context: Context) -> None:
        for function in module.all_functions():
            nodes = () if function.is_declaration else _live(module, function)
            if len(function.blocks) == 1 and any(node.op in FRAME_OPS for node in nodes):
                try:
                    _Functionalizer(module, context).run(function)
                except MalformedError as fault:
                    raise fault.located(function) from None


def _live(module: Module, function: Function) -> list[Node]:
    return [node for node in function.body.nodes if node not in module.housekeeping]


class _Functionalizer:
    def __init__(self, module: Module, context: Context) -> None:
        self._module = module
        self._remarks = context.remarks
        self._extractor = Extractor(module, context.ops, Effects(module, context.ops))

    def run(self, function: Function) -> None:
        module, body = self._module, function.body
        unwrap_executor(module, function, self._extractor.effects)
        before = set(body.nodes)
        self._remarks.count(
            "branches folded", fold_switches(module, function, _live(module, function))
        )
        spare = [node for node in body.nodes if node in module.housekeeping]
        # This raises on a malformed frame, even one that would stay.
        frames_of(_live(module, function))
        if obstacle := self._obstacle(function):
            message = f"TensorFlow 1 control flow stays, since {obstacle[1]}"
            self._remarks.warn(message, function.where(obstacle[0]))
        else:
            body.nodes = _live(module, function)
            self._collapse_loops(function)
            self._collapse_branches(function)
            forget_colocation(body.nodes)
        kept = [node for node in body.nodes if node not in module.housekeeping]
        body.nodes = [*kept, *_surviving_nodes(spare, set(kept))]
        gone = before.difference(body.nodes)
        module.anchors -= gone
        module.housekeeping -= gone
        module.fetches = [end for end in module.fetches if _node_of(end) not in gone]

    def _obstacle(self, function: Function) -> tuple[Node, str] | None:
        module, depths = self._module, dict[Node, int]()
        ends = [*function.body.results, *module.fetches]
        ends += [value for each in module.signatures.values() for value in each.outputs.values()]
        fetched, values = {_node_of(end) for end in ends}, set(ends)
        for node in forward_order(_live(module, function)):
            depth = max((depths.get(each, 0) for each in dependencies(node)), default=0)
            is_of_loop = any(
                each.op == "LoopCond" or each.op in ENTERS for each in dependencies(node)
            )
            if node.op in ENTERS or (node.op in SWITCHES and not _is_loop_switch(node)):
                depth += 1
            elif node.op in EXITS or (node.op in MERGES and not is_of_loop):
                depth -= 1
            depths[node] = depth
            definition = self._extractor.ops.get(node.op)
            takes_reference = definition and any(port.type.is_ref for port in definition.inputs)
            if depth > 0 and takes_reference and not node.op.startswith("Ref"):
                return node, "it writes a reference variable, which no function can"
            if depth > 0 and node in fetched and not _is_unused_pivot(node, values):
                return node, "a value from inside it is fetched"
        return None

    def _collapse_loops(self, function: Function) -> None:
        root, *frames = frames_of(function.body.nodes)
        names = Names(node.name for node in function.body.nodes)
        for frame in reversed(frames):
            assert frame.parent
            frame.parent.nodes.append(collapse(frame, self._extractor, names, self._finish))
        if frames:
            function.body.nodes = root.nodes
            self._remarks.count("loops functionalized", len(frames))

    def _collapse_branches(self, function: Function) -> None:
        for node in function.body.nodes:
            node.op = "NoOp" if node.op == "ControlTrigger" else node.op
        if any(node.op in FRAME_OPS for node in function.body.nodes):
            branches = Branches(function)
            if value := next(filter(branches.is_conditional, function.body.results), None):
                raise MalformedError(value.node, "is returned from one side of a Switch")
            self._remarks.count(
                "branches functionalized", branches.collapse(self._extractor, self._finish)
            )

    def _finish(self, function: Function) -> None:
        self._collapse_branches(function)
        self._extractor.keep_effects(function)


def _is_unused_pivot(node: Node, fetched: set[Value | Node]) -> bool:
    """Whether the node is a pivot or a frame op, none of whose outputs is fetched.

    Every `tf.cond` leaves such nodes, and with no fetch named they count as fetched.
    """
    is_pivot = node.op == "Identity" and node.inputs[0].node.op in SWITCHES
    return (is_pivot or node.op in FRAME_OPS) and fetched.isdisjoint(node.outputs)


def _is_loop_switch(node: Node) -> bool:
    return bool(node.inputs) and node.inputs[-1].node.op == "LoopCond"


def _node_of(end: Value | Node) -> Node:
    return end.node if isinstance(end, Value) else end


def _surviving_nodes(spare: list[Node], kept: set[Node]) -> list[Node]:
    """Return the `spare` nodes that depend on no removed node, directly or indirectly."""
    readers: dict[Node, list[Node]] = {}
    for node in spare:
        for each in dependencies(node):
            readers.setdefault(each, []).append(node)
    present = kept.union(spare)
    lost = [node for node in readers if node not in present and node.op != ARGUMENT]
    lost += [n for n in spare if any(v not in v.node.outputs for v in n.inputs)]
    gone = set(lost)
    for node in lost:
        lost += (fresh := [each for each in readers.get(node, ()) if each not in gone])
        gone.update(fresh)
    return [node for node in spare if node not in gone]
