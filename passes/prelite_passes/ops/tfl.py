"""What is known about the ops of the `tfl` dialect.

Most compute what one of TensorFlow's ops does. The analysis and the builder use that counterpart,
so an op's shape rule and its short name in a rule are written once for both dialects.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prelite_passes.ir import Node, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ops.dimensions import attribute, dims_of, need, total
from prelite_passes.ops.facts import Dim, Fact, Symbol


def activation_of(node: Node) -> str:
    """Return the op's fused activation, which is "NONE" also for an op that can have none."""
    return str(node.attrs.get("fused_activation_function", "NONE"))


def named(names: str) -> frozenset[str]:
    """The ops with these names, which are given without their prefix."""
    return frozenset(opcodes.PREFIX + name for name in names.split())


RANDOM = named("multinomial random_standard_normal random_uniform")
STATEFUL = RANDOM | {
    opcodes.UNWRITTEN,
    *named("assign_variable read_variable var_handle hashtable hashtable_find hashtable_import"),
    *named("hashtable_size lstm rnn svdf bidirectional_sequence_lstm bidirectional_sequence_rnn"),
    *named("unidirectional_sequence_lstm unidirectional_sequence_rnn"),
    # These may run anything.
    *named("call call_once custom delegate if while stablehlo_case stablehlo_composite"),
    *named("stablehlo_custom_call stablehlo_while"),
}


@dataclass(frozen=True)
class Counterpart:
    """The TensorFlow op that takes the same operands, and computes the same."""

    op: str
    renamed: Mapping[str, str] = field(default_factory=dict)
    """TensorFlow's name for each option that it names differently."""
    has_axis_operand: bool = False
    """Whether TensorFlow takes the option `axis` as a last operand."""


_SAME_NAME = """
    Abs AddN ArgMax ArgMin Atan2 BatchToSpaceND BitwiseXor BroadcastArgs BroadcastTo Ceil
    ComplexAbs Cos Cumsum Elu Equal Exp ExpandDims Fill Floor FloorDiv FloorMod GatherNd Greater
    GreaterEqual Imag LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr
    Maximum Mean Minimum MirrorPad Mul Neg NotEqual OneHot Pad Pow Range Rank Real Relu Relu6
    Reshape ReverseV2 Round Rsqrt ScatterNd Select SelectV2 Shape Sign Sin Slice Softmax
    SpaceToBatchND Sqrt Square SquaredDifference Squeeze StridedSlice Sub Sum Tanh Tile Transpose
    Unpack Where ZerosLike
"""
_OTHER_NAME = {
    "add": Counterpart("AddV2"),
    "batch_matmul": Counterpart("BatchMatMulV2"),
    "cast": Counterpart("Cast", {"in_data_type": "SrcT", "out_data_type": "DstT"}),
    "concatenation": Counterpart("ConcatV2", has_axis_operand=True),
    "div": Counterpart("RealDiv"),
    "gather": Counterpart("GatherV2", has_axis_operand=True),
    "logistic": Counterpart("Sigmoid"),
    "pack": Counterpart("Pack", {"values_count": "N"}),
    "padv2": Counterpart("PadV2"),
    "split": Counterpart("Split", {"num_splits": "num_split"}),
    "split_v": Counterpart("SplitV", {"num_splits": "num_split"}),
    **{f"reduce_{op.lower()}": Counterpart(op) for op in ("All", "Any", "Max", "Min", "Prod")},
}


def _in_snake_case(name: str) -> str:
    letters = (f"_{each}" if each.isupper() else each for each in name.replace("ND", "Nd"))
    return "".join(letters).lower().removeprefix("_")


COUNTERPARTS = {
    opcodes.PREFIX + name: counterpart
    for name, counterpart in (
        {_in_snake_case(op): Counterpart(op) for op in _SAME_NAME.split()} | _OTHER_NAME
    ).items()
}
BY_COUNTERPART = {counterpart.op: op for op, counterpart in COUNTERPARTS.items()}


