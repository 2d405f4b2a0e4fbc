"""A value in a rule, with Python's operators."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from prelite_passes.ir import Array, DType, Node, Shape, Value
from prelite_passes.ops.evaluation import slice_operands
from prelite_passes.ops.facts import Fact
from prelite_passes.rewrite.rule import DeclinedError

if TYPE_CHECKING:
    from prelite_passes.rewrite.emitter import Emitter, Scope

_Operator = Callable[["Expr", Any], "Expr"]


def _operator(op: str, *, reflected: bool = False) -> _Operator:
    def apply(self: "Expr", other: Any) -> "Expr":
        return self.emitter.op(op, *((other, self) if reflected else (self, other)))

    return apply


class Expr:
    __slots__ = ("emitter", "scope", "value")
    __array_ufunc__ = None  # This makes numpy leave `array * expr` to `__rmul__`.

    def __init__(self, emitter: "Emitter", scope: "Scope", value: Value) -> None:
        self.emitter = emitter
        self.scope = scope
        self.value = value

    @property
    def fact(self) -> Fact:
        return self.emitter.analysis[self.value]

    @property
    def dtype(self) -> DType:
        assert isinstance(self.value.type.dtype, DType)
        return self.value.type.dtype.base

    @property
    def known_shape(self) -> Shape:
        return self.fact.shape

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The sizes, with None for an open one. The rule declines if even the rank is unknown."""
        if (shape := self.fact.shape) is None:
            raise DeclinedError("the rank of an operand is unknown; give it with --input-shape")
        return shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> Array | None:
        return self.fact.array

    def has_shape_of(self, other: "Expr") -> bool:
        """Whether the analysis proves the shapes equal. `shape` has None for any open size."""
        return self.fact.has_shape_of(other.fact)

    def need_constant(self, what: str) -> Array:
        if (array := self.constant) is None:
            raise DeclinedError(f"{what} is not a constant")
        return array

    def need_size(self, axis: int, what: str) -> int:
        if (size := self.shape[axis]) is None:
            flag = "--input-shape" if axis % self.rank else "--batch-size or --input-shape"
            raise DeclinedError(
                f"{what} (dimension {axis % self.rank}) is open; fix it with {flag}"
            )
        return size

    def size(self, axis: int) -> "int | Expr":
        """Return the size as a number if it is known, and otherwise compute it in the graph."""
        known = None if self.known_shape is None else self.shape[axis]
        return self.emitter.op("Shape", self)[axis] if known is None else known

    @property
    def sizes(self) -> "list[int | Expr]":
        return [self.size(axis) for axis in range(self.rank)]

    def made_by(self, *ops: str) -> Node | None:
        """Return the node that computes this, past plain copies, if its op is one of `ops`."""
        value, feeds = self.value, self.emitter.analysis.module.feeds
        while value.node.op == "Identity" and not value.node.controls and value not in feeds:
            value = value.node.inputs[0]
        return value.node if value.node.op in ops and value not in feeds else None

    def operands_of(self, *ops: str) -> "list[Expr]":
        """Return the operands of the node that `made_by` finds, or an empty list."""
        node = self.made_by(*ops)
        return [Expr(self.emitter, self.scope, value) for value in node.inputs] if node else []

    __add__, __radd__ = _operator("AddV2"), _operator("AddV2", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("RealDiv"), _operator("RealDiv", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("FloorDiv"), _operator("FloorDiv", reflected=True)
    __mod__, __rmod__ = _operator("FloorMod"), _operator("FloorMod", reflected=True)
    __matmul__, __rmatmul__ = _operator("BatchMatMulV2"), _operator("BatchMatMulV2", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterEqual")
    __and__, __or__ = _operator("LogicalAnd"), _operator("LogicalOr")

    def __neg__(self) -> "Expr":
        return self.emitter.op("Neg", self)

    def __invert__(self) -> "Expr":
        return self.emitter.op("LogicalNot", self)

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no truth value until the model runs; use `where`")

    def __getitem__(self, key: Any) -> "Expr":
        """Numpy's basic indexing. A bound may be a scalar `Expr`."""
        bounds, masks = slice_operands(key if isinstance(key, tuple) else (key,))
        return self.emitter.op("StridedSlice", self, *bounds, **masks)

    def along(self, axis: int, key: Any) -> "Expr":
        """Index one axis."""
        return self[(*[slice(None)] * (axis % self.rank), key)]

    def __iter__(self) -> None:
        raise TypeError("an Expr cannot be iterated; use `unstack`")

    def __repr__(self) -> str:
        return f"Expr({self.value!r})"


Size = int | Expr
