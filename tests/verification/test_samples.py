import numpy as np
import pytest

from prelite import PreliteError
from prelite.verification.samples import fit_samples, read_arrays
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
    batches = np.array([call.inputs["x"] for (call,) in samples])
    np.testing.assert_array_equal(batches, data[[[0, 1], [2, 0]]].astype(np.float32), strict=True)
