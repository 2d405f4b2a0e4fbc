"""TensorFlow 1 loops: each frame, from its Enter nodes to its Exit nodes, becomes a While."""

from collections.abc import Callable
from dataclasses import dataclass, field

from prelite_passes.analysis.node_facts import declared_shapes
from prelite_passes.control_flow.extraction import (
    Extractor,
    MalformedError,
    become_copy,
    forward_order,
    plain,
    within,
)
from prelite_passes.ir import Attributes, Function, FunctionRef, Node, ShapeAttr, Value
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.names import Names
from prelite_passes.ir.opcodes import ENTERS, EXITS, MERGES, NEXT_ITERATIONS, SWITCHES
from prelite_passes.ir.traversal import dependencies
from prelite_passes.ops.effects import Effect


@dataclass(eq=False)
class Frame:
    name: str = ""
    parent: "Frame | None" = None
    nodes: list[Node] = field(default_factory=list)
    """The frame's nodes, including its Enter nodes and the Exit nodes of the frames inside it."""
    exits: list[Node] = field(default_factory=list)


def frames_of(nodes: list[Node]) -> list[Frame]:
    """Group the nodes by frame.

    The nodes outside all loops come first, and each frame comes before those inside it.
    """
    root = Frame()
    frames: dict[tuple[Frame, str], Frame] = {}
    homes: dict[Node, Frame] = {}
    for node in forward_order(nodes):
        earlier = (n for n in dependencies(node) if n.op not in NEXT_ITERATIONS)
        frame, *others = {homes.get(each, root): None for each in earlier} or [root]
        if others:
            names = " and ".join(f"'{f.name}'" if f.name else "outside" for f in (frame, others[0]))
            raise MalformedError(node, f"has inputs from different frames: {names}")
        if node.op in ENTERS:
            name = node.attrs.get("frame_name")
            if not name or len(node.inputs) != 1:
                raise MalformedError(node, "needs one input and a frame_name")
            frame = frames.setdefault((frame, name), Frame(name, frame))
        elif node.op in (*EXITS, *NEXT_ITERATIONS, "LoopCond"):
            if frame.parent is None or len(node.inputs) != 1:
                raise MalformedError(node, "is not in a loop's frame")
            if node.op in EXITS:
                frame.exits.append(node)
                frame = frame.parent
        homes[node] = frame
        frame.nodes.append(node)
    for node in nodes:
        for each in (each for each in dependencies(node) if each.op in NEXT_ITERATIONS):
            if node.op not in MERGES or homes[each] is not homes[node] or each in node.controls:
                raise MalformedError(each, "is read by something other than a Merge of its frame")
    for frame in frames.values():
        if len(tests := [node for node in frame.nodes if node.op == "LoopCond"]) != 1:
            count = f"{len(tests)} LoopCond nodes" if tests else "no LoopCond"
            raise MalformedError((tests or frame.nodes)[0], f"is in a frame with {count}")
    return [root, *frames.values()]


def collapse(
    frame: Frame, extractor: Extractor, names: Names, finish: Callable[[Function], None]
) -> Node:
    """Build the While for a frame with no frame left inside it. `finish` gets each new function."""
    enters = [node for node in frame.nodes if node.op in ENTERS]
    tests = [node for node in frame.nodes if node.op == "LoopCond"]
    carried = {node: _carried(node) for node in frame.nodes if _is_loop_merge(node)}
    starts = {enter for enter, _ in carried.values()}
    switches = [n for n in frame.nodes if n.op in SWITCHES and n.inputs[-1] is tests[0].output]
    plumbing = {*enters, *tests, *carried, *switches}
    plumbing.update(node for node in frame.nodes if node.op in NEXT_ITERATIONS)
    members = {node: None for node in frame.nodes if node not in plumbing}
    read = {value for node in (*members, *tests, *switches) for value in node.inputs}
    read.update(step.inputs[0] for _, step in carried.values())
    invariants = [each for each in enters if each not in starts or each.output in read]
    by_source = {each.inputs[0]: each for each in invariants}  # A value may enter many times.
    fixed = list(by_source.values())
    bound = {node.output: position for position, node in enumerate((*carried, *fixed))}
    bound |= {each.output: bound[by_source[each.inputs[0]].output] for each in invariants}
    positions = {}
    for switch in switches:
        if (position := bound.get(_past_copies(switch.inputs[0]))) is None:
            raise MalformedError(switch, "switches on LoopCond, but not on a value of the loop")
        if switch.outputs[0] in read:
            raise MalformedError(switch, "has a reader other than Exit on its false side")
        bound[switch.outputs[1]] = positions[switch.outputs[0]] = position
    if stray := next((node for node in carried if node.outputs[1] in read), None):
        raise MalformedError(stray, "is asked which input it took, unlike any loop's Merge")

    operands = [each.inputs[0] for each in (*(enter for enter, _ in carried.values()), *fixed)]
    shapes = [declared_shapes(node)[0] for node in (*carried, *fixed)]
    types = [plain(v.type).with_shape(shape) for v, shape in zip(operands, shapes, strict=True)]
    in_test = within([tests[0].inputs[0].node, *tests[0].controls], members)
    steps = [step for _, step in carried.values()]
    roots = [each for step in steps for each in dependencies(step)]
    in_body = within([*roots, *(node for node in members if node not in in_test)], members)
    if twice := [n for n in in_test & in_body if extractor.effects.of(n) == Effect.WRITES]:
        raise MalformedError(twice[0], "has effects, and is in both the condition and the body")

    base = frame.name.removesuffix("/while_context").strip("/") or "while"
    next_values = [*(step.inputs[0] for step in steps), *(each.output for each in fixed)]
    parts = ("cond", in_test, tests[0].inputs), ("body", in_body, next_values)
    condition, body = (
        extractor.function(f"{base}_{role}", [n for n in members if n in own], types, bound, ends)
        for role, own, ends in parts
    )
    for result, type in zip(body.results, types, strict=True):
        result.type = type
    finish(condition)
    finish(body)
    attrs = {"cond": FunctionRef(condition.name), "body": FunctionRef(body.name)}
    loop = Node(
        "While" if extractor.has_effects([condition, body]) else "StatelessWhile",
        names.fresh(base),
        operands,
        types,
        Attributes({**attrs, "output_shapes": tuple(ShapeAttr(type.shape) for type in types)}),
        tests[0].device,
        location=tests[0].location,
    )
    loop.wait_for(each for enter in enters for each in enter.controls if each.op != ARGUMENT)
    for node in frame.exits:
        if node.inputs[0] not in positions:
            raise MalformedError(node, "does not come from the false side of a Switch on LoopCond")
        become_copy(node, loop.outputs[positions[node.inputs[0]]])
    return loop


def _is_loop_merge(node: Node) -> bool:
    return node.op in MERGES and any(value.node.op in NEXT_ITERATIONS for value in node.inputs)


def _carried(merge: Node) -> tuple[Node, Node]:
    """Return the Enter and the NextIteration that a loop's Merge joins."""
    sources = sorted((value.node for value in merge.inputs), key=lambda node: node.op not in ENTERS)
    if len(sources) != 2 or sources[0].op not in ENTERS:
        raise MalformedError(merge, "must join one Enter and one NextIteration")
    return sources[0], sources[1]


def _past_copies(value: Value) -> Value:
    while value.node.op == "Identity":
        value = value.node.inputs[0]
    return value