def counterparts_of(ops: Collection[str]) -> list[str]:
    """The `tfl` ops that compute the same as these ops of TensorFlow's."""
    return [BY_COUNTERPART[op] for op in ops if op in BY_COUNTERPART]


def with_counterparts(ops: Collection[str]) -> list[str]:
    return [*ops, *counterparts_of(ops)]


PLAIN_OPTIONS: dict[str, dict[str, Any]] = {
    **{
        op: {"fused_activation_function": "NONE"}
        for op in named("add sub mul div concatenation l2_normalization")
        | named("conv_2d depthwise_conv_2d transpose_conv conv_3d conv_3d_transpose")
        | named("average_pool_2d max_pool_2d l2_pool_2d")
    },
    "tfl.fully_connected": {"fused_activation_function": "NONE", "weights_format": "DEFAULT"},
    "tfl.softmax": {"beta": 1.0},
    "tfl.strided_slice": {"offset": False},
}
"""The option values with which an op computes what its name says, and nothing more."""

ACTIVATIONS = {
    "RELU": "tfl.relu",
    "RELU6": "tfl.relu6",
    "RELU_N1_TO_1": "tfl.relu_n1_to_1",
}
"""The op that computes each fused activation. Kernels differ on the others: most ignore them."""
ACTIVATION_RANGES = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
"""The range to which each of those fused activations clips its operand."""

FULL_OPERAND_COUNTS = {
    **dict.fromkeys(named("conv_2d conv_3d depthwise_conv_2d fully_connected"), 3),
    **dict.fromkeys(named("conv_3d_transpose transpose_conv"), 4),
    **dict.fromkeys(named("lstm unidirectional_sequence_lstm"), 24),
}
"""The ops whose last operands are optional, so that a file may list fewer than these."""

COPYING = named(
    "batch_to_space_nd broadcast_to concatenation depth_to_space dynamic_update_slice expand_dims "
    "gather gather_nd maximum minimum mirror_pad pack pad padv2 reduce_max reduce_min reshape "
    "reverse_v2 select select_v2 slice space_to_batch_nd space_to_depth split split_v squeeze "
    "strided_slice tile transpose unpack max_pool_2d"
)
"""The ops that only copy elements, so that their results keep an operand's scale."""

_DATA_OPERANDS = {
    **dict.fromkeys(named("embedding_lookup fill scatter_nd select select_v2 split"), 1),
    **dict.fromkeys(named("conv_3d_transpose one_hot sparse_to_dense transpose_conv"), 2),
}


def data_operand(op: str, operands: Sequence[Value]) -> Value | None:
    """The operand whose type decides which kernel runs. For most ops it is the first."""
    position = _DATA_OPERANDS.get(op, 0)
    return operands[position] if position < len(operands) else None


def data_type(node: Node) -> str:
    """The type of the node's data, as the runtimes' tables spell it."""
    data = data_operand(node.op, node.inputs)
    return str(data.type.with_shape(None)) if data else ""


def full_operands(node: Node) -> list[Value]:
    """The node's operands, with a `tfl.no_value` for each optional one that it does not list."""
    missing = FULL_OPERAND_COUNTS.get(node.op, 0) - len(node.inputs)
    return [*node.inputs, *[_LEFT_OUT] * missing]


_LEFT_OUT = Node(opcodes.NO_VALUE, types=[tensors.NONE]).output


def is_quantized(node: Node) -> bool:
    return any(value.type.quantization for value in (*node.inputs, *node.outputs))


def tensorflow_op(node: Node) -> str:
    """The node's op, under TensorFlow's name if it has one."""
    return COUNTERPARTS[node.op].op if node.op in COUNTERPARTS else node.op


def is_plain(node: Node) -> bool:
    """Whether the node computes just what its counterpart does on the stored numbers."""
    if is_quantized(node):
        return False
    options = PLAIN_OPTIONS.get(node.op, {}).items()
    return all(node.attrs.get(key, _UNSET.get(key)) == value for key, value in options)


