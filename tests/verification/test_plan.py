"""Which calls the verifier tries when the usual ones show too little, and when it stops."""

import numpy as np
import pytest

from fixtures.array_source import ArraySource
from prelite.common.calls import Refusal
from prelite.verification.plan import Planner
from prelite.verification.reference import SourceProperties
from prelite.verification.specs import InputSpec
from prelite.verification.verify import Verifier

REFUSAL = Refusal("bad input", lacks_kernel=False)


def search(function, shape=(1, 500), **properties):
    """Gives the series that were kept, and every input that the source was given."""
    source = ArraySource(lambda x, _: function(x), SourceProperties(**properties))
    return Planner(source, "main", {"x": InputSpec(np.dtype("f"), shape)}).search(), source.inputs


def constant(x):
    return np.ones(2)


@pytest.mark.parametrize(
    ("mode", "is_slow", "shape", "count"),
    [
        (None, False, (1, 4), 5),
        (None, True, (1, 4), 3),
        (None, True, (None, 4), 5),
        ("int8", True, (1, 4), 20),
    ],
)
def test_the_number_of_usual_calls(mode, is_slow, shape, count):
    source = ArraySource(lambda x, _: x, SourceProperties(is_slow=is_slow))
    verifier = Verifier(source, {"main": {"x": InputSpec(np.dtype("f"), shape)}})
    assert sum(map(len, verifier.usual_calls(mode).values())) == count
    assert len(source.inputs) == count + (0 if mode else 2)


@pytest.mark.parametrize(
    ("function", "width", "longest"),
    [
        (lambda x: x, 4, 7),
        (constant, 4, 256),
        (constant, 2048, 256),
        (constant, 2049, 48),
        (lambda x: REFUSAL, 4, 1536),
    ],
)
def test_a_source_that_runs_gets_three_sizes_of_limited_volume(function, width, longest):
    _, inputs = search(function, (1, None, width), is_slow=True)
    assert max(x.shape[1] for x in inputs) == longest


def test_the_scales_and_signs_that_are_tried():
    """Values of one sign are from 0.1 to 0.9 of their scale, and others are normal."""
    _, inputs = search(constant, (1, 9999), is_slow=True)
    scales = [2 * x.mean() if x.min() * x.max() > 0 else x.std() for x in inputs[:-2:5]]
    assert scales == pytest.approx([1, 1, 10, 0.1, 255, -1, 10, -10, 0.001, 10_000], 0.03)
    signed = [n for n, x in enumerate(inputs[:-2:5]) if x.min() * x.max() > 0]
    assert signed == [1, 4, 5, 6, 7, 9]


@pytest.mark.parametrize(("is_slow", "count"), [(False, 15), (True, 5)])
def test_a_series_that_makes_an_output_vary_is_kept(is_slow, count):
    plan, _ = search(lambda x: np.maximum(x, 8), is_slow=is_slow)
    assert [(len(each.calls), len(each.extremes)) for each in plan] == [(5, 2), (count, 0)]


@pytest.mark.parametrize(
    ("output", "tries_small"),
    [([0.5, 0.504], False), ([0.5, 0.506], True), ([0.504] * 2, False), ([0.506] * 2, True)],
)
def test_smaller_values_are_not_tried_on_uniform_probabilities(output, tries_small):
    _, inputs = search(lambda x: np.array(output))
    assert any(0 < x.std() < 0.01 for x in inputs) == tries_small


def test_every_scale_is_tried_for_a_branch_that_no_call_ran():
    assert np.max(search(lambda x: x, branches={"f": "a branch"})[1]) > 5000
    assert np.max(search(lambda x: x)[1]) < 500


@pytest.mark.parametrize(("result", "kept"), [(np.nan, 1), (np.inf, 2)])
def test_an_extreme_call_is_left_out_for_nan_but_not_for_infinity(result, kept):
    (series,), _ = search(lambda x: np.where(x > 50, result, x))
    assert len(series.extremes) == kept


def test_values_turn_negative_for_a_source_that_gives_nan_on_others():
    (series,), _ = search(lambda x: np.where(x > 0, np.nan, x))
    assert all((call.inputs["x"] < 0).all() for call in series.calls)
