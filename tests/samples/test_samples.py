import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest

from prelite import PreliteError
from prelite.common.lazy import spread
from prelite.samples import fit_samples, read_arrays
from prelite.samples.plausibility import constant_inputs, warnings_about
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
        ({"x": np.ones((4, 3), complex)}, "not numbers or text"),
        ({"other/x": np.ones((4, 3))}, "no samples for the signature 'serve', only for other"),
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
        fitted([[1.0], [1.5]], "i4")


def test_whole_floats_serve_an_integer_input():
    [call] = fitted([[7.0]], "i4").calls()["serve"]
    np.testing.assert_array_equal(call.inputs["x"], np.int32([[7]]), strict=True)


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
    assert constant_inputs(fitted(form(np.float32(values)[:, None]))) == constant


def test_no_sample_is_skipped_if_the_inputs_differ_in_batch_size():
    specs = {name: InputSpec(np.dtype("f"), (batch,)) for name, batch in [("x", 1), ("y", 2)]}
    samples = fit_samples(read_arrays(dict.fromkeys("xy", np.arange(4))), {"serve": specs})
    assert [call.inputs["x"].item() for call in samples.calls()["serve"]] == [0, 1, 2, 3]


def spec(*shape, dtype="f"):
    return InputSpec(np.dtype(dtype), shape)


def inputs_of(samples, signature="serve", name="x"):
    return np.array([call.inputs[name] for call in samples.calls()[signature]])


def written(path, **arrays):
    np.savez_compressed(path, **arrays)
    return path


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "u1"])
def test_a_file_gives_its_rows_however_they_are_stored(tmp_path, order, dtype):
    rows = np.arange(30).reshape(5, 2, 3).astype(dtype, order)
    np.save(tmp_path / "a.npy", rows)
    for path in tmp_path / "a.npy", written(tmp_path / "a.npz", x=rows):
        np.testing.assert_array_equal(inputs_of(fit_samples(read_arrays(path), SIGNATURES)), rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.CSV", b"\xef\xbb\xbfa;b\r\n1;2\r\n", "CSV"),
        ("rows.pkl", pickle.dumps([1]), "pickled"),
        ("rows.json", b"[1]", "not an .npy or .npz"),
        ("rows.npz", b"PK\3\4", "damaged"),
        ("rows.npy", b"\x93NUMPY\1\0\4\0{'a(", "damaged"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PreliteError, match=message):
        read_arrays(tmp_path / name)


def test_a_cut_file_and_an_archive_of_pictures_are_refused(tmp_path):
    np.save(path := tmp_path / "a.npy", np.ones((4, 3)))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(PreliteError, match="damaged"):
        read_arrays(path)
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("cat.jpg", b"")
    with pytest.raises(PreliteError, match="unpack pictures"):
        read_arrays(path)


def test_arrays_that_no_input_takes_are_ignored_and_named(tmp_path):
    rows, others = np.arange(12.0).reshape(2, 2, 3), {"y": [np.nan], "names": np.array([{}])}
    samples = fit_samples(read_arrays(written(tmp_path / "a.npz", x=rows, **others)), SIGNATURES)
    np.testing.assert_array_equal(inputs_of(samples), rows)
    [warning] = warnings_about(samples, "data")
    assert "'y', 'names'" in warning


def test_the_inputs_of_one_signature_need_as_many_samples():
    with pytest.raises(PreliteError, match="'x' has 1, 'y' has 2"):
        fit_samples(read_arrays({"x": [1], "y": [1, 2]}), {"serve": dict.fromkeys("xy", spec(1))})


@pytest.mark.parametrize("shape", [(1, 2, 3, 1), (1, 1, 2, 3), (None, None, None, 1)])
def test_the_axis_of_one_channel_may_be_missing(shape):
    rows = np.arange(12.0).reshape(2, 2, 3)
    found = inputs_of(fit_samples(read_arrays(rows), {"serve": {"x": spec(*shape)}}))
    np.testing.assert_array_equal(found, np.expand_dims(rows, (1, 2 if shape[1] == 1 else 4)))


LONG, SHORT = np.arange(6.0).reshape(2, 1, 3), -np.arange(3.0).reshape(3, 1, 1)
TWO = {"long": {"x": spec(1, 3)}, "short": {"x": spec(1, 1)}, "brief": {"x": spec(1, 1)}}
PAIRS = [*(("long", {"x": each}) for each in LONG), *(["brief", [each]] for each in SHORT)]


@pytest.mark.parametrize(
    "data",
    [PAIRS, {"long": {"x": LONG}, "short": {"x": SHORT}}, {"x": LONG, "brief/x": SHORT}],
)
def test_each_signature_has_its_samples_and_shares_them_with_its_aliases(data):
    samples = fit_samples(read_arrays(data), TWO, {"brief": "short"})
    for name, rows in ("long", LONG), ("short", SHORT), ("brief", SHORT):
        np.testing.assert_array_equal(inputs_of(samples, name), rows)
        assert {call.signature for call in samples.calls()[name]} == {name}
    assert not samples.ignored


def test_a_signature_without_samples_is_named():
    with pytest.raises(PreliteError, match="for the signature 'short', only for long, brief"):
        fit_samples(read_arrays(PAIRS), TWO)


@pytest.mark.parametrize("form", ["generator", "npy", "npz"])
def test_samples_are_not_held_in_memory(tmp_path, form):
    rows = np.zeros((60, 1, 20_000), np.float32)
    np.save(tmp_path / "a.npy", rows)
    written(tmp_path / "a.npz", x=rows)
    tracemalloc.start()
    data = read_arrays(iter(rows) if form == "generator" else tmp_path / f"a.{form}")
    calls = fit_samples(data, {"serve": {"x": spec(1, 20_000)}}).calls()["serve"]
    assert sum(call.inputs["x"].nbytes for call in calls) == rows.nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 4
