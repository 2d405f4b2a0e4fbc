import numpy as np
import pytest

from prelite.verification.inputs import Distribution, candidate_sizes, extremes
from prelite.verification.inputs import series as series_of
from prelite.verification.specs import InputSpec
from prelite_passes.analysis.input_domains import Scale
from prelite_passes.analysis.input_sizes import Extent
from prelite_passes.errors import PreliteError


def series(shape, dtype=np.float32, index_limit=None, mask_value=None):
    spec = InputSpec(np.dtype(dtype), shape, index_limit, mask_value)
    return [call["x"] for call in series_of({"x": spec}, candidate_sizes({"x": spec})[0])]


def sizes(shape, **more):
    found = candidate_sizes({"x": InputSpec(np.dtype("f"), shape, **more)})
    return [[each["x"] for each in pair] for pair in found]


def first_call(shape, dtype="f", gain=1, sign=0, **more):
    specs = {"x": InputSpec(np.dtype(dtype), shape, **more)}
    return series_of(specs, candidate_sizes(specs)[0], Distribution(gain, sign), 1)[0]["x"]


def test_open_dimensions_take_two_sizes_and_each_repeats():
    shapes = [x.shape for x in series((None, None, 2))]
    assert shapes == [(1, 5, 2), (1, 5, 2), (3, 7, 2), (3, 7, 2), (1, 5, 2)]


def test_inputs_are_seeded_and_differ_from_call_to_call():
    first, again = series((2, 3)), series((2, 3))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first[0], first[1])


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.float32])
def test_indices_stay_inside_their_table(dtype):
    assert set(np.ravel(series((4, 50), dtype, index_limit=7))) == set(range(7))


def test_padded_rows_end_in_the_mask_value_at_different_steps():
    padded = (series((None, 7, 2), mask_value=-1)[3] == -1).all(axis=2)
    assert padded[:, -1].all() and not padded[:, 0].any()
    assert len(set(padded.sum(axis=1))) == 3


def test_one_call_holds_at_most_33_million_values():
    assert sizes((4096, 8192)) == [[(4096, 8192)] * 2]
    with pytest.raises(PreliteError, match="more than 33,554,432"):
        sizes((4096, 8193))


@pytest.mark.parametrize(
    ("shape", "dtype", "longest"),
    [((None, None), "f", 24000), ((None, None, 16), "f", 1536), ((None, None), "i", 1536)],
)
def test_no_size_is_tried_at_which_attention_fills_the_memory(shape, dtype, longest):
    tried = [pair[1]["x"] for pair in candidate_sizes({"x": InputSpec(np.dtype(dtype), shape)})]
    assert np.max(tried, 0)[:2].tolist() == [256, longest]


@pytest.mark.parametrize(("width", "batch"), [(65535, 3), (65536, 2)])
def test_large_samples_come_in_a_batch_of_two(width, batch):
    assert sizes((None, width))[0] == [(1, width), (batch, width)]


@pytest.mark.parametrize(("channels", "more"), [(2, [(16000, 24000)]), (3, [])])
def test_only_mono_or_stereo_gets_audio_lengths(channels, more):
    lengths = [(first[1], second[1]) for first, second in sizes((1, None, channels))]
    assert lengths == [(5, 7), (32, 48), (224, 256), (1024, 1536), *more]


@pytest.mark.parametrize(
    ("extent", "lengths"),
    [
        (Extent(least=20), [20, 22]),
        (Extent(least=20, multiple=8), [24, 32]),
        (Extent(most=3), [3, 3]),
        (Extent(most=100), [5, 100]),
        (Extent(most=2000), [5, 512]),
    ],
)
def test_lengths_cover_windows_strides_and_512_positions(extent, lengths):
    assert [shape[1] for shape in sizes((1, None, 4), extent=extent)[0]] == lengths


def test_the_amplitude_varies_and_the_last_two_calls_are_padded():
    calls = series((1, 9000))
    assert [x[x != 0].std() for x in calls] == pytest.approx([1, 0.5, 1.5, 1, 1], 0.03)
    assert [(x == 0).mean() for x in calls] == pytest.approx([0, 0, 0, 1 / 3, 1 / 3], abs=1e-3)


def test_each_channel_of_a_sequence_has_an_offset_that_survives_pooling():
    assert first_call((1, 200, 1000)).mean(1).std() == pytest.approx(0.5, 0.1)


def test_the_extreme_calls_are_zeros_and_a_hundred_times_the_usual():
    specs = {"x": InputSpec(np.dtype("f"), (9000,)), "ids": InputSpec(np.dtype("i"), (99,))}
    zeros, large = extremes(specs, candidate_sizes(specs)[0])
    assert (zeros["x"].any(), large["x"].std()) == (False, pytest.approx(100, 0.03))
    assert set(zeros["ids"]) == set(large["ids"]) == {0, 1, 2, 3}
    assert extremes({"ids": specs["ids"]}, candidate_sizes({"ids": specs["ids"]})[0]) == []


PICTURE = Scale((127.5,), (127.5,), is_picture=True)


@pytest.mark.parametrize(
    ("dtype", "options", "low", "high"),
    [
        ("f", {"sign": 1}, 0.1, 0.9),
        ("f", {"sign": -1, "gain": 10}, -9, -1),
        ("f", {"holds_boxes": True}, 0.1, 0.9),
        ("f", {"scale": PICTURE}, 0, 255),
        ("i", {"scale": PICTURE}, 0, 254),
        ("i", {}, 0, 3),
        ("i", {"gain": 0.1}, 0, 1),
        ("i", {"sign": 1}, 1, 1),
        ("i", {"sign": -1}, -4, 3),
        ("i", {"gain": 10_000, "sign": 1}, 1, 1019),
        ("i", {"sign": 1, "index_limit": 7}, 1, 6),
        ("u1", {}, 0, 254),
        ("u1", {"index_limit": 1000}, 0, 255),
        ("i2", {}, 0, 32766),
    ],
)
def test_the_range_of_generated_values(dtype, options, low, high):
    values = first_call((9000, 4), dtype, **options)
    assert (values.min(), values.max()) == pytest.approx((low, high), abs=2e-4 * (high - low))


def test_boxes_have_their_corners_in_order():
    boxes = first_call((50, 4), holds_boxes=True)
    assert (boxes[:, :2] <= boxes[:, 2:]).all()


def test_two_flags_take_every_combination_and_a_mask_is_half_set():
    specs = dict.fromkeys("abcd", InputSpec(np.dtype(bool), ()))
    calls = series_of(specs, candidate_sizes(specs)[0])
    assert len({(bool(each["a"]), bool(each["b"])) for each in calls}) == 4
    assert all({bool(each[name]) for each in calls} == {False, True} for name in specs)
    assert first_call((9000,), bool).mean() == pytest.approx(0.5, 0.05)
