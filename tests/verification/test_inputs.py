import numpy as np
import pytest

from prelite.verification.inputs import candidate_sizes
from prelite.verification.inputs import series as series_of
from prelite.verification.specs import InputSpec
from prelite_passes.errors import PreliteError


def series(shape, dtype=np.float32, index_limit=None, mask_value=None):
    spec = InputSpec(np.dtype(dtype), shape, index_limit, mask_value)
    return [call["x"] for call in series_of({"x": spec}, candidate_sizes({"x": spec})[0])]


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


def test_huge_inputs_are_refused():
    with pytest.raises(PreliteError, match="more than"):
        series((100_000, 100_000))


@pytest.mark.parametrize(
    ("shape", "dtype", "longest"),
    [((None, None), "f", 24000), ((None, None, 16), "f", 1536), ((None, None), "i", 1536)],
)
def test_no_size_is_tried_at_which_attention_fills_the_memory(shape, dtype, longest):
    tried = [pair[1]["x"] for pair in candidate_sizes({"x": InputSpec(np.dtype(dtype), shape)})]
    assert np.max(tried, 0)[:2].tolist() == [256, longest]
