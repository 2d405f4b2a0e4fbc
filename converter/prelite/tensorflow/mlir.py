"""`tf.mlir.experimental`, with its failures turned into errors."""

import re
from collections.abc import Callable

import tensorflow as tf
from google import protobuf
from google.protobuf import text_format
from tensorflow.python import _pywrap_mlir

from prelite_passes.errors import PreliteError


def from_graph_def(graph_def: bytes) -> str:
    graph = tf.compat.v1.GraphDef.FromString(graph_def)
    if protobuf.__version__.startswith("5."):
        # TensorFlow passes on `str(graph)`, in which this protobuf leaves quotes unescaped.
        graph = text_format.MessageToString(graph)
    # Its default pipeline would empty a graph that has no fetches.
    return _checked(lambda: tf.mlir.experimental.convert_graph_def(graph, "", True))


def run_passes(text: str, pipeline: str) -> str:
    return _checked(lambda: tf.mlir.experimental.run_pass_pipeline(text, pipeline, True))


def vhlo_text(bytecode: bytes) -> str:
    """Return StableHLO's bytecode as VHLO text. The public wrapper takes only text as input."""
    return _checked(lambda: _pywrap_mlir.ExperimentalRunPassPipeline(bytecode, b"", False))


def _checked(action: Callable[[], str]) -> str:
    try:
        text = action()
    except tf.errors.OpError as error:
        line = error.message.strip().partition("\n")[0]
        named = re.search(r'error: loc\("(.*?)"\): ', line)
        cause = line[named.end() :] if named else re.sub(r"^.*?error: ", "", line)
        message = cause.removeprefix("Invalid pass_pipeline: ")[:400]
        raise PreliteError(message, named[1] if named else "") from None
    if text.startswith("// error"):
        raise PreliteError("it gave no result and no reason")
    return text
