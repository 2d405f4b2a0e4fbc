"""The bytes that each of Micro's kernels takes from the arena on a Cortex-M with CMSIS-NN."""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from prelite_passes.ir import Node, Value
from prelite_passes.ir.tfl import lstm, opcodes, tensors
from prelite_passes.ops.tfl import named
from prelite_passes.targets.cmsis_nn import becomes_a_convolution


class Build(Enum):
    DSP = auto()
    """The build for a Cortex-M4, M7 or M33."""
    HELIUM = auto()
    """The build for a Cortex-M55 or M85. A dense layer keeps the sums of its weights."""
    SMALL_HELIUM = auto()
    """The Helium build with kernels optimized for size, which compute those sums in each call."""


class Buffers(NamedTuple):
    persistent: tuple[int, ...] = ()
    scratch: tuple[int, ...] = ()
    """The buffers that are planned with the tensors, and last only while the op runs."""


UNKNOWN = frozenset({opcodes.CUSTOM, "tfl.svdf"})
"""`buffers` does not know what these ops take."""

_WORD = 4
_HELIUM_CHANNELS = 124
"""Helium's depthwise convolution works on blocks of this many channels."""
_SOFTMAX_TABLE = 513 * 2
_STRUCTURES = {
    8: "arg_max arg_min cast gather gather_nd pack read_variable slice split split_v "
    "transpose unpack",
    24: "assign_variable call_once if logistic relu6 select_v2 tanh var_handle while",
    32: "dequantize equal greater greater_equal less less_equal not_equal quantize relu",
    40: "concatenation reshape squeeze",
    52: "mean mul reduce_all reduce_max reduce_min sum",
    72: "add pad padv2 softmax sub",
    96: "average_pool_2d batch_matmul conv_2d depthwise_conv_2d fully_connected l2_pool_2d "
    "max_pool_2d transpose_conv",
    120: "strided_slice",
    160: "squared_difference",
    256: "elu",
    928: "unidirectional_sequence_lstm",
}
"""Maps a size in bytes, of an op's options and its kernel's structure together, to the ops."""
_STRUCTURE_SIZES = {op: size for size, names in _STRUCTURES.items() for op in named(names)}
_OTHER_STRUCTURE = 64


def buffers(node: Node, build: Build) -> Buffers:
    own = _KERNELS[node.op](node, build) if node.op in _KERNELS else Buffers()
    return own._replace(scratch=tuple(filter(None, own.scratch)))


def structure_size(node: Node) -> int:
    return _STRUCTURE_SIZES.get(node.op, _OTHER_STRUCTURE)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def byte_size(value: Value) -> int:
    """Return the size in bytes. A variable's handle counts as an int32."""
    dtype = tensors.numpy_type(value)
    return _elements(value) * (np.dtype(dtype).itemsize if dtype else _WORD)


def _elements(value: Value) -> int:
    return math.prod(tensors.default_shape(value))


def _type(node: Node) -> str:
    return str(node.outputs[0].type.dtype)


def _is_dilated(node: Node) -> bool:
    return any(node.attrs.get(f"dilation_{axis}_factor", 1) > 1 for axis in "hw")


def _multipliers(channels: int) -> tuple[int, int]:
    """Return the sizes of the buffers that hold a multiplier and a shift for each channel."""
    return _WORD * channels, _WORD * channels


def _columns(window: int, dtype: str, build: Build) -> int:
    """Return the size of the buffer into which a convolution unfolds its windows.

    It holds two windows widened to 16 bits, or with Helium four as they are.
    """
    if build == Build.DSP:
        return 4 * round_up(window, 4)
    return 4 * round_up(window * (2 if dtype == "int16" else 1), 16)


def _convolution(node: Node, build: Build) -> Buffers:
    if (dtype := _type(node)) == "float32":
        return Buffers()
    channels, height, width, depth = tensors.default_shape(node.inputs[1])
    given = tensors.default_shape(node.inputs[0])[-1]
    is_pointwise = dtype == "int8" and (height, width, depth) == (1, 1, given)
    scratch = (
        0
        if is_pointwise and not _is_dilated(node)
        else _columns(height * width * given, dtype, build)
    )
    return Buffers(_multipliers(channels), (scratch,))


