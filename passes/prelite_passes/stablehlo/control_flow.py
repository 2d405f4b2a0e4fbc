"""Loops and branches.

JAX's `scan` is a loop with a counter, which reads rows of its inputs and writes rows of its
outputs. It becomes the loop that TensorFlow would write, so that the recurrent finder knows it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from prelite_passes.ir import Block, Node, Value
from prelite_passes.ir.traversal import nested_blocks
from prelite_passes.ir.types import INT32, VARIANT
from prelite_passes.rewrite.rules import Expr
from prelite_passes.stablehlo.layout import flipped, reshaped
from prelite_passes.stablehlo.linear import ZERO, Linear
from prelite_passes.stablehlo.program import name_of, region_of
from prelite_passes.stablehlo.translator import (
    Translated,
    Translator,
    dtype_of,
    translates,
)


def _results(t: Translator, block: Block) -> list[Expr]:
    (inner := t.nested()).run(block, ())
    return [inner.dense(value) for value in block.results]


@translates("if")
def branch(t: Translator, node: Node) -> list[Expr]:
    then, otherwise = (partial(_results, t, region[0]) for region in node.regions)
    return t.b.cond(t.dense(node.inputs[0]), then, otherwise)


@translates("case")
def case(t: Translator, node: Node) -> list[Expr]:
    """Translate `case` as a tree of two-way branches.

    An index that is out of range takes the last branch.
    """
    index, last = t.dense(node.inputs[0]), len(node.regions) - 1
    if (chosen := t.integers(node.inputs[0])[0].value) is not None:
        return _results(t, region_of(node, chosen if 0 <= chosen < last else last))

    def among(first: int, stop: int) -> list[Expr]:
        if stop - first == 1:
            return _results(t, region_of(node, first))
        middle = (first + stop) // 2
        is_early = t.b.equal(index, 0) if middle == 1 else (index >= 0) & (index < middle)
        return t.b.cond(is_early, partial(among, first, middle), partial(among, middle, stop))

    return among(0, last + 1)


@translates("while")
def loop(t: Translator, node: Node) -> list[Translated]:
    """Translate `while`, with a list for each output that is written row by row.

    Which outputs those are shows only in a first translation, which is then dropped.
    """
    writer = _Loop(t, node)
    results = writer.write({})
    return writer.write(lists) if (lists := writer.filled_by_rows()) else results


class _Loop:
    def __init__(self, t: Translator, node: Node) -> None:
        self._node, self._test, self._body = node, region_of(node, 0), region_of(node, 1)
        self._outside = t
        self._t = t = t.nested()
        self._carried: list[int] = []
        for at, value in enumerate(node.inputs):
            if self._body.results[at] is self._body.arguments[at]:
                own = self._test.arguments[at], self._body.arguments[at]
                t.values.update(dict.fromkeys(own, t.values[value]))
            else:
                self._carried.append(at)
        self._counter, self._steps = self._counted()
        self._step = t.unknown(is_natural=True, most=self._steps - 1)
        self._prepare_sequences()

    def _form(self, value: Value) -> Linear | None:
        """Return the linear form of a scalar that is the same in every step, or None."""
        inner = self._t.nested()
        if name_of(value.node) == "constant":
            inner.run_nodes([value.node])
        forms = inner.values.get(value)
        return forms.item() if isinstance(forms, np.ndarray) else None

    def _counted(self) -> tuple[int | None, Linear]:
        """The position of a counter that goes from 0 up to a fixed number, and that number."""
        test = self._test.results[0].node
        is_less = name_of(test) == "compare" and test.attrs["comparison_direction"] == "LT"
        if is_less and test.inputs[0] in self._test.arguments and dtype_of(test.inputs[0]) == INT32:
            at = self._test.arguments.index(test.inputs[0])
            step, steps = self._body.results[at].node, self._form(test.inputs[1])
            adds = name_of(step) == "add" and step.inputs[0] is self._body.arguments[at]
            starts = self._form(self._node.inputs[at]) == ZERO
            if adds and starts and steps and self._form(step.inputs[1]) == Linear(1):
                return at, steps
        return None, ZERO

    def _prepare_sequences(self) -> None:
        t = self._t
        t.reversed = dict(t.reversed)
        for node in self._body.nodes if self._counter is not None else ():
            x = t.values.get(node.inputs[0]) if name_of(node).endswith("dynamic_slice") else None
            if isinstance(x, Expr) and t.sizes(x)[:1] == [self._steps]:
                t.reversed[x.value] = flipped(t, x, 0)
                if self._steps.terms:  # This lets the analysis see one step for each row.
                    t.bind(self._steps, t.b.expr(x.size(0)))

    def filled_by_rows(self) -> dict[int, bool]:
        """Return the positions of the loop values of which each step writes its own row.

        Each maps to whether the rows are written from the end.
        """
        blocks = list(nested_blocks([self._test, self._body]))
        uses = Counter(value for block in blocks for node in block.nodes for value in node.inputs)
        uses.update(value for block in blocks for value in block.results)
        lists = {}
        for at in self._carried if self._counter is not None else ():
            before, after = self._body.arguments[at], self._body.results[at]
            row = self._t.whole_rows.get(after.node)
            if row in (self._step, self._steps - 1 - self._step) and after.node.inputs[0] is before:
                is_private = (uses[before], uses[after], uses[self._test.arguments[at]]) == (
                    1,
                    1,
                    0,
                )
                length = self._t.sizes_of(self._t.lazy(self._node.inputs[at]))[0]
                if is_private and length == self._steps and not dtype_of(after).is_complex:
                    lists[at] = row != self._step
        return lists

    def write(self, lists: Mapping[int, bool]) -> list[Translated]:
        t, b, inputs = self._t, self._t.b, self._node.inputs
        items = {at: t.sizes_of(t.lazy(inputs[at]))[1:] for at in lists}
        shapes = {at: [-1 if n.terms else n.offset for n in items[at]] for at in lists}

        def first(at: int) -> Expr:
            if at not in lists:
                return t.dense(inputs[at])
            count, dtype = t.number(self._steps), dtype_of(inputs[at])
            return b.op("TensorListReserve", shapes[at], count, element_dtype=dtype)

        def test(*carried: Expr) -> Expr:
            inner = self._entered(self._test, carried)
            inner.run_nodes(self._test.nodes)
            return inner.dense(self._test.results[0])

        results: list[Translated] = [t.values[value] for value in inputs]
        finals = b.loop(
            test, partial(self._take_step, items), list(map(first, self._carried)), name="while"
        )
        for at, final in zip(self._carried, finals, strict=True):
            if at in lists:
                final = self._stacked(at, final, shapes[at], items[at])
            results[at] = flipped(t, final, 0) if lists.get(at) else final
        return results

    def _stacked(self, at: int, handle: Expr, shape: list[int], item: list[Linear]) -> Expr:
        t, dtype = self._t, dtype_of(self._node.inputs[at])
        count = -1 if self._steps.terms else self._steps.offset
        rows = t.b.op("TensorListStack", handle, shape, element_dtype=dtype, num_elements=count)
        return self._outside.with_sizes(rows, [self._steps, *item])

    def _entered(self, block: Block, carried: Sequence[Expr]) -> Translator:
        inner = self._t.nested()
        inner.values.update(
            zip((block.arguments[at] for at in self._carried), carried, strict=True)
        )
        return inner

    def _take_step(self, items: Mapping[int, list[Linear]], *carried: Expr) -> list[Expr]:
        body, inner = self._body, self._entered(self._body, carried)
        if self._counter is not None:
            counter = body.arguments[self._counter]
            inner.values[counter] = np.asarray(inner.bind(self._step, inner.dense(counter)), object)
        writes = {body.results[at].node for at in items}
        inner.run_nodes(node for node in body.nodes if node not in writes)
        results = []
        for at, before in zip(self._carried, carried, strict=True):
            if before.dtype == VARIANT:
                row = inner.spread(
                    reshaped(inner, inner.lazy(body.results[at].node.inputs[1]), items[at])
                )
                results.append(
                    inner.b.op("TensorListSetItem", before, inner.number(self._step), row)
                )
            else:
                results.append(inner.dense(body.results[at]))
        return results


@translates("AllocateBuffer")
def uninitialized(t: Translator, node: Node) -> Translated:
    sizes = t.result_sizes(node, 0)
    return t.b.zeros(list(map(t.number, sizes)), dtype_of(node.output))
