from hypothesis import given, settings
from hypothesis import strategies as st

from prelite.common.lazy import mapped, subset


@settings(derandomize=True, max_examples=50)
@given(st.slices(9), st.lists(st.integers(0, 8)))
def test_slices_and_subsets_are_a_lists_and_make_nothing_before_they_are_read(part, indices):
    made, squares = [], [n * n for n in range(9)]
    lazy = mapped(lambda n: made.append(n) or n * n, range(9))
    sliced, picked = lazy[part], subset(lazy, indices)[::-1]
    assert (len(sliced), len(picked), made) == (len(squares[part]), len(indices), [])
    assert list(sliced) == squares[part]
    assert list(picked) == [squares[n] for n in reversed(indices)]
    assert lazy[-1] == 64
