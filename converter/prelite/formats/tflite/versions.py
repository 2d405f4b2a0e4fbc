"""The version that each op needs, and the first release of TFLite that runs a file.

The facts are those of LiteRT's `op_version.cc` and `runtime_version.cc`. A node gets the highest
version whose condition it meets. The comments mark where those files would understate it.
"""

from collections.abc import Callable, Iterator
from typing import Any

from packaging.version import Version

from prelite_passes.ir import Module, Node, Value
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.tfl.tensors import default_shape, fields_of, is_variable, operand
from prelite_passes.ir.types import FLOAT32
from prelite_passes.ops.tfl import named

MIN_RUNTIME_VERSION = "min_runtime_version"
"""The metadata entry in which a file states the first release that runs it."""

Condition = Callable[[Node], Any]


def _typed(side: str, position: int, names: str) -> Condition:
    dtypes = frozenset(names.replace("float8", "float8_e4m3fn float8_e5m2").split())

    def holds(node: Node) -> bool:
        values = getattr(node, side)
        return position < len(values) and str(values[position].type.dtype) in dtypes

    return holds


def _is(name: str) -> Condition:
    return lambda node: node.op == opcodes.PREFIX + name


def _takes(names: str, position: int = 0) -> Condition:
    return _typed("inputs", position, names)


def _gives(names: str, position: int = 0) -> Condition:
    return _typed("outputs", position, names)


def _option(key: str, *unset: Any) -> Condition:
    """Return the condition that the option is set, to a value other than those in `unset`."""
    return lambda node: node.attrs.get(key) not in (None, *(unset or (False,)))


def _all(*conditions: Condition) -> Condition:
    return lambda node: all(each(node) for each in conditions)


def _any(*conditions: Condition) -> Condition:
    return lambda node: any(each(node) for each in conditions)


def _not(condition: Condition) -> Condition:
    return lambda node: not condition(node)


def _has_type(names: str) -> Condition:
    return _any(_takes(names), _gives(names))


def _rank(value: Value) -> int:
    return len(value.type.shape or ())


def _rank_over(limit: int) -> Condition:
    return lambda node: _rank(node.inputs[0]) > limit


def _gives_no_matrix(node: Node) -> bool:
    return _rank(node.outputs[0]) != 2


def _per_channel(position: int, side: str = "inputs") -> Condition:
    def holds(node: Node) -> bool:
        values = getattr(node, side)[position : position + 1]
        return any(v.type.quantization and v.type.quantization.axis is not None for v in values)

    return holds


def _has_blocks(node: Node) -> bool:
    return any(v.type.quantization and v.type.quantization.block_shape for v in node.inputs)


def _hybrid(position: int = 1) -> Condition:
    """Return the condition that the weights are integers, and the activations floats."""
    return _all(_takes("int8", position), _gives("float32"))


def _is_quantized(node: Node) -> bool:
    return node.inputs[0].type.quantization is not None


def _broadcasts_in_five_dimensions(node: Node) -> bool:
    first, second = node.inputs[:2]
    return first.type.shape != second.type.shape and max(_rank(first), _rank(second)) > 4


def _is_grouped(node: Node) -> bool:
    data, weights = (value.type.shape for value in node.inputs[:2])
    return bool(data and weights and data[-1] is not None and data[-1] != weights[-1])


def _scales_up(node: Node) -> bool:
    found = [value.type.quantization for value in (*node.inputs[:2], node.output)]
    scales = [float(each.scales) for each in found if each and each.is_per_tensor]
    return len(scales) == 3 and scales[0] * scales[1] >= scales[2]


def _never(node: Node) -> bool:
    """The condition for a version that the converter no longer gives to any op."""
    return False


def _always(node: Node) -> bool:
    return True


