"""Decoding pictures into the layout that an input has."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from prelite.verification.specs import InputSpec
from prelite_passes.errors import PreliteError
from prelite_passes.ir.types import shape_text
from prelite_passes.quantization.pixels import Normalization

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm"),
)
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM"
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
"""Pillow's mode for each number of channels."""


@dataclass(frozen=True)
class Layout:
    """How an input holds one picture. A size is None if it is open."""

    height: int | None
    width: int | None
    channels: int
    axis: int | None
    """The axis of the channels, counted from the end. A grey picture may have none."""
    batch: int = 1
    step: int = 1
    """An open size has to be a multiple of this."""


def layout_of(spec: InputSpec) -> Layout | None:
    """Return how the input holds a picture, or None if its shape is not a picture's."""
    shape, step = spec.known_shape or (), spec.extent.multiple
    if len(shape) not in (3, 4) or spec.dtype.kind not in "fiu":
        return None
    batch, (first, second, last) = shape[0] if len(shape) == 4 else 1, shape[-3:]
    if len(shape) == 3 and last not in _MODES and first not in (3, 4):
        return Layout(second, last, 1, None, first or 1, step)
    if last in _MODES or (last is None and first not in _MODES):
        return Layout(first, second, last or 3, -1, batch or 1, step)
    return Layout(second, last, first, -3, batch or 1, step) if first in _MODES else None


def normalization_for(name: str, spec: InputSpec, given: Normalization | None) -> Normalization:
    """Return `--mean` and `--std` as a normalization along the channels of this input."""
    if given and spec.dtype.kind != "f":
        message = f"the input '{name}' takes {spec.dtype}, which cannot be normalized"
        raise PreliteError(message, hint="leave out --mean and --std")
    if not given or given.channels == 1:
        return given or Normalization()
    layout = layout_of(spec)
    if not (layout and layout.axis and layout.channels == given.channels):
        raise PreliteError(
            f"--mean or --std has {given.channels} numbers, and the input '{name}' "
            f"is {shape_text(spec.shape)}",
            hint="give one number, or one for each channel",
        )
    return replace(given, axis=layout.axis)


def decode(path: Path, layout: Layout) -> NDArray[Any]:
    """The picture's bytes, upright, and stretched to the sizes that the layout fixes."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            picture = _in_8_bits(ImageOps.exif_transpose(file), path)
            picture = picture.convert(_MODES[layout.channels])
    except Image.DecompressionBombError:
        raise PreliteError("the picture has too many pixels", str(path), "shrink it") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        is_unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is damaged, or in another format" if is_unknown else str(error)
        raise PreliteError(f"cannot read the picture: {cause}", str(path)) from None
    picture = picture.resize(_size(picture.size, layout), Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(picture))
    return pixels[..., 0] if layout.axis is None else np.moveaxis(pixels, -1, layout.axis)


def with_sizes_of(layout: Layout, pixels: NDArray[Any]) -> Layout:
    """The layout with its open sizes fixed to those of a picture that was decoded for it."""
    height, width = pixels.shape[-2:] if layout.axis == -3 else pixels.shape[:2]
    return replace(layout, height=height, width=width)


def _in_8_bits(picture: Image.Image, path: Path) -> Image.Image:
    """Convert a 16-bit grey picture to 8 bits. Pillow's own conversion would clip it at 255."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    if picture.mode in ("I", "F") and path.suffix.lower() != ".pgm":
        message = "the picture has 32-bit values, and does not say which of them is white"
        raise PreliteError(message, str(path), "save the samples as arrays, with np.savez")
    return Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))


def _size(own: tuple[int, int], layout: Layout) -> tuple[int, int]:
    """Return the width and the height to resize a picture to.

    An open size keeps the picture's proportions, as nearly as the model's strides allow.
    """
    factor = (layout.width or 0) / own[0] or (layout.height or 0) / own[1] or 1
    width, height = (max(1, round(size * factor / layout.step)) * layout.step for size in own)
    return layout.width or width, layout.height or height
