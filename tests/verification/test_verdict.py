"""Each excuse for a difference holds where it should, and nowhere else."""

import numpy as np
import pytest

from fixtures.array_source import ArraySource
from fixtures.small_files import Graph
from prelite.common.calls import Call, Refusal
from prelite.verification import replays, verdict
from prelite.verification.candidate import Candidate
from prelite.verification.dataflow import Dataflow
from prelite.verification.intermediates import IntermediateComparison
from prelite.verification.judge import Judge, Limits, Sample
from prelite.verification.plan import Series
from prelite.verification.reference import SourceProperties
from prelite.verification.result import MismatchError
from prelite.verification.running import Run
from prelite.verification.verdict import Verdict
from prelite_passes.errors import PreliteError

ULP = 2.0**-23
X = np.arange(1.0, 21).reshape(5, 4)
"""Five calls. Whole numbers are not perturbed, so only the source's weights are."""
FIRST = X == 1
IDENTITY = ArraySource(lambda x, _: x)
_GRAPH = Graph()
FILE = _GRAPH.finish(y=_GRAPH.op("ABS", _GRAPH.input("x", (4,))))
"""The results are given, so this file never runs."""
INPUT, OUTPUT = frozenset([("main", "x")]), frozenset([("main", "y")])


def decide(source, actual, *, mode=None, tolerance=None, is_generated=True, extreme=()):
    calls = [Call("main", {"x": x}) for x in X]
    series = Series("main", calls)
    outcomes = [each if isinstance(each, Refusal) else {"y": each} for each in actual]
    rows = enumerate(zip(calls, source.run(calls), outcomes, strict=True))
    runs = [Run(series, call, n in extreme, want, got) for n, (call, want, got) in rows]
    limits = Limits(tolerance, mode, source.properties.precision)
    found = Verdict(Candidate(FILE, mode=mode), source, runs, limits, is_generated=is_generated)
    return found.decide(["main"], "original", [])


def status(*arguments, **options):
    try:
        return decide(*arguments, **options).status
    except MismatchError:
        return "failed"


@pytest.fixture
def before_the_output(monkeypatch):
    """Sets the tensors that the source and the file have before their last op."""

    def provide(expected, actual, has_same_ops=True, mode=None):
        pairs = enumerate(zip(expected, actual, strict=True))
        judge = Judge("y", [Sample(0, 0, False, *pair) for _, pair in pairs], Limits(mode=mode))
        found = IntermediateComparison("Op", [judge], has_same_ops)
        monkeypatch.setattr(verdict, "compare_intermediates", lambda *_: found)

    return provide


SENSITIVE = ArraySource(lambda x, source: 1000 * x + source.perturbation / ULP * 10)
"""One unit in the last place of its weights changes its output by 10. Its limit is at most 2."""


@pytest.mark.parametrize(
    ("error", "options", "expected"),
    [
        (155, {}, "passed"),
        (165, {}, "failed"),
        (315 * FIRST, {}, "passed"),
        (325 * FIRST, {}, "failed"),
        (155, {"tolerance": 1e-4}, "failed"),
    ],
)
def test_rounding_explains_16_times_what_one_ulp_does_and_twice_what_16_do(
    error, options, expected
):
    assert status(SENSITIVE, 1000 * X + error, **options) == expected


def test_rounding_is_no_excuse_for_a_quantized_file():
    source = ArraySource(lambda x, source: x + source.perturbation / ULP)
    assert (status(source, X + 5), status(source, X + 5, mode="int8")) == ("partial", "failed")
    assert "depends on rounding too much" in decide(source, X + 5).notes[-1]


def perturbed_inputs(x, **properties):
    source = ArraySource(lambda x, source: source.perturbation, SourceProperties(**properties))
    pairs = list(replays.perturbed(source, [Call("main", {"x": np.array(x)})]))
    return [(factor, run["y"]) for pair in pairs for factor, (run,) in pair], source.inputs


@pytest.mark.parametrize(("precision", "ulp"), [(0, ULP), (2.0**-10, 2.0**-10)])
def test_replays_change_inputs_and_weights_by_1_4_and_16_ulps_each_way(precision, ulp):
    runs, inputs = perturbed_inputs([0.5, 3.0, 0.0], precision=precision)
    steps = [(16, 1), (16, -1), (4, 4), (4, -4), (2, 16), (2, -16)]
    assert runs == [(factor, ulps * ulp) for factor, ulps in steps]
    changes = np.array(inputs) - [0.5, 3, 0]
    np.testing.assert_array_equal(abs(changes), [[0.5 * abs(n) * ulp, 0, 0] for _, n in steps])
    np.testing.assert_array_equal(changes[::2], -changes[1::2])


