"""The forms of ops that the GPU back end accepts, and computes wrongly."""

from prelite_passes.targets.table import Row

ROWS: tuple[Row, ...] = ()
