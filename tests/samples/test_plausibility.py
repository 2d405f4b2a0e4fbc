"""Warnings about data that cannot be right, and silence about data that can."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prelite.samples import fit_samples, read_arrays
from prelite.samples.plausibility import warnings_about, warnings_about_flags
from prelite.verification.specs import InputSpec
from prelite_passes.analysis.input_domains import PIXELS, Scale
from prelite_passes.quantization.pixels import Normalization

quick = settings(derandomize=True, max_examples=20, deadline=None)
seeds = st.integers(0, 999)


def fit(rows, batch=1, normalization=None, **fields):
    spec = InputSpec(np.dtype("f"), (batch, *rows.shape[1:]), **fields)
    return fit_samples(read_arrays(rows), {"serve": {"x": spec}}, None, normalization)


def wild(rows, **fields):
    return sorted((each.index, each.value) for each in fit(rows, **fields).wild_values())


def normal(seed=0, count=60, width=16):
    return np.random.default_rng(seed).normal(size=(count, width))


@quick
@given(seeds, st.integers(5, 60), st.sampled_from([-999, 1234, -3e38]), st.sampled_from([0, 300]))
def test_one_far_value_is_wild(seed, count, value, offset):
    rows = normal(seed, count) + offset
    assert not wild(rows)
    rows[seed % count, seed % 16] = value
    assert wild(rows) == [(seed % count, np.float32(value))]


@quick
@given(seeds, st.integers(1, 8))
def test_rows_that_are_large_as_a_whole_are_an_event(seed, count):
    rows = normal(seed, width=32)
    rows[:count] *= 60
    assert not wild(rows)
    rows[30, 3] = -9999
    assert wild(rows) == [(30, -9999)]


@pytest.mark.parametrize(
    ("values", "is_wild"),
    [([-999] * 6, True), ([99.9] * 3, True), ([120] * 6, False), ([90, 130, 200], False)],
)
def test_a_far_value_that_recurs_is_wild_only_if_it_is_a_customary_marker(values, is_wild):
    rows = normal()
    rows[: len(values), 2] = values
    assert len(wild(rows)) == is_wild * len(values)


def test_a_row_of_markers_is_wild_unless_the_model_masks_it():
    rows = normal()
    rows[9] = -999
    assert wild(rows) == [(9, -999)]
    assert not wild(rows, mask_value=-999)


def test_a_rare_flag_and_a_heavy_tail_are_not_wild():
    assert not wild(np.eye(60)[:, :3])
    assert not wild(np.exp(normal(count=500)))


def test_a_wild_value_is_named_by_its_sample_and_found_in_each_call_that_holds_it():
    rows = normal(count=10)
    rows[1, 0] = -999
    assert wild(rows, batch=4) == [(0, -999), (2, -999)]
    [warning] = warnings_about(fit(rows, batch=4), "data")
    assert warning.startswith("sample 1 of the data holds -999 for 'x'")


@pytest.mark.parametrize(
    ("white", "fields", "words"),
    [
        (1, {"scale": PIXELS}, "the model itself scales pixels from 0 to 255"),
        (255, {"scale": PIXELS}, None),
        (255, {"scale": Scale(deviation=(1 / 255,))}, "much smaller values"),
        (255, {"scale": Scale(is_standardized=True)}, "much smaller values"),
        (1, {"scale": Scale(is_standardized=True)}, None),
        (255, {"scale": Scale((100,), (30,))}, None),
        (255, {}, None),
        (255, {"normalization": Normalization(std=(255,))}, "only to pictures and uint8"),
        (1, {"normalization": Normalization(std=(255,))}, None),
    ],
)
def test_a_range_that_the_model_speaks_against_gets_a_warning(white, fields, words):
    rows = np.random.default_rng(0).uniform(0, white, (6, 4, 4, 3))
    warnings = list(warnings_about(fit(rows, **fields), "data"))
    assert [words in each for each in warnings] == ([True] if words else [])


@pytest.mark.parametrize(("mean", "std", "count"), [(0.485, 0.229, 1), (0, 1, 0), (124, 58, 0)])
def test_a_mean_and_std_for_pixels_up_to_1_get_a_warning(mean, std, count):
    assert len(list(warnings_about_flags(Normalization((mean,), (std,))))) == count