_INT8, _INT16, _FLOAT16, _FLOAT8 = map(_takes, ("int8", "int16", "float16", "float8"))
_BOOL, _STRING, _UINT32, _INT4 = map(_takes, ("bool", "string", "uint32", "int4"))
_SMALL_INTEGERS = _takes("int8 int16")
_ASYMMETRIC = _option("asymmetric_quantize_inputs")
_WIDE_BIAS = _all(_gives("int16"), _option("quantized_bias_type", FLOAT32))
_ANY_SCALE = _all(_INT16, _is_quantized, lambda node: not node.attrs.get("pot_scale_int16", True))
_INT8_OR_INT16 = _INT8, _INT16

# For each group of ops: the release that brought each version, from 1 on, and then the condition
# under which a node needs each version from 2 on.
_ROWS: dict[str, tuple[Any, ...]] = {
    "abs": (
        "1.13 2.4 2.5 2.6 2.12",
        *(_takes("int8 uint8"), _INT16, _all(_INT16, _not(_is_quantized)), _takes("int32")),
    ),
    "add": (
        "1.5 1.14 2.4 2.6 2.13 2.23",
        *(_INT8, _ANY_SCALE, _takes("int64"), _all(_INT16, _not(_is_quantized)), _FLOAT16),
    ),
    "arg_max arg_min": ("1.9 1.14 2.9", _INT8, _BOOL),
    "average_pool_2d max_pool_2d": ("1.5 1.14 2.3", *_INT8_OR_INT16),
    "batch_matmul": ("2.3 2.3 2.4 2.5", *_INT8_OR_INT16, _all(_hybrid(), _ASYMMETRIC)),
    # LiteRT names 2.12 for version 4, which that release does not register. The same holds for EXP.
    "batch_to_space_nd space_to_batch_nd": (
        "1.6 1.14 2.3 2.13",
        *(_INT8, lambda node: _rank(node.inputs[0]) != 4, _INT16),
    ),
    "bidirectional_sequence_lstm": ("1.14 1.14 1.14", _hybrid(), _all(_hybrid(), _ASYMMETRIC)),
    "bidirectional_sequence_rnn unidirectional_sequence_rnn": (
        "1.14 1.14 2.3",
        *(_hybrid(), _all(_hybrid(), _ASYMMETRIC)),
    ),
    # No runtime has version 1 of this op.
    "broadcast_to": ("2.5 2.5 2.5 2.23", _always, _SMALL_INTEGERS, _FLOAT8),
    "cast": (
        "1.5 2.7 2.8 2.9 2.12 2.15 2.17 2.21 2.23",
        *map(_has_type, ("uint32", "int8", "uint16", "float16 float64")),
        *(_INT4, *map(_has_type, ("bfloat16", "int2 uint4", "float8"))),
    ),
    "concatenation": (
        "1.5 1.14 2.3 2.14 2.21 2.23 2.23",
        *(*_INT8_OR_INT16, _UINT32, _INT4, _FLOAT16, _FLOAT8),
    ),
    # LiteRT looks for int16 weights, which no kernel takes, and so gives int16x8 version 1.
    "conv_2d": (
        "1.5 1.14 1.14 2.3 2.4 2.9 2.11 2.15",
        *(_hybrid(), *_INT8_OR_INT16, _all(_hybrid(), _per_channel(1)), _is_grouped),
        *(_all(_INT8, _takes("int4", 1)), _WIDE_BIAS),
    ),
    "cos": ("1.14 2.23", _FLOAT16),
    "depth_to_space": ("2.1 2.5", _INT8),
    "depthwise_conv_2d": (
        "1.5 1.12 1.14 2.2 2.3 2.3 2.11",
        _any(_option("dilation_w_factor", 1), _option("dilation_h_factor", 1)),
        *(_INT8, _hybrid(), _INT16, _all(_hybrid(), _per_channel(1))),
        _all(_INT8, _takes("int4", 1)),
    ),
    "dequantize": (
        "1.13.1 1.14 1.15 2.2 2.7 2.18 2.21 2.22 2.23",
        *(_INT8, _takes("int16 float16"), _never, _per_channel(0), _INT4),
        *(_takes("int2"), _takes("uint4"), _FLOAT8),
    ),
    "div": ("1.6 2.3", _broadcasts_in_five_dimensions),
    "dynamic_update_slice": (
        "2.9 2.17 2.19 2.20 2.21 2.22",
        *(_takes("int64", 2), _FLOAT16, _INT16, _INT4, _takes("bfloat16")),
    ),
    "embedding_lookup": (
        "1.13 1.14 1.14 2.18 2.21",
        *(_never, _never, _any(_takes("int4", 1), _per_channel(1)), _takes("int2", 1)),
    ),
    "equal": ("1.14 1.14 2.3 2.13 2.21", _INT8, _STRING, _never, _INT16),
    "exp": ("1.7 2.13", _SMALL_INTEGERS),
    "fake_quant": ("1.5 1.10", _option("narrow_range")),
    "fill": (
        "1.13 2.3 2.5 2.12 2.23",
        *(_takes(names, 1) for names in ("bool string", "int8 int16", "float16", "float8")),
    ),
    "floor_div": ("1.14 1.14 2.13", _takes("float32"), _SMALL_INTEGERS),
    "floor_mod": ("1.13 2.13", _SMALL_INTEGERS),
    # As for convolutions, LiteRT's test for version 7 misses int16x8.
    "fully_connected": (
        "1.5 1.10 1.14 1.14 2.0 2.1 2.3 2.3 2.3 2.11 2.15 2.17 2.18 2.21",
        *(_option("weights_format", "DEFAULT"), _hybrid(), _INT8, _option("keep_num_dims")),
        *(lambda node: len(node.inputs) == 2, _INT16),
        lambda node: "sparsity" in fields_of(node.inputs[1]),
        *(_all(_hybrid(), _ASYMMETRIC), _all(_INT8, _takes("int4", 1)), _WIDE_BIAS),
        *(_all(_hybrid(), _per_channel(1)), _all(_INT16, _takes("int4", 1)), _takes("int2", 1)),
    ),
    "gather": (
        "1.6 1.14 1.15 2.4 2.5 2.13 2.15 2.23",
        *(_INT8, _BOOL, _INT16, _option("batch_dims"), _takes("int16", 1), _INT4, _FLOAT8),
    ),
    "gather_nd": (
        "1.14 2.3 2.5 2.13 2.16 2.23",
        _STRING,
        _INT16,
        _takes("int16", 1),
        _BOOL,
        _FLOAT8,
    ),
    "gelu": ("2.9 2.9 2.23", _takes("int8 uint8"), _FLOAT16),
    "greater less_equal log_softmax": ("1.14 1.14", _INT8),
    "greater_equal less": ("1.14 1.14 2.13", *_INT8_OR_INT16),
    "l2_normalization space_to_depth": ("1.5 1.14", _INT8),
    "leaky_relu": ("1.13.1 2.3", _INT16),
    "log": ("1.14 2.15", _SMALL_INTEGERS),
    "logistic tanh": ("1.14 1.14 2.3", *_INT8_OR_INT16),
    # LiteRT would give both LSTMs version 5 in int16, which no runtime registers.
    "lstm": (
        "1.7 1.10 1.14 2.3",
        *(_option("kernel_type", "FULL"), _hybrid(2), _all(_hybrid(2), _ASYMMETRIC)),
    ),
    "maximum minimum": ("1.14 1.14 2.3 2.3", _INT8, _broadcasts_in_five_dimensions, _INT16),
    "mean": ("1.6 1.14 2.4", *_INT8_OR_INT16),
    # LiteRT names 2.12 for version 3, which that release does not register.
    "mirror_pad": ("1.13.1 2.3 2.13", *_INT8_OR_INT16),
    "mul": (
        "1.5 1.14 1.15 2.3 2.6 2.11 2.13 2.23",
        *(_INT8, _scales_up, _INT16, _takes("int64"), _takes("complex64")),
        *(_any(_all(_INT16, _not(_is_quantized)), _UINT32), _FLOAT16),
    ),
    "not_equal": ("1.14 1.14 2.3 2.21", _INT8, _STRING, _INT16),
    "pack": ("1.11 1.14 2.3 2.13 2.23", *_INT8_OR_INT16, _UINT32, _FLOAT8),
    "pad": ("1.5 1.14 2.4 2.6 2.20 2.23", *_INT8_OR_INT16, _rank_over(4), _BOOL, _FLOAT8),
    "padv2": ("1.9 1.14 2.4 2.6 2.20 2.23", *_INT8_OR_INT16, _rank_over(4), _BOOL, _FLOAT8),
    "quantize": (
        "1.14 1.15 2.7 2.21 2.21 2.21",
        *(
            _gives("int16"),
            _per_channel(0, "outputs"),
            _has_type("int4"),
            _has_type("uint4"),
            _never,
        ),
    ),
    "range": ("1.13 2.14", _takes("int64")),
    "reduce_max reduce_min": ("1.11 1.14 2.5", *_INT8_OR_INT16),
    "reduce_prod": ("1.11 2.6", _SMALL_INTEGERS),
    "relu": ("1.5 2.1 2.5", _takes("int8 uint8"), _INT16),
    "relu6": ("1.5 1.14 2.5", *_INT8_OR_INT16),
    "resize_bilinear": ("1.7 1.14 2.2 2.5", _INT8, _option("half_pixel_centers"), _INT16),
    "resize_nearest_neighbor": (
        "1.13.1 1.14 2.3 2.4",
        *(_INT8, _any(_option("half_pixel_centers"), _option("align_corners")), _INT16),
    ),
    "reverse_v2": ("1.14 2.2 2.5 2.23", _BOOL, _INT8, _FLOAT8),
    "rnn": ("1.5 1.14 2.3", _hybrid(), _all(_hybrid(), _ASYMMETRIC)),
    "rsqrt": ("1.10 2.5 2.15", *_INT8_OR_INT16),
    # LiteRT looks at the type of the condition here, where it means that of the values.
    "select": (
        "1.14 1.14 2.12 2.12",
        *(_gives("int8"), lambda node: 5 in map(_rank, node.inputs), _gives("uint32")),
    ),
    "select_v2": ("2.2 2.12", _gives("uint32")),
    "sign": ("2.11 2.12", _takes("int32")),
    "sin": ("1.9 2.23", _FLOAT16),
    "slice": (
        "1.14 1.14 1.14 2.4 2.5 2.14 2.21 2.23",
        *(_INT8, _STRING, _INT16, _rank_over(4), _UINT32, _INT4, _FLOAT16),
    ),
    "softmax": ("1.5 1.14 2.3 2.23", *_INT8_OR_INT16, _FLOAT16),
    "sparse_to_dense": ("1.9 1.14 1.15", _takes("int64", 2), _takes("int8 uint8", 2)),
    "split": (
        "1.5 1.14 1.14 2.3 2.23",
        *(_takes(name, 1) for name in ("int8", "int32", "int16", "float8")),
    ),
    "split_v": ("1.13.1 2.3 2.23", _INT8, _FLOAT8),
    "sqrt": ("1.10 2.21", _SMALL_INTEGERS),
    "squared_difference": ("1.13.1 2.5", _INT8),
    "squeeze": ("1.6 2.5", _STRING),
    "strided_slice": (
        "1.6 1.14 2.1 2.2 2.5 2.6 2.14 2.14",
        *(_INT8, _BOOL, _rank_over(4), _STRING),
        *(_any(_option("ellipsis_mask"), _option("new_axis_mask")), _UINT32, _option("offset")),
    ),
    "sub": (
        "1.6 1.14 2.3 2.4 2.4",
        *(_INT8, _broadcasts_in_five_dimensions, _takes("int64"), _ANY_SCALE),
    ),
    "sum": ("1.10 1.15", _INT8),
    "svdf": ("1.5 1.14 2.2 2.3", _hybrid(), _INT8, _all(_hybrid(), _ASYMMETRIC)),
    "tile": ("1.10.1 2.2 2.8", _STRING, _INT8),
    "topk_v2": ("1.7 1.14 2.13", _INT8, _any(_INT16, _takes("int16", 1), _gives("int16", 1))),
    "transpose": (
        "1.6 1.14 1.15 2.3 2.4 2.12 2.14.4 2.22 2.23",
        *(_INT8, _BOOL, _rank_over(4), _INT16, _rank_over(5), _INT4),
        *(_any(_rank_over(6), _takes("bfloat16")), _FLOAT16),
    ),
    "transpose_conv": (
        "1.9 2.2 2.3 2.13 2.15",
        *(_takes("int8", 1), lambda node: operand(node, 3)),
        *(_option("fused_activation_function", "NONE"), _WIDE_BIAS),
    ),
    "unidirectional_sequence_lstm": (
        "1.13.1 1.14 2.3 2.12",
        *(_hybrid(2), _all(_hybrid(2), _ASYMMETRIC), _option("diagonal_recurrent_tensors")),
    ),
    "unpack": (
        "1.11 1.14 2.2 2.3 2.22 2.23",
        *(_takes("int8 uint8"), _BOOL, _INT16, _takes("float16 bfloat16"), _FLOAT8),
    ),
    "where": ("1.14 2.8", _not(_BOOL)),
}
_ONE_VERSION = {
    "1.5": "embedding_lookup_sparse hashtable_lookup l2_pool_2d local_response_normalization "
    "lsh_projection relu_n1_to_1 reshape skip_gram",
    "1.8": "prelu",
    "1.9": "floor neg",
    "1.10": "expand_dims pow shape",
    "1.11": "logical_and logical_not logical_or one_hot reduce_any",
    "1.12": "square zeros_like",
    "1.14": "add_n ceil elu matrix_diag matrix_set_diag rank reverse_sequence round unique",
    "1.15": "hard_swish if while",
    "2.1": "non_max_suppression_v4 non_max_suppression_v5 scatter_nd",
    "2.2": "densify segment_sum",
    "2.4": "cumsum",
    "2.5": "call_once complex_abs conv_3d hashtable hashtable_find hashtable_import hashtable_size "
    "imag real rfft2d",
    "2.6": "assign_variable broadcast_args conv_3d_transpose read_variable reduce_all var_handle",
    "2.8": "bucketize multinomial random_standard_normal random_uniform",
    "2.10": "atan2 relu_0_to_1 unsorted_segment_max unsorted_segment_prod unsorted_segment_sum",
    "2.11": "unsorted_segment_min",
    "2.13": "bitcast bitwise_xor right_shift",
    "2.15": "dilate reduce_window stablehlo_rng_bit_generator stablehlo_scatter",
    "2.16": "stablehlo_add stablehlo_gather stablehlo_maximum stablehlo_minimum stablehlo_multiply "
    "stablehlo_pad stablehlo_reduce_window",
    "2.17": "stablehlo_and stablehlo_case stablehlo_cbrt stablehlo_shift_left",
    "2.18": "stablehlo_composite",  # LiteRT names 2.17, which does not register it.
}

