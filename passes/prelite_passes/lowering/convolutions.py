"""Convolutions, patches and layouts."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from prelite_passes.ir.opcodes import CASES, IFS, WHILES
from prelite_passes.lowering.windows import Window, patches, spatial_windows
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    fixed,
    floats,
    lowers,
    require,
    usual,
)

_CLOSE: dict[str, Any] = {"absolute": 2e-5}
_LOWEST = float(np.finfo(np.float32).min)
_ONES_2D, _ONES_3D = [1] * 4, [1] * 5
_MAX_GROUPS = 256
_MAX_VALUES_SEARCHED = 64
_TAKE_SIZES = {"Pad", "PadV2", "MirrorPad", "Slice", "Tile", "BroadcastTo", *IFS, *CASES}
_GATHERS = {"Gather", "GatherV2", "GatherNd"}
_SET_CHANNELS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "BiasAdd", "Reshape", *WHILES}


def _to_channels_last(values: Sequence[int]) -> list[int]:
    """Reorders an attribute with one value per axis from channels first to channels last."""
    return [values[0], *values[2:], values[1]]


@lowers(
    *("DepthwiseConv2dNative", "Conv3D", "BiasAdd", "DepthToSpace", "SpaceToDepth"),
    *("MaxPool3D", "AvgPool3D", "Conv2DBackpropInput"),
    because="TFLite supports only the layout with channels last",
    examples=[
        example(usual(2, 3, 5), fixed(3), op="BiasAdd", data_format="NCHW"),
        example(
            usual(2, 2, 5, 6, least=1),
            fixed(2, 3, 2, 2),
            op="DepthwiseConv2dNative",
            strides=[1, 1, 2, 2],
            padding="SAME",
            data_format="NCHW",
            xla=True,
            **_CLOSE,
        ),
        example(
            usual(2, 4, 2, 3, least=1),
            op="DepthToSpace",
            block_size=2,
            data_format="NCHW",
            xla=True,
        ),
    ],
)
def channels_last(b: Builder, *operands: Expr, data_format: str) -> Expr | None:
    if data_format not in ("NCHW", "NCDHW"):
        return None
    attrs, moved = b.node.attrs, list(operands)
    changes: dict[str, Any] = {
        k: _to_channels_last(attrs[k]) for k in ("strides", "dilations", "ksize") if k in attrs
    }
    if pads := attrs.get("explicit_paddings"):
        changes["explicit_paddings"] = [*pads[:2], *pads[4:], *pads[2:4]]
    image_index = 2 if b.node.op == "Conv2DBackpropInput" else 0
    moved[image_index] = b.move_axis(operands[image_index], 1, -1)
    if image_index:
        moved[0] = b.gather(operands[0], [0, 2, 3, 1])
    order = "NHWC" if data_format == "NCHW" else "NDHWC"
    return b.move_axis(b.same_op(*moved, **changes, data_format=order)[0], -1, 1)


def _converter_loses_sizes(b: Builder, x: Expr) -> bool:
    """Whether `x` comes from an op that takes computed sizes or indices, with no layer between.

    The analysis follows those sizes one by one, and the converter gives up on all of them.
    """
    found = [x.value]
    for value in islice(found, _MAX_VALUES_SEARCHED):
        node, fact = value.node, b.analysis[value]
        if fact.sizes is not None or len(fact.dims or ()) < 3 or node.op in _SET_CHANNELS:
            continue
        others = [b.analysis[each] for each in node.inputs[1:]]
        if node.op in _TAKE_SIZES and not all(each.constant for each in others):
            return True
        if node.op in _GATHERS and not any(b.analysis[v].constant for v in node.inputs[:2]):
            return True
        if any(each.dims is None for each in others):
            return True
        found += [each for each in node.inputs if each not in found]
    return False


@lowers(
    "Conv2D",
    "DepthwiseConv2dNative",
    because="the converter has to know the number of channels",
    needs="if the number of channels is open, the convolution is assumed to have one group",
    examples=[
        example(
            fixed(2, 5, 5, 3, hidden=True),
            np.ones((2, 2, 3, 2), "f"),
            strides=_ONES_2D,
            padding="SAME",
            **_CLOSE,
        )
    ],
)
def known_channels(b: Builder, x: Expr, kernel: Expr, *, data_format: str) -> Expr | None:
    axis = 1 if data_format == "NCHW" else 3
    channels = x.known_shape and x.shape[axis]
    if channels and not _converter_loses_sizes(b, x):
        return None
    sizes = [x.size(each) for each in range(4)]
    sizes[axis] = channels or kernel.need_size(2, "the filter's number of channels")
    return b.same_op(b.op("Reshape", x, sizes), kernel)[0]


@lowers(
    "Reshape",
    because="the converter does not infer the number of channels, which a later convolution needs",
    examples=[example(floats(2, 12), example(floats(2, 2, 2, 3), op="Shape"))],
)
def constant_channels(b: Builder, x: Expr, shape: Expr) -> Expr | None:
    """Writes the last size of the new shape as a constant, where the analysis knows it."""
    sizes = b.analysis[b.node.output].shape or ()
    if len(sizes) not in (4, 5) or sizes[-1] is None or shape.made_by("Const"):
        return None
    if (listed := shape.operands_of("Pack")) and listed[-1].constant == sizes[-1]:
        return None
    return b.same_op(x, [*b.elements(shape, len(sizes))[:-1], sizes[-1]])[0]


def by_groups(
    b: Builder, groups: int, first: Expr, second: Expr, convolve: Callable[[Expr, Expr], Expr]
) -> Expr:
    """Splits both operands along their last axes, and joins the groups' results along theirs."""
    require(groups <= _MAX_GROUPS, f"it has over {_MAX_GROUPS} groups")
    pairs = zip(*(b.split(each, groups, -1) for each in (first, second)), strict=True)
    return b.concat([convolve(*pair) for pair in pairs], -1)