_UNSET = {"fused_activation_function": "NONE", "offset": False, "weights_format": "DEFAULT"}


def _windows(node: Node, x: Fact, *window_sizes: Dim) -> list[Dim]:
    """The batch, and how many windows of this size fit each axis ahead of the channels."""
    batch, *sizes, _ = dims_of(x, len(window_sizes) + 2)
    found = [batch]
    for size, window, axis in zip(sizes, window_sizes, "dhw"[-len(sizes) :], strict=True):
        stride = attribute(node, f"stride_{axis}", 0)
        need(stride > 0)
        lost: int | None = 0
        if node.attrs.get("padding") == "VALID":
            dilation = attribute(node, f"dilation_{axis}_factor", 1)
            lost = (window - 1) * dilation if isinstance(window, int) else None
        if (stride, lost) == (1, 0):
            found.append(size)
        elif isinstance(size, int) and lost is not None:
            found.append(max(0, math.ceil((size - lost) / stride)))
        else:
            found.append(Symbol())
    return found


def _convolution(node: Node, x: Fact, weights: Fact, *_: Fact) -> tuple[Dim, ...]:
    filters, height, width, channels = dims_of(weights, 4)
    return *_windows(node, x, height, width), filters if node.op == "tfl.conv_2d" else channels


def _volume_convolution(node: Node, x: Fact, weights: Fact, *_: Fact) -> tuple[Dim, ...]:
    dims = dims_of(weights, 5)
    return *_windows(node, x, *dims[:3]), dims[-1]


def _transposed_convolution(node: Node, sizes: Fact, weights: Fact, *_: Fact) -> tuple[Dim, ...]:
    listed = sizes.listed() or [None] * len(dims_of(weights))
    return tuple(Symbol() if size is None else size for size in listed)


def _pool(node: Node, x: Fact) -> tuple[Dim, ...]:
    height, width = (attribute(node, f"filter_{side}", 0) for side in ("height", "width"))
    return *_windows(node, x, height, width), dims_of(x)[-1]


def _fully_connected(node: Node, x: Fact, weights: Fact, *_: Fact) -> tuple[Dim, ...]:
    (units, depth), dims = dims_of(weights, 2), dims_of(x)
    if node.attrs.get("keep_num_dims") or (len(dims) == 2 and dims[1] == depth):
        return *dims[:-1], units
    need(depth != 0)
    return total(lambda sizes: math.prod(sizes[1:]) // sizes[0], [depth, *dims]), units


def _keeps_batch(node: Node, x: Fact, *_: Fact) -> tuple[Dim, ...]:
    """Return dimensions that keep the batch. The other sizes are left to what the file states."""
    batch, *others = dims_of(x, 4)
    return batch, *(Symbol() for _ in others)


SHAPE_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(named("conv_2d depthwise_conv_2d"), _convolution),
    **dict.fromkeys(named("average_pool_2d l2_pool_2d max_pool_2d"), _pool),
    **dict.fromkeys(
        named("dequantize dynamic_update_slice gelu hard_swish l2_normalization quantize")
        | named("relu_0_to_1 relu_n1_to_1"),
        lambda node, x, *_: x.dims,
    ),
    **dict.fromkeys(
        named("depth_to_space resize_bilinear resize_nearest_neighbor space_to_depth")
        | named("local_response_normalization"),
        _keeps_batch,
    ),
    "tfl.embedding_lookup": lambda node, rows, table: (*dims_of(rows), *dims_of(table)[1:]),
    "tfl.fully_connected": _fully_connected,
    "tfl.conv_3d": _volume_convolution,
    **dict.fromkeys(named("conv_3d_transpose transpose_conv"), _transposed_convolution),
}
"""The shape rules of the ops that have no counterpart, in the form of those in `shapes`."""
