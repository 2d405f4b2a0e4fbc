"""Saying why the TFLite converter failed, in the model's terms and not in MLIR's."""

import re
from collections.abc import Mapping

from prelite.common.errors import ConverterFailedError
from prelite.driver.preparation import PreparedSavedModel
from prelite.formats.mlir.text.types import parse_type
from prelite.formats.saved_model.cutting import without_calls
from prelite_passes.control_flow.tensor_lists import LIST
from prelite_passes.errors import PreliteError
from prelite_passes.ir.types import shape_text

_TENSOR_TYPE = re.compile(r"'?(tensor<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>)'?")
_WORDS = {
    r"operand #(\d+)": r"input \1",
    r"result #(\d+)": r"output \1",
    r"'?\btfl?\.(\w+)'?": r"\1",
    r"\{\{node ([^}]+)\}\}": r"'\1'",
    r"failed to verify that": "needs that",
    r"failed to legalize operation (\w+).*": r"it has no form of \1 for these inputs",
    r" during TF Lite transformation pass|\.$": "",
}
"""What the converter's phrases become, in this order."""


def explain(
    failure: ConverterFailedError, prepared: PreparedSavedModel, declined: Mapping[str, str]
) -> PreliteError:
    """Make the error. `declined` says why the passes left an op or a list as it was."""
    layer = without_calls(failure.node).rpartition("/")[0]
    place = f" in the layer '{layer}'" if layer else ""
    where = f"node '{failure.node}'" if failure.node else ""
    if LIST in f"{failure.op} {failure.message}" and LIST in declined:
        hint = "pass --allow-flex and link the Flex delegate"
        if prepared.has_open_inputs and "rank" in declined[LIST]:
            hint = f"give the inputs' shapes with --input-shape, or {hint}"
        message = f"TFLite has no lists, and the TensorList{place} cannot become a tensor"
        return PreliteError(f"{message}: {declined[LIST]}", where, hint)
    subject = f"the {failure.op}{place}" if failure.op else f"the model{place}"
    return PreliteError(
        f"the TFLite converter cannot take {subject}: {in_plain_words(failure.message)}",
        where,
        "rewrite that part with other ops; --verbose shows the converter's log",
    )


def in_plain_words(text: str) -> str:
    text = _TENSOR_TYPE.sub(lambda found: _described(found[1]), text)
    for pattern, words in _WORDS.items():
        text = re.sub(pattern, words, text)
    return text


def _described(spelling: str) -> str:
    type = parse_type(spelling)
    shape = "of unknown rank" if type.shape is None else shape_text(type.shape)
    return f"{type.dtype or 'a tensor'} {shape}"
