"""The limits of a float file, each tried just inside and just outside its documented value."""

import numpy as np
import pytest

from prelite.verification.judge import Judge, Limits, Sample

ULP, HALF_ULP = 2.0**-23, 2.0**-10
STEPS = np.array([[-1.0], [0.0], [1.0]])


def judge(expected, actual=None, **limits):
    pairs = enumerate(zip(expected, expected if actual is None else actual, strict=True))
    return Judge("y", [Sample(n, 0, False, *pair) for n, pair in pairs], Limits(**limits))


LIMITS = {
    "a thousandth of the variation": (100, [2, 2], 0, 2e-3 + 8 * ULP * 100),
    "the channel's own variation": (100, [2, 9], 0, 2e-3 + 8 * ULP * 100),
    "8 units in the last place": (1000, [0, 0], 0, 8 * ULP * 1000),
    "a kernel's approximation": (0.5, [0, 0], 0, 1e-5 * 0.5),
    "the approximation counts up to 1": (5, [0, 0], 0, 1e-5),
    "the floor of a channel of zeros": (0, [0, 0.5], 0, 1e-6 * 0.5),
    "the floor counts up to 1": (0, [0, 50], 0, 1e-6),
    "the cap": (10, [5, 5], 0, 1e-4 * 10),
    "the cap of small values": (0.1, [0.5, 0.5], 0, 1e-4),
    "rounding in 16 bits": (1000, [0, 0], HALF_ULP, 8 * HALF_ULP * 1000),
    "variation in 16 bits": (100, [50, 50], HALF_ULP, 8 * HALF_ULP * 150),
    "the floor in 16 bits": (0, [0, 50], HALF_ULP, 1e-6 * HALF_ULP / ULP),
    "the cap in 16 bits": (2, [50, 50], HALF_ULP, 16 * HALF_ULP * 2),
}


@pytest.mark.parametrize(("center", "variation", "precision", "limit"), LIMITS.values(), ids=LIMITS)
def test_the_limit_of_a_float(center, variation, precision, limit):
    expected = center + STEPS * variation
    error = limit * np.array([[0, 0], [1, 0], [0, 0]])
    assert not judge(expected, expected + 0.95 * error, precision=precision).fails
    assert judge(expected, expected + 1.05 * error, precision=precision).fails


@pytest.mark.parametrize(("error", "fails"), [(7, False), (9, True)])
def test_a_float16_output_has_the_limit_of_its_type(error, fails):
    expected = np.full((3, 2), 1000, np.float16)
    assert judge(expected, expected + error).fails == fails


def test_each_series_has_its_own_limits():
    calls = [(0, row, row + 0.003) for row in 100 + STEPS * [1, 1]]
    calls += [(1, row, row) for row in 100 + STEPS * [90, 90]]

    def fails(series):
        samples = [Sample(n, k * series, False, *pair) for n, (k, *pair) in enumerate(calls)]
        return Judge("y", samples, Limits()).fails

    assert (fails(series=1), fails(series=0)) == (True, False)


@pytest.mark.parametrize(
    ("expected", "actual", "fails"),
    [
        ([np.pi - 9e-4], [9e-4 - np.pi], False),
        ([np.pi + 9e-4], [-9e-4 - np.pi], False),
        ([np.pi - 11e-4], [11e-4 - np.pi], True),
        ([np.pi + 11e-4], [-11e-4 - np.pi], True),
        ([np.pi, 3.14], [np.pi, -3.14], True),
        ([np.pi, 4.0], [-np.pi, 4.0], True),
    ],
)
def test_the_sign_is_free_only_at_pi_and_in_the_range_of_an_angle(expected, actual, fails):
    assert judge([np.array(expected)], [np.array(actual)], is_angle=True).fails == fails
    assert judge([np.array(expected)], [np.array(actual)]).fails


@pytest.mark.parametrize(("limits", "is_informative"), [(9, False), (11, True)])
def test_an_informative_output_varies_by_ten_limits(limits, is_informative):
    values = 1000 + STEPS * np.full(4, limits * 8 * ULP * 1000)
    assert judge(values).is_informative() == is_informative


@pytest.mark.parametrize(
    ("calls", "jumps", "dtype", "is_informative"),
    [
        (20, [1, 1, 1], float, False),
        (20, [1, 1, 1, 1], float, True),
        (20, [1, 0.5], float, True),
        (20, [1, 1, 1], int, False),
        (20, [1, 1, 1, 1], int, True),
        (5, [1], int, False),
        (5, [1, 1], int, True),
        (2, [1], int, True),
    ],
)
def test_an_output_with_two_levels_must_jump_often(calls, jumps, dtype, is_informative):
    values = np.zeros((calls, 1), dtype)
    values[: len(jumps), 0] = jumps
    assert judge(values).is_informative() == is_informative


@pytest.mark.parametrize(("wrong", "is_mostly"), [(50, False), (51, True)])
def test_mostly_mismatched_means_more_than_half(wrong, is_mostly):
    expected = np.ones((1, 100))
    assert judge(expected, expected + (np.arange(100) < wrong)).mostly_mismatched == is_mostly


