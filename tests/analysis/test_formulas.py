"""These tests hold formulas against Python's own integers."""

import itertools
import operator
import random
from fractions import Fraction

import pytest

from prelite_passes.ops import formulas
from prelite_passes.ops.formula_rules import slice_bounds
from prelite_passes.ops.formulas import Formula

LENGTH, BATCH = Formula.variable("length"), Formula.variable("batch")
POINTS = list(itertools.product(range(1, 26), (1, 2, 5)))


def values(size):
    """A formula prints as a Python expression."""
    code = compile(repr(size), "formula", "eval")
    return [eval(code, {"length": length, "batch": batch}) for length, batch in POINTS]


def random_size(rng, depth):
    """Return a formula, and the values that plain integers give for the same arithmetic."""
    if not depth:
        leaf = rng.choice([LENGTH, LENGTH, BATCH, rng.randint(-5, 5)])
        return leaf, values(leaf)
    left, lefts = random_size(rng, depth - 1)
    if rng.random() < 0.4:
        divide, by = rng.choice([operator.floordiv, operator.mod]), rng.choice([-3, 2, 3, 4, 6])
        return divide(left, by), [divide(each, by) for each in lefts]
    right, rights = random_size(rng, rng.randrange(depth))
    ours, plain = rng.choice(
        [
            *((each, each) for each in (operator.add, operator.sub, operator.mul)),
            *((formulas.maximum, max), (formulas.minimum, min)),
        ]
    )
    return ours(left, right), list(map(plain, lefts, rights))


def test_random_arithmetic_holds_for_every_size():
    rng = random.Random(0)
    for _ in range(300):
        (size, wanted), (other, divisors) = random_size(rng, 4), random_size(rng, 1)
        assert values(size) == wanted
        assert min(wanted) >= 0 or not formulas.is_never_negative(size)
        for dividend in size, size * other:
            if all(divisors) and (found := formulas.quotient(dividend, other)) is not None:
                assert values(found) == list(map(operator.floordiv, values(dividend), divisors))


def test_what_cancels_out_becomes_a_number():
    assert (6 * LENGTH - 2) % 3 == 1
    assert (LENGTH + -LENGTH % 4) // 4 * 4 - -LENGTH % 4 - LENGTH == 0
    assert formulas.minimum(BATCH, 1) == 1
    assert formulas.quotient(BATCH * (LENGTH - 2) * 12, (LENGTH - 2) * BATCH * 4) == 3
    assert formulas.ratio(2 * LENGTH - 4, 3 * LENGTH - 6) == Fraction(2, 3)


def test_what_does_not_cancel_out_stays_open():
    assert LENGTH // 2 * 2 != LENGTH
    assert formulas.minimum(BATCH, 256) not in (BATCH, 256)
    assert formulas.quotient(LENGTH, BATCH) is None
    assert formulas.ratio(LENGTH - 1, LENGTH) is None


@pytest.mark.parametrize("start", [None, 0, 2, -1, -3, LENGTH // 2])
@pytest.mark.parametrize("stop", [None, 1, 7, -2, LENGTH // 3 * 3, LENGTH + 1])
def test_a_slice_that_is_not_empty_has_pythons_bounds(start, stop):
    bounds = zip(*map(values, slice_bounds(slice(start, stop, 1), LENGTH)), strict=True)
    for (length, _), found, *plain in zip(POINTS, bounds, values(start), values(stop), strict=True):
        wanted = range(length)[slice(*plain)]
        assert not wanted or found == (wanted.start, wanted.stop)
