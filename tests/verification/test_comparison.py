import numpy as np
import pytest
from numpy import inf, nan

from prelite.verification.comparison import rounded_up
from prelite.verification.judge import Judge, Limits, Sample

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(40, 1, 16)).astype(np.float32)


def judge(expected, actual, tolerance=None, mode=None):
    pairs = enumerate(zip(expected, actual, strict=True))
    return Judge("y", [Sample(n, 0, False, *pair) for n, pair in pairs], Limits(tolerance, mode))


@pytest.mark.parametrize(
    ("expected", "actual", "problem"),
    [
        ([0.5], [0.50009], None),
        ([0.5], [0.50011], "is off by"),
        ([1000.0, 0.0], [1000.0, 0.09], None),
        ([1000.0, 0.0], [1000.0, 0.11], "is off by"),
        ([1.0], [nan], "NaN"),
        ([nan, 1.0], [0.0, 1.0], "NaN"),
        ([inf, 1.0], [-inf, 1.0], "NaN"),
        ([-inf, 1.0], [-inf, 1.0], None),
        ([nan, 1.0], [nan, 1.0], None),
        ([inf, 1.0], [inf, 2.0], "is off by"),
        ([1.0, 1.0], [1.0], "has shape"),
        ([1.0], [1], "has type"),
        ([100000], [100001], "differs in 1 of 1"),
        ([b"a"], [b"a"], None),
        ([b"a"], [b"b"], "differs"),
        ([1j], [-1j], "is off by"),
        ([np.pi, 1.0], [-np.pi, 1.0], "is off by"),
        ([3.0, 1.0], [-3.0, 1.0], "is off by"),
    ],
)
def test_a_tolerance_is_a_fraction_of_the_largest_value(expected, actual, problem):
    found = judge([np.array(expected)], [np.array(actual)], 1e-4).comparisons[0].problem
    assert problem in found if problem else found is None


def test_a_missing_output_is_a_mismatch():
    assert judge([np.ones(1)], [None]).comparisons[0].problem == "is missing"


FIRST = np.arange(16) == 0
TRANSFORMS = {
    "plain": lambda y: y,
    "masked": lambda y: y - 1e9 * FIRST,
    "offset": lambda y: y + 3000,
    "large neighbour": lambda y: y * (1 + 1e4 * FIRST),
    "channels first": lambda y: np.tile((y * (1 + 1e4 * FIRST))[..., None], 300),
    "tiny": lambda y: y * 1e-12,
}


@pytest.mark.parametrize("mode", [None, "int8"])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_offsets_and_large_neighbours_do_not_widen_a_limit(transform, mode):
    def fails(noise):
        rows = ROWS[: 40 if mode else 5]
        moved = rows + noise * RANDOM.normal(size=rows.shape) * ~FIRST
        sides = ([np.float32(transform(row)) for row in side] for side in (rows, moved))
        return judge(*sides, mode=mode).fails

    assert (fails(0.1 if mode else 1e-6), fails(1 if mode else 0.03)) == (False, True)


def test_large_values_do_not_loosen_the_usual_calls():
    samples = [Sample(n, 0, False, row, row + 0.003) for n, row in enumerate(ROWS[:5] * 0.1 + 50)]
    large = Sample(5, 0, True, ROWS[5] * 1e3, ROWS[5] * 1e3)
    assert Judge("y", [*samples, large], Limits()).fails


@pytest.mark.parametrize(
    ("values", "is_informative"),
    [
        (ROWS[:5], True),
        (ROWS[:1], True),
        (ROWS[:5] * 0 + 3, False),
        (ROWS[:5] * 1e-7 + 1, False),
        (ROWS[:5, :0], False),
        (np.float32(ROWS[:5] > 2.8), False),
        (ROWS[:5] > 0, True),
        (ROWS[:5] > 9, False),
        (ROWS[:5].argmax(-1), True),
    ],
)
def test_whether_an_output_is_informative(values, is_informative):
    assert judge(values, values).is_informative() == is_informative


def test_a_classifier_is_judged_by_its_decisions():
    scores = np.exp(3 * RANDOM.normal(size=(50, 1, 200))).astype(np.float32)
    scores /= scores.sum(-1, keepdims=True)
    good = judge(scores, np.round(scores * 256) / 256, mode="int8")
    assert not good.fails and "top-1 agreement" in good.summary
    assert judge(scores, np.roll(scores, 1, -1), mode="int8").fails


def test_a_weak_channel_that_is_lost_among_many_is_counted():
    values = np.float32(ROWS * (1 - 0.999 * FIRST))
    found = judge(values, np.round(values * 20) / 20, mode="int8")
    assert (found.fails, found.low_snr_channels) == (False, 1)


def test_a_reported_error_is_never_rounded_down():
    assert [rounded_up(number) for number in (0.121, 9.0, 12.1)] == ["0.13", "9.0", "13"]
    for number in 10 ** RANDOM.uniform(-12, 6, 500):
        assert number <= float(rounded_up(float(number))) <= 1.101 * number
