"""Helpers for the rules on sliding windows. Images are [batch, height, width, channels]."""

from collections.abc import Sequence
from dataclasses import dataclass

from prelite_passes.ir.types import INT32
from prelite_passes.rewrite.rules import Builder, Expr, Size, require


@dataclass(frozen=True)
class Window:
    """A sliding window along one axis."""

    size: int
    stride: int
    rate: int = 1
    padding: str | tuple[int, int] = "VALID"

    @property
    def dilated_size(self) -> int:
        return (self.size - 1) * self.rate + 1

    def layout(self, b: Builder, length: Size) -> tuple[Size, Size, Size]:
        """Returns the padding before, the padding after, and the number of windows."""
        if self.padding == "SAME":
            count = (length + (self.stride - 1)) // self.stride
            total = (count - 1) * self.stride + self.dilated_size - length
            total = max(total, 0) if isinstance(total, int) else b.maximum(total, 0)
            return total // 2, total - total // 2, count
        before, after = self.padding if isinstance(self.padding, tuple) else (0, 0)
        count = (length + (before + after - self.dilated_size + self.stride)) // self.stride
        return before, after, count

    def gather(self, b: Builder, x: Expr, axis: int, fill: float | None) -> tuple[Expr, Size]:
        """Returns the windows, laid end to end along the axis, and their number."""
        before, after, count = self.layout(b, x.size(axis))
        x = b.pad(x, axis, before, after, fill)
        is_tiling = self.stride == self.size == self.dilated_size and isinstance(count, int)
        if is_tiling and x.shape[axis] == count * self.size:
            return x, count
        offsets = [n * self.rate for n in range(self.size)]
        indices = b.range(count)[:, None] * self.stride + b.expr(offsets, INT32)
        return b.gather(x, b.reshape(indices, [-1]), axis), count


def spatial_windows(
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: str,
    rates: Sequence[int] | None = None,
    explicit: Sequence[int] | None = None,
) -> list[Window]:
    """Makes a window for each spatial axis.

    `sizes` covers only the spatial axes. The other arguments are attributes that cover all axes.
    """
    require(strides[0] == strides[-1] == 1, "it strides over the batch or the channels")
    return [
        Window(size, strides[axis], rates[axis] if rates else 1, padding)
        if not explicit
        else Window(
            size,
            strides[axis],
            rates[axis] if rates else 1,
            (explicit[2 * axis], explicit[2 * axis + 1]),
        )
        for axis, size in enumerate(sizes, 1)
    ]


def patches(b: Builder, x: Expr, windows: Sequence[Window], fill: float | None = None) -> Expr:
    """Returns every window's pixels, as [batch, rows, columns, pixels of a window, channels]."""
    batch, channels = x.size(0), x.size(3)
    (vertical, horizontal) = windows
    x, rows = vertical.gather(b, x, 1, fill)
    x, columns = horizontal.gather(b, x, 2, fill)
    x = b.reshape(
        x,
        [b.product([batch, rows]), vertical.size, columns, b.product([horizontal.size, channels])],
    )
    return b.reshape(
        b.transpose(x, [0, 2, 1, 3]),
        [batch, rows, columns, vertical.size * horizontal.size, channels],
    )


def pixel_indices(b: Builder, height: Size, width: Size, windows: Sequence[Window]) -> Expr:
    """Returns the index in the flattened image of each window's pixels, with -1 for padding.

    The shape is [rows, columns, pixels of a window].
    """
    numbers = b.reshape(b.range(b.product([height, width])) + 1, [1, height, width, 1])
    return patches(b, numbers, windows)[0, ..., 0] - 1


def sum_patches(b: Builder, values: Expr, sizes: Sequence[Size], windows: Sequence[Window]) -> Expr:
    """Adds each value of the patches to the pixel that it came from. This is their gradient."""
    batch, height, width, channels = sizes
    indices = b.reshape(pixel_indices(b, height, width, windows) + 1, [-1, 1])
    rows = b.reshape(b.move_axis(values, 0, 3), [indices.size(0), b.product([batch, channels])])
    total = b.op("ScatterNd", indices, rows, [b.product([height, width]) + 1, rows.size(1)])
    return b.move_axis(b.reshape(total[1:], [height, width, batch, channels]), 2, 0)
