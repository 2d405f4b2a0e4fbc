"""Computing only the rows that a slice, a gather or a stride goes on to read.

A sweep from the results back finds, for each value, the picks that all of its readers agree on.
The nodes that can pass them on to their operands form regions, and each region that gains is
written anew.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from prelite_passes.ir import Module, Node, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ops.facts import Dim, Symbol
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import (
    LEAST_GAIN,
    Edit,
    Editor,
    copy_of,
    edit_functions,
    elements,
    with_dims,
)
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.axes import (
    CONVOLUTIONS,
    RESHAPES,
    operand_axes,
    stride_option,
)
from prelite_passes.optimization.less_work.picks import (
    PICKING,
    Pick,
    Picks,
    cut_of,
    picked,
    picked_dims,
    reshaped,
    sizes_for,
)
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, require
from prelite_passes.targets import Target
from prelite_passes.tflite.work import PRODUCTS_PER_COPY, work_of


@dataclass
class _Plan:
    """The positions of its result that a node will compute, and those that it needs to read."""

    result: dict[int, Pick] = field(default_factory=dict)
    operands: dict[int, dict[int, Pick]] = field(default_factory=dict)
    """The picks for each operand, by the operand's position."""
    strides: dict[int, int] = field(default_factory=dict)
    """The new strides of a convolution, by axis."""

    def ask(self, position: int, axis: int, pick: Pick) -> None:
        self.operands.setdefault(position, {})[axis] = pick


def _discards_rows(node: Node) -> bool:
    if node.op in PICKING:
        return all(map(tensors.is_constant, node.inputs[1:]))
    return any(_skipped_axes(node))


def _skipped_axes(node: Node) -> Iterator[int]:
    """Yield the axes along which a convolution skips rows, as it has one tap and a stride."""
    if node.op in CONVOLUTIONS and len(weights := node.inputs[1].type.shape or ()) == 4:
        yield from (at for at in (1, 2) if weights[at] == 1 < node.attrs.get(stride_option(at), 1))


@rewrites_graph(because="the rows that a slice, a gather or a stride discards need not be computed")
def unread_rows(module: Module, context: Context, target: Target, budget: SizeBudget) -> int:
    return edit_functions(module, context, target, budget, _discards_rows, _sweep)


def _sweep(editor: Editor) -> None:
    plans = _plans(editor)
    for region in _regions(editor, plans):
        if _gain(editor, region, plans) >= LEAST_GAIN:
            editor.attempt(lambda edit: _Writer(edit, plans).write(region))  # noqa: B023


def _plans(editor: Editor) -> dict[Node, _Plan]:
    plans: dict[Node, _Plan] = {}
    wanted: dict[Value, Picks] = {value: {} for value in editor.function.body.results}

    def keep_origins(dims: list[Dim]) -> None:
        wanted.update({editor.origins[dim][0]: {} for dim in dims if dim in editor.origins})

    for node in reversed(editor.nodes):
        if node.op == "tfl.shape" and editor.is_movable(node):
            keep_origins(list(editor.dims(node.inputs[0])))
            continue
        picks = wanted.get(node.outputs[0], {}) if node.outputs else {}
        plan = _plan(editor, node, picks) if picks or _discards_rows(node) else _Plan()
        if plan.result or plan.operands:
            plans[node] = plan
            dims = picked_dims(editor.dims(node.output), plan.result)
            is_reshape = node.op in RESHAPES | PICKING
            opened = [dim for dim in dims if isinstance(dim, Symbol)]
            if node.op == "tfl.broadcast_to" or (is_reshape and len(opened) > 1):
                keep_origins(dims)
        for position, value in enumerate(node.inputs):
            asked = plan.operands.get(position, {})
            wanted[value] = dict(asked.items() & wanted.get(value, asked).items())
    return plans


def _plan(editor: Editor, node: Node, picks: Picks) -> _Plan:
    plan = _Plan()
    scales = (value.type.quantization for value in node.outputs)
    if not editor.is_movable(node) or any(each and not each.is_per_tensor for each in scales):
        return plan
    if cut := cut_of(editor, node):
        plan.operands = {0: dict(cut.picks)}
        for axis, pick in picks.items():
            if (source := cut.sources[axis]) is not None and source not in cut.picks:
                plan.result[axis] = plan.operands[0][source] = pick
        return plan
    for axis in _skipped_axes(node):
        if isinstance(size := editor.dims(node.inputs[0])[axis], int):
            plan.ask(0, axis, Pick(range(0, size, node.attrs[stride_option(axis)])))
            plan.strides[axis] = 1
    for axis, pick in picks.items():
        if axis in plan.strides:
            continue
        if (axes := operand_axes(editor, node, axis)) is not None:
            plan.result[axis] = pick
            for position, at in axes.items():
                plan.ask(position, at, pick)
        elif stride := _stride_for(editor, node, axis, pick):
            plan.result[axis], plan.strides[axis] = pick, stride
    return plan