def test_zeros_are_perturbed_only_if_all_values_are_zero_or_the_model_has_angles():
    assert np.std(perturbed_inputs(np.zeros(999))[1][0]) == pytest.approx(ULP, 0.1)
    up, down, *_ = perturbed_inputs([1.0, *np.zeros(999)], dataflow=Dataflow(angles=OUTPUT))[1]
    assert np.std(up[1:]) / ULP**2 == pytest.approx(1, 0.1)
    np.testing.assert_array_equal(up[1:], -down[1:])
    np.testing.assert_array_equal(perturbed_inputs([0, 0], dataflow=Dataflow(angles=OUTPUT))[1], 0)


@pytest.mark.parametrize(
    ("seed", "is_random", "expected"),
    [(8, True, "partial"), (9, True, "failed"), (8, False, "failed")],
)
def test_a_random_source_gets_eight_new_seeds(seed, is_random, expected):
    source = ArraySource(lambda x, source: x + (source.seed == seed), random=is_random)
    assert status(source, -X) == expected


def test_only_the_random_calls_are_left_out():
    source = ArraySource(lambda x, s: x + (x[0] == 1 and s.seed > 3) * 9, random=True)
    result = decide(source, X + FIRST)
    assert result.status == "passed"
    assert result.notes == ["main: y is random, and was not compared, on 1 calls"]
    assert status(source, X + FIRST + (X == 20)) == "failed"


NAN_AT_FIRST = ArraySource(lambda x, _: np.where(x == 1, np.nan, x))


@pytest.mark.parametrize(
    ("actual", "options", "expected"),
    [
        (X, {}, "partial"),
        (X, {"is_generated": False}, "failed"),
        (X + (X == 20), {}, "failed"),
        (X, {"extreme": [0]}, "passed"),
    ],
)
def test_a_nan_of_the_source_excuses_only_that_generated_call(actual, options, expected):
    assert status(NAN_AT_FIRST, actual, **options) == expected


def test_an_extreme_call_is_compared_too():
    assert status(IDENTITY, X + FIRST, extreme=[0]) == "failed"


def test_only_a_missing_kernel_excuses_a_file_that_does_not_run():
    assert status(IDENTITY, [Refusal("no kernel", lacks_kernel=True)] * 5) == "skipped"
    with pytest.raises(MismatchError, match="LiteRT says: bad shape") as caught:
        decide(IDENTITY, [*X[:2], Refusal("bad shape", lacks_kernel=False), *X[3:]])
    assert (len(caught.value.calls), "call 3 " in caught.value.where) == (3, True)


def test_a_sample_that_the_source_rejects_is_an_error():
    with pytest.raises(PreliteError, match="the source model failed: bad index"):
        decide(ArraySource(lambda *_: Refusal("bad index", lacks_kernel=False)), X)


@pytest.mark.parametrize(("is_generated", "advice"), [(True, "real"), (False, "more varied")])
def test_a_constant_output_is_partial_unless_no_input_reaches_it(is_generated, advice):
    result = decide(ArraySource(lambda x, _: 0 * x), 0 * X, is_generated=is_generated)
    assert result.status == "partial"
    assert result.notes[0].endswith(f"; give {advice} samples with --inputs")
    properties = SourceProperties(input_independent=frozenset([("main", "y")]))
    assert status(ArraySource(lambda x, _: 0 * x, properties), 0 * X) == "passed"


def test_a_lost_weak_channel_makes_the_status_partial():
    gains = np.array([1e-3, *[1] * 11])
    source = ArraySource(lambda x, _: x[0] * gains)
    assert status(source, X[:, :1] * gains, mode="int8") == "passed"
    assert status(source, X[:, :1] * gains.round(), mode="int8") == "partial"


@pytest.mark.parametrize(
    ("limits", "has_same_ops", "expected"),
    [
        (0, True, "passed"),
        (15, True, "partial"),
        (17, True, "failed"),
        (17, False, "partial"),
        (1000 * FIRST, True, "partial"),
    ],
)
def test_the_tensor_before_a_saturated_output_fails_if_mostly_wrong_and_by_16_limits(
    before_the_output, limits, has_same_ops, expected
):
    logits = X / 20 - 0.5  # Their limit is the cap, 1e-4.
    before_the_output(logits, logits + limits * 1e-4, has_same_ops)
    assert status(ArraySource(lambda x, _: 0 * x), 0 * X) == expected


