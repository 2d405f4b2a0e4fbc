"""Einsums of two operands that are not a product of matrices."""

from prelite_passes.ops.formula_rules import einsum_labels
from prelite_passes.rewrite.rules import Builder, Expr, example, fixed, lowers, usual

_Labels = list[str | int]


@lowers(
    "Einsum",
    because="the converter refuses many that are not a product of matrices, or fails on them",
    needs="operands of known rank",
    examples=[
        example([usual(2, 3, 4), usual(2, 3, 4)], equation="...i,...i->...", absolute=1e-5),
        example([usual(2, 3, 4), fixed(4, 3)], equation="bij,ji->b", absolute=1e-5),
        example([fixed(), fixed(3, 4)], equation=",ij->ji"),
        example([usual(2, 3), usual(2, 4)], equation="bi,bj->jbi"),
    ],
    counter_examples=[example([usual(2, 3, 4), usual(2, 4)], equation="bti,bi->bt")],
)
def einsum_as_a_sum_of_products(b: Builder, *xs: Expr, equation: str) -> Expr | None:
    """Multiplies the operands elementwise, and sums. A matrix times a matrix or a vector stays."""
    if len(xs) != 2 or any(x.known_shape is None for x in xs):
        return None
    inputs, _, output = equation.replace(" ", "").partition("->")
    terms = [einsum_labels(term, x.rank) for term, x in zip(inputs.split(","), xs, strict=True)]
    if any(len(set(term)) < len(term) for term in terms):
        return None
    labels, shared = dict.fromkeys(terms[0] + terms[1]), {*terms[0]} & {*terms[1]}
    numbered = sum(isinstance(label, int) for label in labels)
    result = einsum_labels(output, len(output.replace("...", "")) + numbered)
    summed = [label for label in labels if label not in result]
    with_own_axes = sum(not shared.issuperset(term) for term in terms)
    if summed and (with_own_axes == 2 or with_own_axes == len(summed) == 1):
        return None
    first, second = (_aligned(b, *pair, result + summed) for pair in zip(xs, terms, strict=True))
    product = first * second
    return b.sum(product, range(len(result), len(labels))) if summed else product


def _aligned(b: Builder, x: Expr, own: _Labels, wanted: _Labels) -> Expr:
    """Return the operand with its axes in the wanted order, and with size 1 for those it lacks."""
    order = [own.index(label) for label in wanted if label in own]
    x = x if order == sorted(order) else b.transpose(x, order)
    for axis in (at for at, label in enumerate(wanted) if own and label not in own):
        x = b.expand(x, axis)
    return x
