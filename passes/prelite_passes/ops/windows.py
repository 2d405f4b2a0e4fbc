"""Where the windows of a convolution lie."""

STEPS = "stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"
"""The options of a `tfl` convolution that space its windows and their taps."""


def same_padding(size: int | None, taps: int, stride: int, dilation: int) -> tuple[int, int] | None:
    """The zeros that SAME puts before and after an axis. None if that depends on an open size."""
    if size is None and stride > 1:
        return None
    total = max(0, (taps - 1) * dilation - ((size or 1) - 1) % stride)
    return total // 2, total - total // 2
