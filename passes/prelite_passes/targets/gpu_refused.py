"""The ops that the GPU back end has, and the forms of them that it refuses.

A form counts as refused if the back end leaves it to the CPU, or fails to start with it.
So BITCAST is not listed: its shader does not compile once an elementwise op reads its result.
"""

from prelite_passes.ops.tfl import named
from prelite_passes.targets import conditions
from prelite_passes.targets import refused_forms as forms
from prelite_passes.targets.element_types import without_types
from prelite_passes.targets.ranks import above_rank
from prelite_passes.targets.table import Condition, Row, Support

_BINARY = """
    atan2 div equal floor_div floor_mod greater greater_equal less less_equal logical_and logical_or
    maximum minimum not_equal pow right_shift squared_difference sub
"""
_REDUCTIONS = "mean reduce_all reduce_any reduce_max reduce_min reduce_prod sum"
_PADS = "mirror_pad pad padv2"
_WEIGHTED = "conv_2d depthwise_conv_2d fully_connected transpose_conv"

KERNELS = named(
    f"""
    {_BINARY} {_REDUCTIONS} {_PADS} {_WEIGHTED}
    abs add add_n arg_max average_pool_2d batch_matmul cast ceil concatenation cos cumsum
    depth_to_space dequantize dynamic_update_slice elu embedding_lookup exp floor gather gelu
    hard_swish leaky_relu log logical_not logistic max_pool_2d mul neg one_hot pack prelu quantize
    relu relu6 relu_n1_to_1 reshape resize_bilinear resize_nearest_neighbor reverse_v2 round rsqrt
    select select_v2 sign sin slice softmax space_to_depth split split_v sqrt square strided_slice
    tanh tile topk_v2 transpose unpack
    """
)


def _refuses(ops: str | frozenset[str], form: str, when: Condition) -> Row:
    listed = named(ops) if isinstance(ops, str) else ops
    return Row(Support.REFUSED, listed, f"refuses {{ops}} {form}", when=when)


def _miscomputes(ops: str, form: str, when: Condition) -> Row:
    return Row(Support.WRONG, named(ops), f"miscomputes {{ops}} {form}", when=when)


ROWS = (
    above_rank(4, KERNELS),
    _refuses(KERNELS, "with an int64 tensor", forms.has_int64),
    _refuses(KERNELS, "with an int16 tensor", forms.has_int16),
    _refuses(KERNELS, "with strings, complex numbers or 64 bits", forms.has_wide_type),
    _refuses(KERNELS, "with an empty tensor", forms.has_empty_tensor),
    _refuses(KERNELS - named("add dequantize mul"), "of constants", forms.has_only_constants),
    without_types(
        f"""
        add_n cumsum depth_to_space mean one_hot pow quantize resize_nearest_neighbor space_to_depth
        split split_v squared_difference topk_v2 unpack {_PADS}
        """,
        "int32",
    ),
    without_types(f"arg_max resize_nearest_neighbor strided_slice tile unpack {_PADS}", "bool"),
    without_types(
        f"""
        average_pool_2d batch_matmul elu exp gelu hard_swish leaky_relu max_pool_2d mean prelu
        relu_n1_to_1 {_PADS}
        """,
        *("int8", "uint8"),
    ),
    without_types("select", "int8", "quantized int8"),
    without_types("embedding_lookup", "int8", "int32", "uint8", "quantized uint8", "bool"),
    _refuses(
        f"""
        arg_max cumsum one_hot reshape resize_bilinear resize_nearest_neighbor reverse_v2 slice
        split_v strided_slice tile topk_v2 transpose {_PADS} {_REDUCTIONS}
        """,
        "with computed parameters",
        conditions.has_computed_bounds,
    ),
    _refuses("split", "with computed parameters", forms.has_computed_axis),
    _refuses("dynamic_update_slice", "at a constant position", forms.has_constant_start),
    _refuses(f"batch_matmul {_WEIGHTED}", "of constant data", forms.has_constant_data),
    _refuses(_WEIGHTED, "with a computed bias", forms.has_computed_bias),
    _refuses("fully_connected", "with uint8 weights", forms.has_uint8_weights),
    _refuses("transpose_conv", "with a fused activation", forms.has_fused_activation),
    _refuses("batch_matmul", "with a broadcast batch", forms.broadcasts_batch),
    _refuses(
        f"{_BINARY} pack select select_v2", "with one operand twice", forms.has_one_operand_twice
    ),
    _refuses(
        f"{_BINARY} add mul", "of a computed scalar and a tensor", forms.broadcasts_computed_scalar
    ),
    _refuses(
        "equal logical_and logical_or not_equal",
        "with a single Boolean constant",
        forms.has_single_boolean_constant,
    ),
    _refuses("add_n", "of more than two terms", forms.has_over_two_operands),
    _refuses("select select_v2", "with a broadcast branch", forms.broadcasts_branch),
    _refuses(
        "embedding_lookup gather pack select select_v2",
        "of a float16 constant",
        forms.has_float16_constant,
    ),
    _refuses("gather", "unless its indices are a vector of int32", forms.has_no_vector_of_indices),
    _refuses("embedding_lookup", "in a computed table", forms.has_computed_table),
    _refuses("embedding_lookup", "in a table that is not a matrix", forms.has_no_matrix_as_table),
    _refuses("strided_slice", "unless it steps forward inside each axis", forms.is_no_plain_range),
    _refuses(_PADS, "below rank 3", forms.has_rank_below_three),
    _refuses("transpose", "below rank 2", forms.has_rank_below_two),
    _refuses("mirror_pad", "in the symmetric mode", forms.is_symmetric),
    _refuses("one_hot", "along another axis than -1", forms.has_inner_axis),
    _refuses("prelu", "unless it has a constant slope for each channel", forms.has_unusual_slopes),
    _refuses("softmax", "with a beta other than 1", forms.has_beta),
    _refuses("depth_to_space space_to_depth", "with blocks of 1", forms.has_blocks_of_one),
    _refuses("dequantize quantize", "with several scales", forms.has_several_scales),
    _refuses("dequantize", "of a computed tensor with no scale", forms.has_no_scale),
    _refuses("dequantize", "of a constant below rank 4", forms.restores_unreadable_constant),
    # The rules for the refused forms of these ops also correct these wrong forms.
    _miscomputes("gather", "with batch axes", forms.has_batch_dims),
    _miscomputes(
        "embedding_lookup", "with one scale for all rows", forms.has_one_scale_for_all_rows
    ),
)