@pytest.mark.parametrize(
    ("outliers", "error", "fails"), [(2, 0.9, False), (3, 0.9, True), (2, 1.1, True)]
)
def test_two_percent_of_the_sensitive_elements_may_be_missed_by_replays(outliers, error, fails):
    """100 elements change by 1 in the replay. The outliers are among the 900 that do not."""
    expected, index = np.ones(1000), np.arange(1000)
    found = judge([expected], [expected + error * (index < outliers)])
    found.allow_for_rounding(1, [{"y": expected + (index >= 900)}])
    assert found.fails == fails


@pytest.mark.parametrize(("unstable", "is_informative"), [(4, True), (6, False)])
def test_integers_that_mostly_depend_on_rounding_are_not_informative(unstable, is_informative):
    values = np.arange(50).reshape(5, 10)
    found = judge(values)
    found.allow_for_rounding(16, [{"y": row + (np.arange(10) < unstable)} for row in values])
    assert found.is_informative() == is_informative


@pytest.mark.parametrize(("is_extreme", "fails"), [(False, True), (True, False)])
def test_with_a_tolerance_rounding_excuses_only_extreme_calls(is_extreme, fails):
    found = Judge("y", [Sample(0, 0, is_extreme, np.ones(2), np.zeros(2))], Limits(1e-3))
    found.allow_for_rounding(16, [{"y": np.zeros(2)}])
    assert found.fails == fails


@pytest.mark.parametrize(("replayed_size", "fails"), [(2, True), (4, False)])
def test_another_shape_is_excused_if_rounding_changes_the_shape(replayed_size, fails):
    found = judge([np.ones(2)], [np.ones(3)])
    found.allow_for_rounding(16, [{"y": np.ones(replayed_size)}])
    assert found.fails == fails


@pytest.mark.parametrize(
    ("actual", "fails"),
    [(np.zeros(2), False), (np.ones(3), True), (np.ones(2, int), True), (None, True)],
)
def test_a_random_output_must_still_exist_and_have_its_shape_and_type(actual, fails):
    found = judge([np.ones(2)], [actual])
    found.mark_random_calls([{"y": np.full(2, 2.0)}])
    assert found.fails == fails


@pytest.mark.parametrize(("shape", "fails"), [((5, 4), False), ((2, 3), True), ((8,), True)])
def test_a_random_output_may_differ_on_the_axes_that_the_source_varies(shape, fails):
    found = judge([np.ones((2, 4))], [np.ones(shape)])
    found.mark_random_calls([{"y": np.ones((3, 4))}])
    assert found.fails == fails


@pytest.mark.parametrize(("change", "fails"), [(0.9e-5, True), (1.1e-5, False)])
def test_a_call_is_random_only_if_a_new_seed_changes_it_beyond_the_limit(change, fails):
    found = judge([np.ones(3)], [np.zeros(3)])
    found.mark_random_calls([{"y": np.ones(3) + change}])
    assert found.fails == fails


def test_a_random_call_does_not_widen_the_limits_of_the_others():
    expected = np.array([[99.0] * 2, [100] * 2, [101] * 2, [500] * 2])
    found = judge(expected, expected + 0.003)
    assert not found.fails
    found.mark_random_calls([None, None, None, {"y": np.zeros(2)}])
    assert found.fails


@pytest.mark.parametrize(("rows", "is_informative"), [(2, True), (3, False)])
def test_three_rows_of_one_call_are_enough_to_show_that_channels_are_constant(rows, is_informative):
    assert judge([np.tile(np.arange(4.0), (rows, 1))]).is_informative() == is_informative


def test_calls_that_all_differ_in_shape_share_the_median_of_their_rows():
    assert not judge([np.tile(np.arange(4.0), (rows, 1)) for rows in (1, 2)]).is_informative()


@pytest.mark.parametrize("kind", ["is_extreme", "is_random"])
def test_extreme_and_random_calls_do_not_make_integers_informative(kind):
    values = [np.zeros(8, int)] * 3 + [np.arange(8)]
    samples = [Sample(n, 0, False, row, row) for n, row in enumerate(values)]
    assert Judge("y", samples, Limits()).is_informative()
    setattr(samples[-1], kind, True)
    assert not Judge("y", samples, Limits()).is_informative()


@pytest.mark.parametrize("shape", [(2, 5), (4,), (0, 4)])
@pytest.mark.parametrize("is_extreme", [False, True])
def test_a_call_with_another_shape_than_the_rest_is_compared(shape, is_extreme):
    samples = [
        Sample(n, 0, False, row, row) for n, row in enumerate(STEPS[..., None] * np.ones((2, 4)))
    ]
    odd = Sample(3, 0, is_extreme, np.ones(shape), np.ones(shape) + 0.01)
    assert Judge("y", [*samples, odd], Limits()).fails == (0 not in shape)


def test_text_is_equal_in_either_of_numpys_types():
    assert not judge([np.array([b"a"], object)], [np.array([b"a"])]).fails
