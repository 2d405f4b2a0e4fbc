"""The translator, which walks a StableHLO block and maps its values to those of the new graph."""

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from prelite_passes.analysis.node_facts import with_hint
from prelite_passes.ir import Array, Block, DType, Node, Value
from prelite_passes.ir.types import INT32, INT64
from prelite_passes.ops.facts import MAX_ELEMENTS, Dim, Symbol
from prelite_passes.rewrite.rules import Builder, DeclinedError, Expr, Size, require
from prelite_passes.stablehlo import linear
from prelite_passes.stablehlo.linear import ONE, ZERO, Linear, Unknown
from prelite_passes.stablehlo.program import integers_of, name_of


@dataclass(frozen=True)
class Broadcast:
    """A tensor whose broadcast is not written yet, since an elementwise op does not need it."""

    core: Expr
    """The value that broadcasts to the tensor as in numpy, so it may have a lower rank."""
    sizes: tuple[Linear | None, ...]
    """The tensor's size on each axis, or None where `core` has that size."""


def whole(x: Expr) -> Broadcast:
    return Broadcast(x, (None,) * x.rank)


Translated = Expr | Broadcast | Array
"""What a StableHLO value translates to. An array holds a small integer tensor as `Linear` forms."""
Translation = Callable[["Translator", Node], Translated | list[Translated] | list[Expr]]

TRANSLATIONS: dict[str, Translation] = {}


def translates(*names: str) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def dtype_of(value: Value) -> DType:
    dtype = value.type.dtype
    is_ranked = value.type.shape is not None
    if is_ranked and isinstance(dtype, DType) and (dtype.numpy or str(dtype) == "bfloat16"):
        return dtype
    raise DeclinedError(f"its StableHLO has a value of type {value.type}")


def shape_of(value: Value) -> tuple[int | None, ...]:
    return value.type.shape or ()


def scalar_of(x: Broadcast) -> Any:
    """The number that fills the tensor, if one does."""
    return x.core.constant if x.core.known_shape == () else None


