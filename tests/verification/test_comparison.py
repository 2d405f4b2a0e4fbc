import numpy as np
import pytest
from numpy import inf, nan

from prelite.verification.comparison import compare


@pytest.mark.parametrize(
    ("expected", "actual", "problem"),
    [
        ([0.5], [0.50009], None),
        ([0.5], [0.50011], "is off by"),
        ([1000.0, 0.0], [1000.0, 0.09], None),
        ([1000.0, 0.0], [1000.0, 0.11], "is off by"),
        ([1.0], [nan], "NaN"),
        ([nan, 1.0], [0.0, 1.0], "NaN"),
        ([inf, 1.0], [-inf, 1.0], "NaN"),
        ([-inf, 1.0], [-inf, 1.0], None),
        ([inf, 1.0], [inf, 2.0], "is off by"),
        ([1.0, 1.0], [1.0], "has shape"),
        ([1.0], [1], "has type"),
        ([100000], [100001], "differs in 1 of 1"),
        ([b"a"], [b"a"], None),
        ([b"a"], [b"b"], "differs"),
        ([1j], [-1j], "is off by"),
    ],
)
def test_compare(expected, actual, problem):
    found = compare("y", np.array(expected), np.array(actual)).problem
    assert problem in found if problem else found is None


def test_a_missing_output_is_a_mismatch():
    assert compare("y", np.ones(1), None).problem == "is missing"
