import numpy as np
import pytest

from prelite import PreliteError
from prelite.common.lazy import spread
from prelite.samples import fit_samples, read_arrays
from prelite.verification.specs import InputSpec

SIGNATURES = {"serve": {"x": InputSpec(np.dtype(np.float32), (2, 3))}}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "no array"),
        ({"x": np.ones((0, 3))}, "no samples"),
        ({"y": np.ones((4, 3))}, "one array for each input: x"),
        ({"x": np.ones((4, 5))}, r"expected \[samples, 3\] or \[samples, 2, 3\]"),
        ({"x": np.full((4, 3), np.nan)}, "NaN"),
        ({"x": np.full((4, 3), 1e300)}, "out of range"),
        ({"x": np.array([{}, {}])}, "'x' is pickled"),
        ({"x": np.full((4, 3), "a")}, "the data for 'x' is <U1"),
        ({"x": np.ones((4, 3)), "y": np.ones((5, 3))}, "number of samples"),
    ],
)
def test_bad_data_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(PreliteError, match=message):
        fit_samples(read_arrays(tmp_path / "data.npz"), SIGNATURES)


def test_a_missing_or_empty_file_is_refused(tmp_path):
    with pytest.raises(PreliteError, match="No such file"):
        read_arrays(tmp_path / "data.npz")
    (tmp_path / "data.npz").touch()
    with pytest.raises(PreliteError, match="damaged"):
        read_arrays(tmp_path / "data.npz")


def test_a_lone_float64_array_is_cast_and_batched(tmp_path):
    data = np.arange(9.0).reshape(3, 3)
    np.save(tmp_path / "data.npy", data)
    samples = fit_samples(read_arrays(tmp_path / "data.npy"), SIGNATURES)
    batches = np.array([call.inputs["x"] for call in samples.calls()["serve"]])
    np.testing.assert_array_equal(batches, data[[[0, 1], [2, 0]]].astype(np.float32), strict=True)


def fitted(data, dtype="f", index_limit=None):
    specs = {"x": InputSpec(np.dtype(dtype), (1, 1), index_limit)}
    return fit_samples(read_arrays(data), {"serve": specs})


@pytest.mark.parametrize(
    ("dtype", "index_limit", "low", "high"), [("i1", None, -128, 127), ("i4", 7, 0, 6)]
)
def test_values_may_fill_their_range_but_not_leave_it(dtype, index_limit, low, high):
    assert len(fitted([[low], [high]], dtype, index_limit)) == 2
    for value in low - 1, high + 1:
        with pytest.raises(PreliteError, match=f"expected values from {low} to {high}"):
            fitted([[value]], dtype, index_limit)


def test_floats_are_not_truncated_for_an_integer_input():
    with pytest.raises(PreliteError, match="the input takes int32"):
        fitted([[1.5]], "i4")


@pytest.mark.parametrize("form", [np.array, iter], ids=["array", "generator"])
@pytest.mark.parametrize(("count", "picked"), [(3, [0, 4, 8]), (20, list(range(9)))])
def test_a_selection_spans_all_the_samples(form, count, picked):
    calls = spread(fitted(form(np.arange(9.0)[:, None])).calls()["serve"], count)
    assert [call.inputs["x"].item() for call in calls] == picked


@pytest.mark.parametrize("form", [np.array, iter], ids=["array", "generator"])
@pytest.mark.parametrize(
    ("values", "constant"), [([1, 1, 1], ["x"]), ([1, 2, 1], []), ([1, 1, 2], [])]
)
def test_an_input_is_constant_only_if_every_sample_is_equal(form, values, constant):
    assert fitted(form(np.float32(values)[:, None])).constant_inputs() == constant


def test_no_sample_is_skipped_if_the_inputs_differ_in_batch_size():
    specs = {name: InputSpec(np.dtype("f"), (batch,)) for name, batch in [("x", 1), ("y", 2)]}
    samples = fit_samples(read_arrays(dict.fromkeys("xy", np.arange(4))), {"serve": specs})
    assert [call.inputs["x"].item() for call in samples.calls()["serve"]] == [0, 1, 2, 3]
