"""Finding the layers that can share a loop. They wait as single nodes until all have been found."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.cleanup.simplify import Simplify, can_simplify
from prelite_passes.ir import Function, Node, Rewriter, Uses, Value, walk
from prelite_passes.ir.opcodes import HELD_LAYER
from prelite_passes.ir.traversal import ancestors, in_execution_order
from prelite_passes.pipeline import Context
from prelite_passes.recurrent.forms import SHARED, LayerWriter
from prelite_passes.recurrent.held_layers import ROLES, hold, layer_of, release
from prelite_passes.recurrent.recurrence import Output, Outputs, Recurrence
from prelite_passes.recurrent.shared_loop import SharedLoop
from prelite_passes.rewrite.builder import Builder

# `auto` shares only at a batch of 1 and within these limits, where it has always been faster.
_LEAST_STEPS = 16
_MOST_BYTES = 128 << 10
"""The most bytes of recurrent weights in a shared loop, with each layer as wide as the widest."""
_MOST_BYTES_OF_A_STACK = 96 << 10
_MOST_PADDING = 2


@dataclass
class _Group:
    nodes: list[Node]
    is_stack: bool = False


class SharingWriter(LayerWriter):
    def write_loop(self, b: Builder, layer: Recurrence) -> Outputs:
        asked = self.forms.of(layer.name)
        is_fixed = layer.steps and layer.batch and not layer.mask
        is_wanted = asked == SHARED or (
            asked == "auto" and not self.compact and _is_faster([layer])
        )
        if is_fixed and is_wanted and layer.cell.activation == "Tanh":
            return hold(b, layer)
        return super().write_loop(b, layer)

    def write_held(self, context: Context) -> bool:
        """Write the waiting layers, and return whether there were any."""
        functions = self.module.all_functions()
        holders = [f for f in functions if any(node.op == HELD_LAYER for node in walk(f))]
        if not holders:
            return False
        for function in holders:
            _fix_constant_states(function, analyze(self.module, context))
        Simplify().run(self.module, context)
        for function in holders:
            analysis, uses = analyze(self.module, context), Uses(function)
            with Rewriter(self.module, function) as rewriter:
                for group in self._groups(function, analysis):
                    self._write(group, rewriter, analysis, uses)
        return True

    def _groups(self, function: Function, analysis: Analysis) -> Iterator[_Group]:
        # In a block whose order counts, the one loop might have no place before every reader.
        is_free = can_simplify(function) and not function.body.ordered
        order = in_execution_order(function.body) if is_free else []
        free = [node for node in order if node.op == HELD_LAYER and _starts_alone(node)]
        held = (node for node in walk(function) if node.op == HELD_LAYER)
        yield from (_Group([node]) for node in held if node not in free)
        groups: list[_Group] = []
        for node in free:
            if not any(self._join(group, node, analysis) for group in groups):
                groups.append(_Group([node]))
        yield from groups

    def _join(self, group: _Group, node: Node, analysis: Analysis) -> bool:
        last, layers = group.nodes[-1], [layer_of(each) for each in (*group.nodes, node)]
        if len({(n.steps, n.batch, n.cell.kind, self.forms.of(n.name)) for n in layers}) > 1:
            return False
        is_above = _path(node.inputs[0], analysis)[0] is last.outputs[0] and _reads_in_order(
            node, analysis
        )
        is_beside = _path(node.inputs[0], analysis)[0] is _path(last.inputs[0], analysis)[0]
        if not (is_above or is_beside) or (group.nodes[1:] and is_above != group.is_stack):
            return False
        if self.forms.of(layers[0].name) == "auto" and not _is_faster(layers, is_stack=is_above):
            return False
        group.nodes.append(node)
        group.is_stack = is_above
        return True

    def _write(self, group: _Group, rewriter: Rewriter, analysis: Analysis, uses: Uses) -> None:
        layers = [release(node, analysis, uses) for node in group.nodes]
        b = Builder.before(group.nodes[0], rewriter, analysis)
        if len(layers) == 1:
            outputs = [super().write_loop(b, layers[0])]
        else:
            for at, above in enumerate(group.nodes[1:] if group.is_stack else ()):
                if not _has_other_readers(above, analysis, uses):
                    del layers[at].readers[group.nodes[at].outputs[0]]
            outputs = SharedLoop(b, layers, is_stack=group.is_stack, compact=self.compact).write()
            self._note([layer.name for layer in layers])
        for node, own in zip(group.nodes, outputs, strict=True):
            # Nothing needs a result that was not written, so any value can stand for it.
            values = [own.get(role, own[Output.HIDDEN]).value for role in ROLES]
            rewriter.substitute(node, values, [])

    def _note(self, names: list[str]) -> None:
        listed = self.remarks.layers
        for at, layer in enumerate(listed):
            if layer.name in names and layer.form == "loop":
                others = tuple(name for name in names if name != layer.name)
                form = SHARED if self.forms.of(layer.name) == SHARED else layer.form
                listed[at] = replace(layer, form=form, shared_with=others)


def _is_faster(layers: list[Recurrence], *, is_stack: bool = False) -> bool:
    units, first = [layer.cell.units for layer in layers], layers[0]
    widest = max(layer.cell.recurrent_kernel.nbytes for layer in layers)
    return (
        (first.steps or 0) >= _LEAST_STEPS
        and first.batch == 1
        and max(2, len(layers)) * widest <= (_MOST_BYTES_OF_A_STACK if is_stack else _MOST_BYTES)
        and max(units) <= _MOST_PADDING * min(units)
    )


def _starts_alone(node: Node) -> bool:
    """Whether a layer's initial states depend on no held layer, so that sharing makes no cycle."""
    return all(each.op != HELD_LAYER for each in ancestors(v.node for v in node.inputs[1:]))


def _fix_constant_states(function: Function, analysis: Analysis) -> None:
    """Replace the held layers' initial states with constants where their values are known.

    Keras takes the shape of its zeros from the layer below, and so seems to read that layer.
    """
    with Rewriter(analysis.module, function) as rewriter:
        for node in (each for each in function.body.nodes if each.op == HELD_LAYER):
            for position, state in enumerate(node.inputs[1:], 1):
                if state.node.op in ("Fill", "ZerosLike") and (known := analysis[state].constant):
                    node.inputs[position] = rewriter.before(node).constant(known)


def _path(steps: Value, analysis: Analysis) -> list[Value]:
    """Return the chain of values from the one that `steps` only rearranges to `steps` itself."""
    path = [steps]
    while not (node := path[0].node).controls and path[0] not in analysis.module.feeds:
        if node.op not in ("Transpose", "ReverseV2", "Identity"):
            break
        path.insert(0, node.inputs[0])
    return path


def _reads_in_order(node: Node, analysis: Analysis) -> bool:
    """Whether the rearrangements of the held layer's input undo each other."""
    axes = [0, 1, 2]
    for each in (value.node for value in _path(node.inputs[0], analysis)[1:]):
        order = analysis[each.inputs[1]].listed() if each.op == "Transpose" else [0, 1, 2]
        if each.op == "ReverseV2" or not order or not all(isinstance(at, int) for at in order):
            return False
        axes = [axes[at] for at in order]  # type: ignore[index]
    return axes == [0, 1, 2]


def _has_other_readers(above: Node, analysis: Analysis, uses: Uses) -> bool:
    """Whether more than the layer above needs the sequence below it."""
    path = _path(above.inputs[0], analysis)
    own = {above, *(value.node for value in path)}
    return any(
        uses.is_returned(value)
        or value.node in analysis.module.anchors
        or not own.issuperset(uses.readers(value))
        for value in path
    )