def test_a_constant_tensor_before_a_saturated_output_proves_nothing(before_the_output):
    before_the_output(0 * X, 0 * X)
    assert status(ArraySource(lambda x, _: 0 * x), 0 * X) == "partial"


@pytest.mark.parametrize(
    ("dtype", "error", "options", "expected"),
    [
        (int, 1, {"mode": "int8"}, "passed"),
        (int, 9, {"mode": "int8"}, "failed"),
        (int, 1, {"mode": "int8", "tolerance": 0.1}, "failed"),
        (int, 1, {}, "failed"),
        (float, 1, {"mode": "int8"}, "failed"),
    ],
)
def test_near_ties_excuse_only_the_integers_of_a_quantized_file(
    before_the_output, dtype, error, options, expected
):
    before_the_output(X, X + error, mode="int8")
    source = ArraySource(lambda x, _: x.astype(dtype))
    assert status(source, -X.astype(dtype), **options) == expected


@pytest.mark.parametrize(
    ("output", "argument", "has_same_ops", "expected"),
    [
        (X, X, True, "passed"),
        (-X, X, True, "partial"),
        (-X, -X, True, "failed"),
        (-X, -X, False, "partial"),
    ],
)
def test_a_stub_excuses_its_outputs_but_not_its_inputs(
    before_the_output, output, argument, has_same_ops, expected
):
    before_the_output(X, argument, has_same_ops)
    source = ArraySource(lambda x, _: x, SourceProperties(stubs={("main", "y"): "nms"}))
    assert status(source, output) == expected


@pytest.mark.parametrize(
    ("gain", "options", "suggested"),
    [
        (1.009, {}, "0.0091"),
        (1.011, {}, ""),
        (1.5, {"tolerance": 0.1}, "0.51"),
        (1.5, {"mode": "int8"}, "0.51"),
    ],
)
def test_no_tolerance_above_a_hundredth_is_suggested_for_a_float_file(gain, options, suggested):
    with pytest.raises(MismatchError) as caught:
        decide(IDENTITY, gain * X, **options)
    assert caught.value.hint.partition("--tolerance ")[2] == suggested


def test_a_failure_holds_the_calls_up_to_and_including_the_worst():
    with pytest.raises(MismatchError, match=r"call 3 \(x \[4\]\)") as caught:
        decide(IDENTITY, X + FIRST / 100 + (X == 9))
    np.testing.assert_array_equal([call.inputs["x"] for call in caught.value.calls], X[:3])
    assert (caught.value.output, len(caught.value.verification.calls)) == ("y", 5)


def test_a_nan_that_both_sides_give_is_a_match():
    assert status(NAN_AT_FIRST, np.where(FIRST, np.nan, X)) == "passed"


def test_without_a_tensor_to_compare_a_stub_is_partial_and_wrong_integers_fail():
    stub = ArraySource(lambda x, _: x, SourceProperties(stubs={("main", "y"): "nms"}))
    assert decide(stub, -X).notes[0].endswith("does not define its fused op")
    assert status(stub, -X) == "partial"
    assert status(ArraySource(lambda x, _: x.astype(int)), -X.astype(int), mode="int8") == "failed"


def test_a_replay_keeps_what_an_equality_test_could_notice():
    x = [0.0, 0.3, 0.3, 0.7, 0.9]
    dataflow = Dataflow(tested_for_equality=INPUT, compared_values=frozenset([0.7]))
    for moved in perturbed_inputs(x, dataflow=dataflow)[1]:
        assert (moved == x).tolist() == [True, True, True, True, False]
    np.testing.assert_array_equal(perturbed_inputs([0.0, 0.0], dataflow=dataflow)[1], 0)


def test_whole_numbers_are_perturbed_only_in_a_continuous_input():
    assert (np.array(perturbed_inputs([3.0], dataflow=Dataflow(continuous=INPUT))[1]) != 3).all()
    np.testing.assert_array_equal(perturbed_inputs([3.0])[1], 3)


@pytest.mark.parametrize(("error", "expected"), [(-1.9, "passed"), (2.1, "failed")])
def test_a_file_may_be_twice_as_far_from_float64_as_three_median_errors(error, expected):
    source = ArraySource(lambda x, _: 100 * x + 10, exact=lambda x, _: 100 * x)
    only_the_first_call = np.where(X < 5, 100 * X + 30 * error, 100 * X + 10)
    assert status(source, only_the_first_call) == expected
