"""Worker jobs: TensorFlow's calibrator and its quantizer, both from file to file."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from tensorflow.compiler.mlir.lite import types_pb2
from tensorflow.lite.python.convert import mlir_quantize
from tensorflow.lite.python.optimize import calibrator

from prelite.common.calls import Call

_ACTIVATIONS = {
    "int8": (types_pb2.QUANTIZED_INT8, tf.int8),
    "int16x8": (types_pb2.QUANTIZED_INT16, tf.int16),
}


def add_intermediates(content: bytes) -> bytes:
    """Give each fused LSTM the tensors that hold the ranges of its gates."""
    return bytes(calibrator.add_intermediate_tensors(content))


def observe(content: bytes, calls: Sequence[Call]) -> bytes:
    """The file, with the range of each tensor over these calls from a fresh state."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    # The public class cannot resize an input twice, and guesses the order of inputs.
    native = calibrator.Calibrator(content)._calibrator
    shapes: dict[str, list[list[int]]] = {}
    for call in calls:
        inputs = _in_order(model, call)
        if shapes.get(call.signature) != (current := [list(each.shape) for each in inputs]):
            native.Prepare(current, call.signature)
            shapes[call.signature] = current
        native.FeedTensor(inputs, call.signature)
    return bytes(native.Calibrate())


def quantize(content: bytes, mode: str, quantize_io: bool, keep_float: Sequence[str]) -> bytes:
    """`content` holds its ranges. `keep_float` names the outputs of ops to leave alone."""
    activations, stored = _ACTIVATIONS[mode]
    ports = stored if quantize_io else tf.float32
    return bytes(
        mlir_quantize(
            content,
            fully_quantize=quantize_io,
            inference_type=activations,
            input_data_type=ports,
            output_data_type=ports,
            denylisted_nodes=set(keep_float),
        )
    )


def _in_order(model: schema.ModelT, call: Call) -> list[np.ndarray]:
    entry = next(
        each for each in model.signatureDefs if each.signatureKey.decode() == call.signature
    )
    names = {port.tensorIndex: port.name.decode() for port in entry.inputs or ()}
    return [call.inputs[names[index]] for index in model.subgraphs[entry.subgraphIndex].inputs]