@lowers(
    "Conv3D",
    because="LiteRT's kernel has no groups, and the converter has to know the number of channels",
    examples=[
        example(
            usual(2, 4, 4, 3, 4, least=1),
            fixed(2, 2, 1, 2, 6),
            strides=_ONES_3D,
            padding="SAME",
            xla=True,
            **_CLOSE,
        )
    ],
)
def grouped_conv_3d(b: Builder, x: Expr, kernel: Expr, *, data_format: str) -> Expr | None:
    width = kernel.need_size(3, "the filter's number of channels")
    channels = (x.known_shape or [None])[-1]
    if data_format != "NDHWC" or (channels == width and not _converter_loses_sizes(b, x)):
        return None
    if channels is None or channels == width:
        return b.same_op(b.op("Reshape", x, [*map(x.size, range(4)), width]), kernel)[0]
    return by_groups(b, channels // width, x, kernel, lambda *pair: b.same_op(*pair)[0])


@lowers(
    "Conv2DBackpropInput",
    "Conv3DBackpropInputV2",
    because="LiteRT's transposed convolutions have no groups",
    needs="if the result's number of channels is open, there is assumed to be one group",
    examples=[
        example(
            example(usual(2, 5, 6, 6, least=1), op="Shape"),
            fixed(3, 2, 2, 9),
            usual(2, 3, 3, 9, least=1),
            op="Conv2DBackpropInput",
            strides=[1, 2, 2, 1],
            padding="SAME",
            xla=True,
            **_CLOSE,
        ),
        example(
            [1, 4, 3, 3, 4],
            fixed(2, 2, 1, 2, 6),
            fixed(1, 3, 2, 3, 6),
            op="Conv3DBackpropInputV2",
            strides=_ONES_3D,
            padding="VALID",
            xla=True,
            **_CLOSE,
        ),
    ],
)
def grouped_transposed_conv(b: Builder, sizes: Expr, kernel: Expr, x: Expr) -> Expr | None:
    """Splits a grouped transposed convolution into one for each group.

    The filter's last two axes are one group's output channels, and all the input channels.
    """
    rank = 4 if b.node.op == "Conv2DBackpropInput" else 5
    listed = sizes.fact.listed() or []
    known = listed if len(listed) == rank else b.wrap(b.node.output).known_shape or [None]
    channels = known[-1]
    width = (kernel.known_shape or [None] * rank)[-2]
    is_channels_last = b.node.attrs.get("data_format", "NHWC").endswith("C")
    if not (is_channels_last and isinstance(channels, int) and width and channels > width):
        return None
    group_sizes = b.expr([*b.elements(sizes, rank)[:-1], width], sizes.dtype)
    return by_groups(
        b, channels // width, kernel, x, lambda *pair: b.same_op(group_sizes, *pair)[0]
    )


def _blocks(block_shape: Expr, x: Expr) -> list[int] | None:
    """Returns the block sizes, or None if LiteRT's own kernel supports them."""
    sizes: list[int] = block_shape.need_constant("its block shape").tolist()
    return None if len(sizes) == x.rank - 2 <= 2 else sizes


@lowers(
    "SpaceToBatchND",
    because="LiteRT's kernel takes at most two spatial axes, and a dilated `Conv3D` needs three",
    examples=[example(usual(2, 3, 4, 5, 2), [2, 1, 3], [[1, 0], [0, 0], [0, 1]])],
)
def space_to_batch(b: Builder, x: Expr, block_shape: Expr, paddings: Expr) -> Expr | None:
    if (blocks := _blocks(block_shape, x)) is None:
        return None
    amounts = b.elements(b.reshape(paddings, [2 * len(blocks)]), 2 * len(blocks))
    for axis, block in reversed(list(enumerate(blocks, 1))):
        sizes = (x := b.pad(x, axis, *amounts[2 * axis - 2 : 2 * axis])).sizes
        sizes[axis] = sizes[axis] // block
        x = b.reshape(x, [b.product(sizes[: axis + 1]), block, b.product(sizes[axis + 1 :])])
        x = b.reshape(b.transpose(x, [1, 0, 2]), [sizes[0] * block, *sizes[1:]])
    return x


@lowers(
    "BatchToSpaceND",
    because="LiteRT's kernel takes at most two spatial axes",
    examples=[example(fixed(12, 2, 4, 2, 2), [2, 1, 3], [[1, 0], [0, 0], [0, 1]])],
)
def batch_to_space(b: Builder, x: Expr, block_shape: Expr, crops: Expr) -> Expr | None:
    if (blocks := _blocks(block_shape, x)) is None:
        return None
    amounts = b.elements(b.reshape(crops, [2 * len(blocks)]), 2 * len(blocks))
    for axis, block in enumerate(blocks, 1):
        sizes = [x.size(0) // block, *x.sizes[1:]]
        x = b.reshape(x, [block, b.product(sizes[: axis + 1]), b.product(sizes[axis + 1 :])])
        sizes[axis] = length = sizes[axis] * block
        x = b.reshape(b.transpose(x, [1, 0, 2]), sizes)
        x = x.along(axis, slice(amounts[2 * axis - 2], length - amounts[2 * axis - 1]))
    return x


@lowers(
    "ExtractImagePatches",
    because=LACKING,
    examples=[
        example(
            floats(2, 4, 6, 2),
            ksizes=[1, 2, 3, 1],
            strides=[1, 2, 3, 1],
            rates=_ONES_2D,
            padding="VALID",
        ),
        *(
            example(
                x, ksizes=[1, 3, 2, 1], strides=[1, 2, 1, 1], rates=[1, 1, 3, 1], padding=padding
            )
            for x, padding in [
                (floats(2, 6, 7, 2), "VALID"),
                (fixed(2, 6, 7, 2, hidden=True), "SAME"),
            ]
        ),
    ],
)
def image_patches(
    b: Builder,
    x: Expr,
    *,
    ksizes: Sequence[int],
    strides: Sequence[int],
    rates: Sequence[int],
    padding: str,
) -> Expr:
    *outer, pixels, channels = (
        found := patches(b, x, spatial_windows(ksizes[1:3], strides, padding, rates))
    ).sizes
    return b.reshape(found, [*outer, b.product([pixels, channels])])


@lowers(
    "ExtractVolumePatches",
    because=LACKING,
    examples=[
        example(
            floats(2, 4, 5, 3, 2), ksizes=[1, 2, 3, 2, 1], strides=[1, 1, 2, 2, 1], padding=each
        )
        for each in ("SAME", "VALID")
    ],
)
def volume_patches(
    b: Builder, x: Expr, *, ksizes: Sequence[int], strides: Sequence[int], padding: str
) -> Expr:
    """Extracts the 2D patches of each depth slice, and then patches along the depth."""
    depth_window, *plane_windows = spatial_windows(ksizes[1:4], strides, padding)
    batch, depth, *rest = x.sizes
    found = patches(b, b.reshape(x, [b.product([batch, depth]), *rest]), plane_windows)
    rows, columns, width = found.size(1), found.size(2), b.product(found.sizes[3:])
    found = b.reshape(found, [batch, depth, b.product([rows, columns]), width])
    found = patches(b, found, [depth_window, Window(1, 1)])
    return b.reshape(found, [batch, found.size(1), rows, columns, width * depth_window.size])


@lowers(
    "Dilation2D",
    because=LACKING,
    examples=[
        example(
            usual(2, 6, 5, 2),
            fixed(3, 2, 2),
            strides=[1, 2, 1, 1],
            rates=[1, 1, 2, 1],
            padding=each,
        )
        for each in ("SAME", "VALID")
    ],
)
def dilation(
    b: Builder, x: Expr, kernel: Expr, *, strides: Sequence[int], rates: Sequence[int], padding: str
) -> Expr:
    """Computes the maximum of x + kernel over each window."""
    sizes = [kernel.need_size(axis, "the filter's size") for axis in (0, 1)]
    found = patches(b, x, spatial_windows(sizes, strides, padding, rates), _LOWEST)
    return b.max(found + b.reshape(kernel, [math.prod(sizes), kernel.size(2)]), 3)
