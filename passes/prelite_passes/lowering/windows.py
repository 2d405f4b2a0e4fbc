"""What the rules for sliding windows share. Pictures are [batch, height, width, channels]."""

from collections.abc import Sequence
from dataclasses import dataclass

from prelite_passes.ir.types import INT32
from prelite_passes.rewrite.rules import Builder, Expr, Size, require


@dataclass(frozen=True)
class Slide:
    """A window along one axis."""

    size: int
    stride: int
    rate: int = 1
    padding: str | tuple[int, int] = "VALID"

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.rate + 1

    def layout(self, b: Builder, length: Size) -> tuple[Size, Size, Size]:
        """The padding before and after, and the number of windows."""
        if self.padding == "SAME":
            count = (length + (self.stride - 1)) // self.stride
            short = (count - 1) * self.stride + self.reach - length
            short = max(short, 0) if isinstance(short, int) else b.maximum(short, 0)
            return short // 2, short - short // 2, count
        before, after = self.padding if isinstance(self.padding, tuple) else (0, 0)
        return before, after, (length + (before + after - self.reach + self.stride)) // self.stride

    def gather(self, b: Builder, x: Expr, axis: int, fill: float | None) -> tuple[Expr, Size]:
        """The windows end to end along the axis, and their number."""
        before, after, count = self.layout(b, x.size(axis))
        x = b.pad(x, axis, before, after, fill)
        tiles = self.stride == self.size == self.reach and isinstance(count, int)
        if tiles and x.shape[axis] == count * self.size:
            return x, count
        offsets = [n * self.rate for n in range(self.size)]
        places = b.range(count)[:, None] * self.stride + b.expr(offsets, INT32)
        return b.gather(x, b.reshape(places, [-1]), axis), count


def slides(
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: str,
    rates: Sequence[int] | None = None,
    explicit: Sequence[int] | None = None,
) -> list[Slide]:
    """`sizes` are of the spatial axes, and the rest are attributes that cover all axes."""
    require(strides[0] == strides[-1] == 1, "it strides over the batch or the channels")
    return [
        Slide(size, strides[axis], rates[axis] if rates else 1, padding)
        if not explicit
        else Slide(
            size,
            strides[axis],
            rates[axis] if rates else 1,
            (explicit[2 * axis], explicit[2 * axis + 1]),
        )
        for axis, size in enumerate(sizes, 1)
    ]


def patches(b: Builder, x: Expr, windows: Sequence[Slide], fill: float | None = None) -> Expr:
    """[batch, rows, columns, the window's pixels, channels]"""
    batch, channels = x.size(0), x.size(3)
    (down, across) = windows
    x, rows = down.gather(b, x, 1, fill)
    x, columns = across.gather(b, x, 2, fill)
    x = b.reshape(
        x, [b.product([batch, rows]), down.size, columns, b.product([across.size, channels])]
    )
    return b.reshape(
        b.transpose(x, [0, 2, 1, 3]), [batch, rows, columns, down.size * across.size, channels]
    )


def pixel_numbers(b: Builder, height: Size, width: Size, windows: Sequence[Slide]) -> Expr:
    """[rows, columns, the window's pixels]: places in the flat picture, or -1 for padding."""
    numbers = b.reshape(b.range(b.product([height, width])) + 1, [1, height, width, 1])
    return patches(b, numbers, windows)[0, ..., 0] - 1


def spread(b: Builder, values: Expr, sizes: Sequence[Size], windows: Sequence[Slide]) -> Expr:
    """The opposite of `patches`: each pixel gets the sum of its copies."""
    batch, height, width, channels = sizes
    places = b.reshape(pixel_numbers(b, height, width, windows) + 1, [-1, 1])
    rows = b.reshape(b.move_axis(values, 0, 3), [places.size(0), b.product([batch, channels])])
    total = b.op("ScatterNd", places, rows, [b.product([height, width]) + 1, rows.size(1)])
    return b.move_axis(b.reshape(total[1:], [height, width, batch, channels]), 2, 0)