class Translator:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.values: ChainMap[Value, Translated] = ChainMap()
        self.reversed: dict[Value, Expr] = {}
        """The sequences that a loop may read from their end, each reversed before the loop."""
        self.whole_rows: dict[Node, Linear] = {}
        """The updates that write one whole row of a tensor, each with that row's index."""
        self._scalars: ChainMap[Linear, Expr] = ChainMap()
        self._symbols: ChainMap[Symbol, Linear] = ChainMap()
        self._numbers = itertools.count()

    def nested(self) -> Self:
        """Return a translator for a region.

        It sees this one's values, and keeps what it makes to itself.
        """
        inner = copy(self)
        inner.values, inner._scalars = self.values.new_child(), self._scalars.new_child()
        inner._symbols = self._symbols.new_child()
        return inner

    def run(self, block: Block, arguments: Iterable[Translated]) -> None:
        self.values.update(zip(block.arguments, arguments, strict=True))
        self.run_nodes(block.nodes)

    def run_nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            name = name_of(node)
            require(name in TRANSLATIONS, f"the StableHLO op {name!r} has no translation")
            for value in node.outputs:
                dtype_of(value)
            try:
                if (results := self._as_linear(node)) is None:
                    results = TRANSLATIONS[name](self, node)
            except TypeError as error:  # TensorFlow's ops take fewer element types.
                reason = f"the StableHLO op {name!r} has no translation here ({error})"
                raise DeclinedError(reason) from None
            listed = results if isinstance(results, list) else [results]
            for value, result in zip(node.outputs, listed, strict=True):
                self.values[value] = self._settled(value, result)

    def _as_linear(self, node: Node) -> Translated | list[Translated] | list[Expr] | None:
        operands = [self.values[value] for value in node.inputs]
        arrays = [each for each in operands if isinstance(each, np.ndarray)]
        if not arrays or len(arrays) < len(operands) or not _may_be_linear(node.output):
            return None
        return linear.evaluate(node, arrays, tuple(size or 0 for size in shape_of(node.output)))

    def _settled(self, value: Value, result: Translated) -> Translated:
        if isinstance(result, np.ndarray):
            return result
        core = result if isinstance(result, Expr) else result.core
        is_small = _may_be_linear(value) and core.rank <= len(shape_of(value))
        if is_small and (array := core.constant) is not None:
            return linear.as_forms(np.broadcast_to(array, [n or 0 for n in shape_of(value)]))
        if isinstance(result, Broadcast) and any(result.sizes):
            return result
        self.b.analysis.assume(core.value, with_hint(core.fact, value.type.shape))
        return core

    def lazy(self, value: Value) -> Broadcast:
        x = self.values[value]
        if isinstance(x, np.ndarray) and len(set(x.flat)) == 1:
            return Broadcast(self._packed(x.flat[0], dtype_of(value)), tuple(map(Linear, x.shape)))
        if isinstance(x, np.ndarray):
            x = self._packed(x, dtype_of(value))
        return x if isinstance(x, Broadcast) else whole(x)

    def dense(self, value: Value) -> Expr:
        x = self.values[value]
        if isinstance(x, np.ndarray):
            return self._packed(x, dtype_of(value))
        return x if isinstance(x, Expr) else self.spread(x)

    def operands(self, node: Node) -> list[Expr]:
        return [self.dense(value) for value in node.inputs]

    def spread(self, x: Broadcast) -> Expr:
        """Write the pending broadcast as ops, and return the full tensor."""
        b, core, sizes = self.b, x.core, self.sizes_of(x)
        if sizes != [ONE] * (len(sizes) - core.rank) + self.sizes(core):
            shape = list(map(self.number, sizes))
            return b.broadcast_to(core, shape) if core.rank else b.op("Fill", shape, core)
        while core.rank < len(sizes):
            core = b.expand(core, 0)
        return core

    def _packed(self, forms: Array | Linear, dtype: DType) -> Expr:
        forms = np.asarray(forms, object)
        if not any(form.terms for form in forms.flat):
            numbers = np.array([form.offset for form in forms.flat], dtype.numpy)
            return self.b.expr(numbers.reshape(forms.shape), dtype)
        nested = np.asarray(np.frompyfunc(self.number, 1, 1)(forms), object).tolist()
        return self.b.cast(self.b.expr(nested, INT32), dtype)

    def unknown(self, *, is_natural: bool, most: Linear | None = None) -> Linear:
        """Return a form for a new unknown scalar. Call `bind` before using it in the graph."""
        return Linear.of(Unknown(next(self._numbers), is_natural, most))

    def bind(self, form: Linear, scalar: Expr) -> Linear:
        self._scalars[form] = scalar
        return form

    def number(self, form: Linear) -> Size:
        if not form.terms:
            return form.offset
        if form not in self._scalars:
            *rest, (unknown, factor) = form.terms
            if form.offset:
                total = self.b.expr(self.number(form - form.offset)) + form.offset
            else:
                total = self._scalars[Linear.of(unknown)]
                total = total if factor == 1 else total * factor
                total = total + self.number(Linear(0, tuple(rest))) if rest else total
            self._scalars[form] = total
        return self._scalars[form]

    def sizes(self, x: Expr) -> list[Linear]:
        """Return the sizes of `x` as forms. Sizes that are known to be equal share one unknown."""
        dims = x.fact.dims
        if dims is None:
            raise DeclinedError("the rank of one of its values is unknown")
        for axis, dim in enumerate(dims):
            if isinstance(dim, Symbol) and dim not in self._symbols:
                size = self.b.expr(x.size(axis))
                self._symbols[dim] = self.bind(self.unknown(is_natural=True), size)
        return [self._symbols[dim] if isinstance(dim, Symbol) else Linear(dim) for dim in dims]

    def sizes_of(self, x: Broadcast) -> list[Linear]:
        own = [ONE] * (len(x.sizes) - x.core.rank) + self.sizes(x.core)
        return [size or inner for size, inner in zip(x.sizes, own, strict=True)]

    def with_sizes(self, x: Expr, sizes: Sequence[Linear | None]) -> Expr:
        """State the sizes of a new value, of which shape inference would lose the open ones."""
        dims: list[Dim] = list(x.fact.dims or [Symbol() for _ in sizes])
        for axis, (dim, size) in enumerate(zip(dims, sizes, strict=True)):
            if size is not None and isinstance(dim, Symbol):
                scalar = self._scalars.get(size)
                same = size.value if scalar is None else scalar.fact.scalar()
                dims[axis] = dim = dim if same is None else same
                if isinstance(dim, Symbol):
                    self._symbols.setdefault(dim, size)
        self.b.analysis.assume(x.value, replace(x.fact, dims=tuple(dims)))
        return x

    def integers(self, value: Value) -> list[Linear]:
        """The elements of a shape, of bounds or of an index."""
        if isinstance(forms := self.values[value], np.ndarray):
            return list(forms.flat)
        require(None not in shape_of(value), "one of its shapes has an unknown length")
        count = math.prod(size or 0 for size in shape_of(value))
        vector = self.b.reshape(self.as_index(self.dense(value)), [count])
        return [
            Linear(each) if isinstance(each, int) else self._form_of(each)
            for each in self.b.elements(vector, count)
        ]

    def _form_of(self, scalar: Expr) -> Linear:
        symbol = scalar.fact.scalar()
        known = self._symbols.get(symbol) if isinstance(symbol, Symbol) else None
        return known or self.bind(self.unknown(is_natural=False), scalar)

    def parameter(self, node: Node, key: str, position: int) -> list[Linear]:
        """An attribute, or the operand that the op's dynamic form has in its place."""
        if key in node.attrs:
            return list(map(Linear, integers_of(node, key)))
        return self.integers(node.inputs[position])

    def result_sizes(self, node: Node, position: int) -> list[Linear]:
        """The result's shape, which the op's dynamic form has as an operand."""
        declared = shape_of(node.output)
        given = self.integers(node.inputs[position]) if None in declared else []
        return [given[axis] if n is None else Linear(n) for axis, n in enumerate(declared)]

    def as_index(self, x: Expr) -> Expr:
        """Cast an index to int32. An index too large for that stays out of range."""
        if x.dtype.bits < 32 or x.dtype == INT32:
            return self.b.cast(x, INT32)
        require(str(x.dtype) != "uint64", "it has an index of type uint64")
        return self.b.cast(self.b.clip(self.b.cast(x, INT64), -(2**30), 2**30), INT32)

    def clamped(self, form: Linear, most: Linear | None = None) -> Linear:
        """Clamp the form to the range from 0 to `most`, which must not be negative."""
        if ZERO.is_at_least(form) or most == ZERO:
            return ZERO
        if most is not None and form.is_at_least(most):
            return most
        is_above, is_below = form.is_at_least(0), most is None or most.is_at_least(form)
        if is_above and is_below:
            return form
        scalar = self.b.expr(self.number(form))
        scalar = scalar if is_above else self.b.maximum(scalar, 0)
        if most is not None and not is_below:
            scalar = self.b.minimum(scalar, self.number(most))
        return self.bind(self.unknown(is_natural=True, most=most), scalar)

    def transposed(self, x: Expr, order: Sequence[int]) -> Expr:
        if (inner := x.operands_of("Transpose")) and (first := inner[1].constant) is not None:
            x, order = inner[0], first[list(order)].tolist()
        return x if list(order) == sorted(order) else self.b.transpose(x, list(order))


def known(forms: Sequence[Linear], what: str) -> list[int]:
    require(not any(form.terms for form in forms), f"{what} is open; fix it with --input-shape")
    return [form.offset for form in forms]


def _may_be_linear(value: Value) -> bool:
    shape = shape_of(value)
    is_small = None not in shape and math.prod(size or 0 for size in shape) <= MAX_ELEMENTS
    return is_small and value.type.dtype in (INT32, INT64)