RELEASES: dict[str, list[Version]] = {}
"""By op, the release that brought each of its versions, from version 1 on."""
_CONDITIONS: dict[str, dict[int, Condition]] = {}
for _names, (_releases, *_conditions) in (
    _ROWS | {v: (k,) for k, v in _ONE_VERSION.items()}
).items():
    for _op in (opcodes.PREFIX + name for name in _names.split()):
        RELEASES[_op] = list(map(Version, _releases.split()))
        _CONDITIONS[_op] = dict(zip(range(2, len(RELEASES[_op]) + 1), _conditions, strict=True))

_INTEGER_DENSE = _all(_is("fully_connected"), _SMALL_INTEGERS)
_CONVOLUTION_WITH_INT32_BIAS = _any(
    _all(_is("conv_2d"), _takes("int32", 2)), _all(_is("transpose_conv"), _takes("int32", 3))
)
FIRST_WITH_STATE_RESETS = Version("2.7")
"""The first release in which an op may write a variable tensor.

That is how a repaired fused LSTM gets its initial state.
"""
FIRST_WITH_BLOCKS = Version("2.21")
"""The first release for weights with a scale for each block.

The kernels read such scales from 2.20 on, but there XNNPACK miscomputes their products.
"""
# What older releases get wrong although they take the op's version, with the first that is right.
UNVERSIONED: list[tuple[Version, Condition]] = [
    (FIRST_WITH_STATE_RESETS, lambda node: any(map(is_variable, node.outputs))),
    # Before 2.8, the kernel silently takes a result of any rank for a matrix.
    (Version("2.8"), _all(_INTEGER_DENSE, _INT16, _gives_no_matrix)),
    # Before 2.10, the kernel silently uses the first channel's scale for all of them.
    (Version("2.10"), _all(_INTEGER_DENSE, _per_channel(1))),
    # Before 2.15, only the first of the axes is reversed.
    (Version("2.15"), _all(_is("reverse_v2"), lambda node: default_shape(node.inputs[1]) > (1,))),
    # From 2.12 on, the kernel for several scales also takes any result for a matrix.
    (Version("2.19"), _all(_INTEGER_DENSE, _INT16, _per_channel(1), _gives_no_matrix)),
    (FIRST_WITH_BLOCKS, _has_blocks),
    # From 2.15 on, a 32-bit bias gives wrong results unless the options name its type.
    (Version("2.23"), _all(_gives("int16"), _not(_WIDE_BIAS), _CONVOLUTION_WITH_INT32_BIAS)),
]
# The kernels that came without a new version of their op, with the first release that has them.
_LATER_KERNELS: list[tuple[str, str, Condition]] = [
    ("2.8", "quantize", _takes("int32")),
    ("2.9", "fully_connected", _all(_INT16, _takes("int32", 2))),
    ("2.14", "sum", _takes("uint8")),
    ("2.16", "split", _takes("int64", 1)),
    ("2.17", "transpose_conv", _hybrid()),
    ("2.20", "div", _INT8),
    ("2.20", "gather", _FLOAT16),
    ("2.20", "gelu", _INT16),
    ("2.20", "neg", _SMALL_INTEGERS),
    ("2.21", "div greater less_equal prelu", _INT16),
    ("2.21", "embedding_lookup", _takes("bool int16 int32 int64", 1)),
    ("2.22", "batch_matmul", _all(_INT16, _takes("int8", 1))),
    ("2.22", "batch_to_space_nd mirror_pad space_to_batch_nd", _BOOL),
    ("2.22", "dynamic_update_slice", _takes("uint8")),
    ("2.22", "fill", _takes("uint8", 1)),
    ("2.22", "resize_nearest_neighbor", _takes("bool int32")),
    ("2.22", "strided_slice", _rank_over(5)),  # It may have come earlier, but after 2.14.
    ("2.22", "tile", _INT16),
]
LATER_KERNELS: dict[str, list[tuple[Version, Condition]]] = {}
for _release, _names, _holds in _LATER_KERNELS:
    for _op in named(_names):
        LATER_KERNELS.setdefault(_op, []).append((Version(_release), _holds))


def is_beyond_table(op: str, version: int) -> bool:
    """Whether the writer could not work this version out again."""
    return version != 1 if op == opcodes.CUSTOM else version > max(1, len(RELEASES.get(op, ())))


def op_version(node: Node) -> int:
    met = (version for version, holds in _CONDITIONS.get(node.op, {}).items() if holds(node))
    version: int = node.attrs.get(opcodes.STATED_VERSION) or max(met, default=1)
    return version


def _releases_needed(node: Node) -> Iterator[Version]:
    yield from RELEASES.get(node.op, [])[: op_version(node)]
    others = (*UNVERSIONED, *LATER_KERNELS.get(node.op, ()))
    yield from (release for release, holds in others if holds(node))


def min_runtime_version(module: Module) -> str | None:
    """The first release that runs the file's builtin ops, such as `2.7.0`."""
    needed = {each for node in opcodes.all_operators(module) for each in _releases_needed(node)}
    if not needed:
        return None
    release = max(needed)
    return f"{release.major}.{release.minor}.{release.micro}"