def _stride_for(editor: Editor, node: Node, axis: int, pick: Pick) -> int | None:
    """The stride with which a convolution computes just these rows."""
    if node.op not in CONVOLUTIONS or axis not in (1, 2) or not isinstance(pick.rows, range):
        return None
    sizes = [size for size in editor.dims(node.output)[1:3] if isinstance(size, int)]
    keys = "stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"
    if len(sizes) < 2 or any(node.attrs.get(key, 1) != 1 for key in keys):
        return None
    step = pick.rows.step
    return step if step > 1 and pick.rows == range(0, sizes[axis - 1], step) else None


def _regions(editor: Editor, plans: dict[Node, _Plan]) -> Iterator[list[Node]]:
    """Yield each connected group of narrowed nodes and their readers, in execution order."""

    def neighbours(node: Node) -> list[Node]:
        sources = [v.node for v in node.inputs if v.node in plans and plans[v.node].result]
        is_narrowed = node in plans and plans[node].result
        return [*sources, *(editor.uses.readers(node.output) if is_narrowed else ())]

    seen: set[Node] = set()
    for node, plan in plans.items():
        if plan.result and node not in seen:
            seen |= (region := ancestors([node], neighbours))
            yield sorted(region, key=editor.positions.__getitem__)


def _elements(editor: Editor, value: Value, picks: Picks) -> int:
    dims = enumerate(editor.dims(value))
    return elements(len(picks[axis].rows) if axis in picks else dim for axis, dim in dims)


def _gain(editor: Editor, region: list[Node], plans: dict[Node, _Plan]) -> float:
    """The work that is left out, less twice the copying that is added."""
    gain, copies = 0.0, set()
    for node in (each for each in region if each in plans):
        plan = plans[node]
        whole, part = (_elements(editor, node.output, each) for each in ({}, plan.result))
        if node.op not in RESHAPES:
            each = work_of(node) / max(1, math.prod(tensors.default_shape(node.output)))
            gain += (whole - part) * max(1, each / PRODUCTS_PER_COPY)
        for position, picks in plan.operands.items():
            value = node.inputs[position]
            made = plans[value.node].result if value.node in plans else {}
            if made != picks and not tensors.is_constant(value) and node.op not in PICKING:
                copies.add((value, _elements(editor, value, picks)))
    return gain - 2 * sum(size for _, size in copies)


class _Writer:
    def __init__(self, edit: Edit, plans: dict[Node, _Plan]) -> None:
        self._edit, self._editor, self._plans = edit, edit.editor, plans
        self._narrowed: dict[Value, Value] = {}
        self._picked: dict[tuple[Value, frozenset[tuple[int, Pick]]], Value] = {}

    def write(self, region: list[Node]) -> None:
        edit, members = self._edit, set(region)
        for node in region:
            b = edit.before(node)
            if node.op == "tfl.shape":
                sizes = sizes_for(self._editor, b, self._editor.dims(node.inputs[0]))
                edit.replace(node.output, b.cast(b.expr(sizes), b.result_type()))
            elif self._plans[node].result:
                self._narrowed[node.output] = self._node(b, node).value
            else:
                edit.replace(node.output, self._node(b, node))
        read = {value for made in edit.made.values() for n in made.nodes for value in n.inputs}
        cut = {v for node in region for v in node.inputs if tensors.is_constant(v)} - read
        edit.removed = members | {
            value.node for value in cut if members.issuperset(self._editor.uses.readers(value))
        }

    def _operand(self, b: TfliteBuilder, value: Value, picks: Picks) -> Expr:
        if (key := (value, frozenset(picks.items()))) not in self._picked:
            if value in self._narrowed:
                picks = dict(picks.items() - self._plans[value.node].result.items())
            self._picked[key] = picked(b, b.wrap(self._narrowed.get(value, value)), picks).value
        return b.wrap(self._picked[key])

    def _node(self, b: TfliteBuilder, node: Node) -> Expr:
        editor, plan = self._editor, self._plans[node]
        dims = picked_dims(editor.dims(node.output), plan.result)
        x, *rest = (
            self._operand(b, value, plan.operands.get(at, {}))
            for at, value in enumerate(node.inputs)
        )
        if (cut := cut_of(editor, node)) and cut.sources == list(range(x.rank)):
            return x
        if cut or node.op in RESHAPES:
            require(x.value.type.quantization == node.output.type.quantization, "it rescales")
            return reshaped(editor, b, x, dims)
        if node.op == "tfl.broadcast_to":
            rest = [b.expr(sizes_for(editor, b, dims))]
        changes: dict[str, object] = {stride_option(at): n for at, n in plan.strides.items()}
        if max(plan.strides.values(), default=1) > 1 and node.attrs.get("padding") == "SAME":
            taps = [rest[0].need_size(axis, "the window") for axis in (1, 2)]
            x = b.op("tfl.pad", x, [[0, 0], *([(n - 1) // 2, n // 2] for n in taps), [0, 0]])
            changes["padding"] = "VALID"
        return with_dims(copy_of(b, node, [x, *rest], **changes), dims)
