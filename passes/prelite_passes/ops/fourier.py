"""The discrete Fourier transform as a matrix, for the rules of both dialects."""

import numpy as np

from prelite_passes.ir import Array

LONGEST_AS_MATRIX = 4096
"""The longest transform that becomes a matrix product, for a runtime that has no FFT."""


def dft_matrix(rows: int, columns: int, length: int) -> Array:
    """Returns the first rows and columns of the DFT matrix, exp(-2 pi i j k / length)."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    return np.asarray(np.exp(-2j * np.pi * turns))
