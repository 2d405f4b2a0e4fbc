"""`tf.mlir.experimental`, with its failures turned into errors."""

import faulthandler
import re
from collections.abc import Callable

import tensorflow as tf
from google import protobuf
from google.protobuf import text_format
from packaging.version import Version
from tensorflow.python import _pywrap_mlir

from prelite_passes.errors import PreliteError

_SECONDS_TO_READ, _BYTES_READ_IN_A_SECOND = 10, 1 << 20
_VERSION = re.compile(rb"StableHLO_v(\d+\.\d+\.\d+)")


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
    """Return StableHLO's bytecode as VHLO text, or raise if it is not a valid program.

    On some damaged bytecode the reader never ends, and holds the interpreter's lock. Only
    `faulthandler` can end the worker then.
    """
    seconds = _SECONDS_TO_READ + len(bytecode) / _BYTES_READ_IN_A_SECOND
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        # The public wrapper takes only text as input.
        text = _checked(lambda: _pywrap_mlir.ExperimentalRunPassPipeline(bytecode, b"", False))
        if "vhlo." in text:
            _check_stablehlo(bytecode)
        return text
    except PreliteError:
        _check_version(bytecode)
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()


def _check_version(bytecode: bytes) -> None:
    """Raise if the bytecode is from a later StableHLO, whose new ops and types look like damage."""
    from tensorflow.compiler.mlir.stablehlo import stablehlo

    stated, newest = _VERSION.search(bytecode[:64]), stablehlo.get_current_version()
    if stated and (version := Version(stated[1].decode())) > Version(newest):
        message = f"it has version {version}, and this TensorFlow reads up to {newest}"
        raise PreliteError(f"{message}; upgrade TensorFlow")


def _check_stablehlo(bytecode: bytes) -> None:
    """VHLO has no rules for its ops' axes and shapes. Turning it into StableHLO checks those."""
    from tensorflow.compiler.mlir.stablehlo import stablehlo

    name = "deserialize_portable_artifact"
    deserialize = getattr(stablehlo, f"{name}_str", None) or getattr(stablehlo, name)
    try:
        deserialize(bytecode)
    except (ValueError, SystemError):  # TensorFlow 2.16 raises the second.
        raise PreliteError("it is damaged, as one of its ops breaks StableHLO's rules") from None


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
