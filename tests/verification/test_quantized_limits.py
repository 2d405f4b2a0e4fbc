"""The limits of a quantized file, each tried just inside and just outside its documented value."""

import numpy as np
import pytest

from prelite.verification.judge import Judge, Limits, Sample

SIGNS = np.resize([1.0, -1.0], (20, 1))
"""Over these 20 calls, a channel that is multiplied by them has a standard deviation of 1."""


def judge(expected, actual, mode="int8", tolerance=None):
    pairs = enumerate(zip(expected, actual, strict=True))
    return Judge("y", [Sample(n, 0, False, *pair) for n, pair in pairs], Limits(tolerance, mode))


@pytest.mark.parametrize(
    ("mode", "limit"), [("float16", 0.1), ("dynamic", 0.35), ("int16x8", 0.35), ("int8", 0.5)]
)
def test_the_noise_limit_of_each_mode(mode, limit):
    expected = 40 + SIGNS * [100, 2]
    error = np.array([0, 2 * limit])
    assert not judge(expected, expected + 0.98 * error, mode).fails
    assert judge(expected, expected + 1.02 * error, mode).fails


def test_the_summary_gives_the_worst_channel_in_decibels():
    expected = SIGNS * [100, 2]
    summary = judge(expected, expected + np.array([1, 0.5])).summary
    assert summary == "signal-to-noise ratio 12 dB in its worst channel, 1"


@pytest.mark.parametrize(
    ("channels", "weak", "fails"),
    [(11, 1, True), (12, 1, False), (101, 25, False), (101, 26, True)],
)
def test_the_weakest_quarter_of_twelve_or_more_channels_may_be_lost(channels, weak, fails):
    is_weak = np.arange(channels) < weak
    expected = SIGNS * np.where(is_weak, 0.01, 1)
    found = judge(expected, expected * ~is_weak)
    assert (found.fails, found.low_snr_channels) == (fails, weak)


@pytest.mark.parametrize(("noise", "count"), [(0.69, 0), (0.72, 1)])
def test_a_channel_below_three_decibels_is_counted(noise, count):
    expected = SIGNS * [1, *[10] * 11]
    assert judge(expected, expected + noise).low_snr_channels == count


@pytest.mark.parametrize(("error", "fails"), [(2.4, False), (2.6, True)])
def test_the_signal_of_a_constant_channel_is_a_twentieth_of_its_value(error, fails):
    expected = np.full((20, 2), 100.0)
    assert judge(expected, expected + error).fails == fails


@pytest.mark.parametrize(("rows", "fails"), [(3, False), (4, True)])
def test_the_channels_of_fewer_than_four_rows_are_pooled(rows, fails):
    expected = SIGNS[:rows] * [100, 1]
    assert judge(expected, expected + 2).fails == fails


@pytest.mark.parametrize(("anchors", "fails"), [(256, False), (257, True)])
def test_the_channels_of_a_detector_come_before_its_anchors(anchors, fails):
    expected = SIGNS[:, :, None, None] * np.array([[100], [1]]) * np.ones(anchors)
    assert judge(expected, expected + 2).fails == fails


def test_a_nan_is_not_noise():
    expected = SIGNS * [1, 0]
    assert "NaN" in judge(expected, expected * [1, np.nan]).comparisons[0].problem


def test_a_tolerance_replaces_the_noise_limit():
    expected = SIGNS * [10, 10]
    assert judge(expected, expected + 0.2, tolerance=0.01).fails
    assert not judge(expected, expected + 8, tolerance=0.9).fails


@pytest.mark.parametrize(
    ("tolerance", "wrong", "fails"),
    [(None, 10, False), (None, 11, True), (0.3, 30, False), (0.3, 31, True)],
)
def test_a_tenth_of_the_integers_may_differ(tolerance, wrong, fails):
    expected = np.arange(100).reshape(20, 5)
    found = judge(expected, expected + (expected < wrong), tolerance=tolerance)
    assert (found.fails, found.summary) == (fails, f"agreement {100 - wrong}%")


def classes(rows, swapped, runner_up):
    """Most rows are confident. In the first `swapped` rows, the file picks the runner-up."""
    expected = np.eye(4)[np.arange(rows) % 4]
    expected[:swapped] = np.array([1, runner_up, 0, 0]) / (1 + runner_up)
    actual = expected.copy()
    actual[:swapped] = expected[:swapped, [1, 0, 2, 3]]
    return judge(expected, actual)