def _depthwise_convolution(node: Node, build: Build) -> Buffers:
    if _type(node) == "float32":
        return Buffers()
    _, height, width, channels = tensors.default_shape(node.inputs[1])
    batch, *_, given = tensors.default_shape(node.inputs[0])
    window, scratch = height * width, 0
    if _type(node) == "int8" and build != Build.DSP and given == 1 < channels:
        scratch = _columns(window, "int8", build) + window * channels  # It becomes a convolution.
    elif _type(node) == "int8" and given == channels and batch == 1 and not _is_dilated(node):
        if build != Build.DSP:
            scratch = 4 * _HELIUM_CHANNELS * window
        elif (height, width) != (3, 3):
            scratch = 2 * channels * window
    return Buffers(_multipliers(channels), (scratch,))


def _transposed_convolution(node: Node, build: Build) -> Buffers:
    channels, height, width, depth = tensors.default_shape(node.inputs[1])
    down, across = node.attrs["stride_h"], node.attrs["stride_w"]
    scratch: tuple[int, ...] = ()
    if _type(node) == "int16":
        scratch = 8 * _elements(node.output), 8 * channels
    elif _type(node) == "int8" and becomes_a_convolution(node):
        scratch = _columns(height * width * depth, "int8", build), _elements(node.inputs[1])
    elif _type(node) == "int8":
        row = (tensors.default_shape(node.inputs[2])[2] - 1) * across + max(width, down)
        scratch = (_WORD * row * channels * max(height, down),)
    return Buffers(_multipliers(channels), scratch)


def _dense(node: Node, build: Build) -> Buffers:
    weights = node.inputs[1]
    if _type(node) != "int8" or not weights.type.quantization:
        return Buffers()
    units, depth = tensors.default_shape(weights)[-2:]
    own = () if weights.type.quantization.is_per_tensor else _multipliers(units)
    if len(tensors.default_shape(node.output)) > 2 and not depth % 4:  # It becomes a convolution.
        return Buffers(own, () if own else (sum(_multipliers(units)),))
    if build == Build.HELIUM and tensors.is_constant(weights):
        return Buffers((*own, _WORD * units))
    return Buffers(own, () if build == Build.DSP else (_WORD * units,))


def _batch_matmul(node: Node, build: Build) -> Buffers:
    """The buffers include a transposed copy of each operand that has the wrong layout."""
    is_copied = node.attrs.get("adj_x"), not node.attrs.get("adj_y")
    copied = (each for each, flag in zip(node.inputs, is_copied, strict=True) if flag)
    sums = _WORD * max(tensors.default_shape(node.output)[-1:], default=1)
    has_sums = _type(node) == "int8" and build != Build.DSP
    return Buffers(tuple(48 + byte_size(each) for each in copied), (sums * has_sums,))


def _lstm(node: Node, build: Build) -> Buffers:
    cell = node.inputs[lstm.CELL]
    if _type(node) == "float32":
        return Buffers((), (byte_size(cell),) * 4)
    sums = tensors.default_shape(cell)[-1] * (_WORD if _type(node) == "int8" else 8)
    return Buffers((sums,) * 8, (byte_size(cell),) * 3)


def _average_pool(node: Node, build: Build) -> Buffers:
    has_sums = _type(node) != "float32" and build == Build.DSP
    return Buffers((), (_WORD * tensors.default_shape(node.output)[-1] * has_sums,))


def _reduction(node: Node, build: Build) -> Buffers:
    has_sums = node.op in named("mean sum") and _type(node) != "float32"
    rank = len(tensors.default_shape(node.inputs[0]))
    counts = _elements(node.output) * has_sums, rank, _elements(node.inputs[1])
    return Buffers((), tuple(_WORD * count for count in counts))


def _softmax(node: Node, build: Build) -> Buffers:
    return Buffers((_SOFTMAX_TABLE,) * 2 if str(node.inputs[0].type.dtype) == "int16" else ())


def _by_operand(node: Node, build: Build) -> Buffers:
    return Buffers((), (_WORD * len(node.inputs),))


def _by_axis(node: Node, build: Build) -> Buffers:
    return Buffers((), (_WORD * len(tensors.default_shape(node.output)),) * 2)


_KERNELS: dict[str, Callable[[Node, Build], Buffers]] = {
    "tfl.add_n": _by_operand,
    "tfl.average_pool_2d": _average_pool,
    "tfl.batch_matmul": _batch_matmul,
    "tfl.conv_2d": _convolution,
    "tfl.depthwise_conv_2d": _depthwise_convolution,
    "tfl.fully_connected": _dense,
    "tfl.mirror_pad": _by_axis,
    "tfl.softmax": _softmax,
    "tfl.transpose_conv": _transposed_convolution,
    opcodes.FUSED_LSTM: _lstm,
    **dict.fromkeys(named("mean reduce_all reduce_max reduce_min sum"), _reduction),
}
