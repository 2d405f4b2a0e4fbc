"""What TFLite Micro takes."""

from ai_edge_litert import schema_py_generated as schema

from prelite.tflite import flatbuffer
from prelite_passes.errors import PreliteError

_Op = schema.BuiltinOperator
_NAMES = """
    ABS ADD ADD_N ARG_MAX ARG_MIN ASSIGN_VARIABLE AVERAGE_POOL_2D BATCH_MATMUL
    BATCH_TO_SPACE_ND BROADCAST_ARGS BROADCAST_TO CALL_ONCE CAST CEIL CONCATENATION CONV_2D COS
    CUMSUM DEPTH_TO_SPACE DEPTHWISE_CONV_2D DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU
    EMBEDDING_LOOKUP EQUAL EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER
    GATHER_ND GREATER GREATER_EQUAL HARD_SWISH IF L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS
    LESS_EQUAL LOG LOG_SOFTMAX LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAX_POOL_2D MAXIMUM
    MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2 PRELU QUANTIZE READ_VARIABLE
    REDUCE_ALL REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
    REVERSE_V2 ROUND RSQRT SELECT_V2 SHAPE SIN SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH
    SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM SVDF TANH
    TRANSPOSE TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK VAR_HANDLE WHILE ZEROS_LIKE
"""
OPS = frozenset(_NAMES.split())


def fit_to_micro(model: schema.ModelT) -> None:
    """Undo the converter's choice of SELECT, and name every op that Micro still lacks."""
    for code in model.operatorCodes or ():
        if code.builtinCode == _Op.SELECT and _selects_by_element(model, code):
            code.builtinCode = code.deprecatedBuiltinCode = _Op.SELECT_V2
            code.version = 1
    if lacking := sorted(flatbuffer.count_ops(model)[0].keys() - OPS):
        hint = "rewrite the model with other ops, or choose another --runtime"
        raise PreliteError(f"Micro has no kernel for {', '.join(lacking)}", hint=hint)


def _selects_by_element(model: schema.ModelT, code: schema.OperatorCodeT) -> bool:
    """With a vector for a condition, SELECT picks rows, and SELECT_V2 columns."""
    return all(
        len(graph.tensors[op.inputs[0]].shape or ())
        in (0, len(graph.tensors[op.outputs[0]].shape or ()))
        for graph in model.subgraphs
        for op in graph.operators or ()
        if model.operatorCodes[op.opcodeIndex] is code
    )