@pytest.mark.parametrize(
    ("rows", "swapped", "runner_up", "fails"),
    [
        (100, 10, 0.74, False),
        (100, 11, 0.74, True),
        (100, 11, 0.76, False),
        (5, 1, 0.74, False),
        (4, 1, 0.74, True),
    ],
)
def test_a_tenth_of_the_rows_may_pick_a_clearly_worse_class(rows, swapped, runner_up, fails):
    found = classes(rows, swapped, runner_up)
    assert found.fails == fails
    assert found.summary.startswith(f"top-1 agreement {100 - 100 * swapped // rows}% over {rows} ")


@pytest.mark.parametrize(("gain", "fails"), [(0.52, False), (0.48, True)])
def test_probabilities_have_the_noise_limit_too(gain, fails):
    deviations = SIGNS * [0.4, -0.4]
    assert judge(0.5 + deviations, 0.5 + gain * deviations).fails == fails


@pytest.mark.parametrize(("steps", "fails"), [(0.95, False), (1.05, True)])
def test_constant_probabilities_may_be_off_by_one_int8_step(steps, fails):
    expected = np.tile([1.0, 0, 0, 0], (20, 1))
    assert judge(expected, expected * (1 - steps / 256)).fails == fails


@pytest.mark.parametrize(
    ("row", "are_classes"),
    [([0.3, 0.709], True), ([0.3, 0.711], False), ([-0.1, 1.1], False), ([1.0], False)],
)
def test_probabilities_are_not_negative_and_sum_to_one(row, are_classes):
    values = np.tile(row, (20, 1))
    assert ("top-1" in judge(values, values).summary) == are_classes


@pytest.mark.parametrize("other", [np.full((1, 4), 0.25), np.zeros((0, 2))])
def test_calls_of_another_width_or_with_no_rows_are_not_classes(other):
    values = [np.full((1, 2), 0.5), other]
    assert "top-1" not in judge(values, values).summary


SPREAD = np.random.default_rng(0).normal(size=(200, 3))


def test_one_outlier_does_not_inflate_the_signal():
    expected = SPREAD.copy()
    expected[7] = 5000
    ordinary_ones_lost = expected * (np.arange(200) == 7)[:, None]
    found = judge(expected, ordinary_ones_lost)
    assert found.fails and "leaving out 1 rare sample" in found.summary
    assert not judge(expected, expected + 0.1).fails


@pytest.mark.parametrize(("kept", "fails"), [(0.76, False), (0.73, True)])
def test_rare_samples_have_half_the_noise_limit(kept, fails):
    """Over all samples, this loss is well within the limit."""
    expected = SPREAD - np.median(SPREAD, 0)
    expected[:2] = 12
    actual = expected.copy()
    actual[:2] *= kept
    found = judge(expected, actual)
    assert found.fails == fails and found.worst_calls()[0] in (0, 1)


def test_the_quiet_rows_of_an_alarm_may_be_off_by_one_int8_step():
    expected = np.abs(SPREAD[:, :1]) * 1e-4
    expected[:4] = 0.99
    assert not judge(expected, np.rint(expected * 256) / 256).fails
    assert judge(expected * 50, np.rint(expected * 256) / 256 * 50).fails


def test_a_rare_class_that_is_lost_is_named():
    expected = np.eye(4)[np.arange(200) % 3]
    actual = 0.99 * expected + 0.0025
    expected[[5, 50]] = np.eye(4)[3]
    found = judge(expected, actual)
    assert (found.fails, found.lost_calls) == (False, [5, 50])


@pytest.mark.parametrize(("noise", "fails"), [(0.68, False), (0.73, True)])
def test_held_out_samples_have_the_limit_with_an_allowance_for_chance(noise, fails):
    """For 50 rows, the allowance is 42%."""
    expected = np.resize(SIGNS, (200, 1))
    samples = [
        Sample(n, 0, False, row, row + noise * (n < 50), is_held_out=n < 50)
        for n, row in enumerate(expected)
    ]
    found = Judge("y", samples, Limits(None, "int8"))
    assert found.fails == fails and found.summary.endswith("on 50 held-out samples")


def test_few_samples_get_the_allowance_for_chance_too():
    samples = [Sample(n, 0, False, row, row + 1) for n, row in enumerate(SIGNS[:4])]
    assert Judge("y", samples, Limits(None, "int8")).fails
    assert not Judge("y", samples, Limits(None, "int8", has_few_samples=True)).fails
