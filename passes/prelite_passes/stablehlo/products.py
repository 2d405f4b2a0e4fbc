"""Matrix products and Fourier transforms."""

from string import ascii_lowercase

from prelite_passes.ir import Node
from prelite_passes.ir.types import BOOL
from prelite_passes.rewrite.rules import Expr, require
from prelite_passes.stablehlo.elementwise import converted
from prelite_passes.stablehlo.layout import with_new_axes
from prelite_passes.stablehlo.program import integers_of, name_of
from prelite_passes.stablehlo.resizing import as_resize
from prelite_passes.stablehlo.translator import Translated, Translator, dtype_of, translates


def _subscripts(node: Node, left_rank: int, right_rank: int) -> tuple[str, str, str]:
    """Return the einsum subscripts of the two operands and of the result."""
    require(left_rank + right_rank <= len(ascii_lowercase), "it has a product of too high a rank")
    batch, summed = (
        dict(
            zip(*(integers_of(node, f"{s}_{kind}_dimensions") for s in ("rhs", "lhs")), strict=True)
        )
        for kind in ("batching", "contracting")
    )
    if name_of(node) == "dot":
        summed = {0: left_rank - 1}
    left, fresh = ascii_lowercase[:left_rank], iter(ascii_lowercase[left_rank:])
    shared = batch | summed
    right = "".join(left[shared[at]] if at in shared else next(fresh) for at in range(right_rank))
    free = (letter for letter in left + right if (letter in left) != (letter in right))
    return left, right, "".join([*(left[axis] for axis in batch.values()), *free])


@translates("dot_general", "dot")
def dot(t: Translator, node: Node) -> Translated:
    b, dtype = t.b, dtype_of(node.output)
    require(dtype != BOOL, "it has a product of Booleans")
    x, y = (converted(b, each, dtype) for each in t.operands(node))
    left, right, result = _subscripts(node, x.rank, y.rank)
    resized = as_resize(t, x, left, y, right, result), as_resize(t, y, right, x, left, result)
    if found := [each for each in resized if each is not None]:
        return found[0]
    if y.rank == 1:  # A vector gives the result no axis of its own, so it may as well come first.
        x, y, left, right = y, x, right, left
    summed = "".join(letter for letter in left if letter not in result)
    if len(summed) == 1 and y.rank == 2 and left[-1] == summed and not {*left[:-1]} & {*right}:
        is_transposed = right[1] == summed
        # The converter fails on a vector, made a row, times a matrix that is computed.
        if x.rank == 2 or (x.rank == 1 and y.fact.constant):
            rows = x if x.rank == 2 else b.expand(x, 0)
            product = b.op("MatMul", rows, y, transpose_b=is_transposed)
            return product if x.rank == 2 else b.squeeze(product, 0)
        if x.rank > 2 and dtype.is_floating:
            return b.op("BatchMatMulV2", x, y, adj_y=is_transposed)
    # The converter fails on some einsums in which an operand has no axis of its own.
    has_rows = bool({*left} - {*right} and {*right} - {*left})
    if summed and has_rows and dtype.is_floating:
        # The converter needs the indices that both operands have to be in one order.
        shared = (letter for letter in left if letter in right)
        ordered = "".join(next(shared) if letter in left else letter for letter in right)
        y, right = _aligned(t, y, right, ordered), ordered
        sizes = dict(zip(right + left, t.sizes(y) + t.sizes(x), strict=True))
        product = b.op("Einsum", x, y, equation=f"{left},{right}->{result}")
        return t.with_sizes(product, [sizes[letter] for letter in result])
    product = _aligned(t, x, left, result + summed) * _aligned(t, y, right, result + summed)
    return b.sum(product, range(len(result), product.rank)) if summed else product


def _aligned(t: Translator, x: Expr, own: str, wanted: str) -> Expr:
    x = t.transposed(x, [own.index(letter) for letter in wanted if letter in own])
    return with_new_axes(t, x, [at for at, letter in enumerate(wanted) if letter not in own])


@translates("fft")
def fft(t: Translator, node: Node) -> Translated:
    kind, lengths = node.attrs["fft_type"], integers_of(node, "fft_length")
    op, x = f"{kind}{len(lengths)}D".removesuffix("1D"), t.dense(node.inputs[0])
    if "R" not in kind:
        return t.with_sizes(t.b.op(op, x), t.sizes(x))
    key = "Tcomplex" if kind == "RFFT" else "Treal"
    y = t.b.op(op, x, lengths, **{key: dtype_of(node.output)})
    return t.with_sizes(y, [*t.sizes(x)[:-1], None])
