"""Finding connected ops that can work in another layout together."""

from collections.abc import Iterator, Mapping, Sequence

from prelite_passes.ir import Node, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.tfl import named
from prelite_passes.optimization.editing import Editor

REDUCTIONS = named("mean reduce_max reduce_min sum")


def axes_of(reduction: Node) -> set[int] | None:
    """Return the reduced axes, counted from the front.

    The result is None if the axes are computed, or if the rank is unknown.
    """
    shape, axes = reduction.inputs[0].type.shape, tensors.stored_array(reduction.inputs[1])
    return {int(axis) % len(shape) for axis in axes.flat} if shape and axes is not None else None


def drops_axes(node: Node) -> bool:
    return node.op in REDUCTIONS and not node.attrs.get("keep_dims")


def regions(editor: Editor, links: Mapping[Node, Sequence[Value]]) -> Iterator[list[Node]]:
    """Yield the connected groups of the nodes in `links`, each in execution order.

    `links` maps a node to its data operands. Two nodes are connected if they share such an operand,
    or if one computes it for the other. The result of a reduction that drops axes connects nothing.
    """
    seen: set[Node | Value] = set()
    for start in links:
        region, pending = [], list[Node | Value]([start])
        while pending:
            if (each := pending.pop()) in seen:
                continue
            seen.add(each)
            if isinstance(each, Node):
                region.append(each)
                pending += [*links[each], *([] if drops_axes(each) else each.outputs)]
                continue
            pending += [node for node in editor.uses.readers(each) if each in links.get(node, ())]
            if each.node in links and not drops_axes(each.node):
                pending.append(each.node)
        if region:
            yield sorted(region, key=editor.positions.__getitem__)
