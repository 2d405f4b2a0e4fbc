"""Worker job: run the TFLite converter, and say briefly why it failed."""

import re
import sys
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.lite.python import lite
from tensorflow.lite.python.convert_phase import ConverterError
from tensorflow.python.saved_model import loader_impl

from prelite.common.errors import ConverterFailedError, MissingOp, MissingOpsError
from prelite.tensorflow.folders import in_empty_folder
from prelite_passes.errors import PreliteError

_NAMED_NODE = re.compile(r'"(?P<op>\w+):", "(?P<node>[^"@]+)')
_NODE_IN_TEXT = re.compile(r"\{\{node (?P<node>[^}]+)\}\}")


class _Converter(lite.TFLiteSavedModelConverterV2):  # type: ignore[misc]
    """Leaves all loading to the native converter.

    The stock class first loads the model in Python, which is slow, loses signatures and keeps
    several copies of each constant. All that it needs from there is which ops occur.
    """

    @lite._export_metrics  # type: ignore[untyped-decorator]
    def convert(self) -> Any:
        return self._convert_from_saved_model(self._without_constants())

    def _without_constants(self) -> Any:
        loader = loader_impl.SavedModelLoader(self.saved_model_dir)
        graph = loader.get_meta_graph_def_from_tags(self._saved_model_tags).graph_def
        for node in chain(graph.node, *(each.node_def for each in graph.library.function)):
            if node.op == "Const":
                node.attr["value"].tensor.ClearField("tensor_content")
        return type(graph).FromString(graph.SerializeToString())  # Only a copy frees the memory.


def convert(
    folder: Path,
    tags: Sequence[str],
    signatures: Sequence[str],
    *,
    allow_custom_ops: bool = False,
    allow_flex: bool = False,
    clamps_infinities: bool = False,
) -> bytes:
    converter = _Converter(str(folder.absolute()), set(tags), list(signatures))
    converter.allow_custom_ops = allow_custom_ops
    # This turns each constant infinity into the largest float, as a quantizer needs it.
    converter.canonicalizing_inf_as_min_max_float = clamps_infinities
    if allow_flex:
        converter.target_spec.supported_ops = [
            tf.lite.OpsSet.TFLITE_BUILTINS,
            tf.lite.OpsSet.SELECT_TF_OPS,
        ]
    try:
        with in_empty_folder():
            return bytes(converter.convert())
    except ConverterError as error:
        print(error, file=sys.stderr, flush=True)
        raise _missing_ops(error) or _other_failure(error) from None


def _missing_ops(error: ConverterError) -> PreliteError | None:
    missing = {
        MissingOp(
            entry.operator.name.removeprefix("tf."),
            _node(entry),
            in_flex=entry.error_code == entry.ERROR_NEEDS_FLEX_OPS,
        )
        for entry in error.errors
        if entry.error_code in (entry.ERROR_NEEDS_FLEX_OPS, entry.ERROR_NEEDS_CUSTOM_OPS)
    }
    if not missing:
        return None
    failure = MissingOpsError("TFLite lacks some of the model's ops")
    failure.ops = sorted(missing)
    return failure


def _other_failure(error: ConverterError) -> PreliteError:
    # The entries come in no fixed order, so take the cause from the text, where it is first.
    text = str(error).strip()
    diagnostic = re.search(r"error: (loc\(.*?\): )?(?:'\w+\.(\w+)' op )?(.+)", text)
    location, op, cause = diagnostic.groups("") if diagnostic else ("", "", text.partition("\n")[0])
    failure = ConverterFailedError(cause)
    if named := _NAMED_NODE.search(location) or _NODE_IN_TEXT.search(cause):
        failure.op, failure.node = named.groupdict().get("op") or op, named["node"]
    else:
        failure.op = op
    return failure


def _node(entry: Any) -> str:
    return str(entry.location.call[0].name.partition("@")[0]) if entry.location.call else ""
