"""Suggesting the `--feed` flags that cut off preprocessing which cannot run on a device."""

import shlex

from prelite.driver.preparation import PreparedSavedModel
from prelite.formats.saved_model.cutting import Places, feeds_after
from prelite_passes.errors import PreliteError
from prelite_passes.ir.types import STRING

_MAX_FEEDS = 12
_PREPROCESSING_OPS = {"AudioSpectrogram", "Mfcc", "SparseToDense", "RaggedTensorToTensor"}


def with_front_end(
    error: PreliteError, prepared: PreparedSavedModel, missing: set[str]
) -> PreliteError:
    """Add a hint to the error if the model begins by decoding, parsing or splitting text."""
    signatures = prepared.distinct_signatures
    name = next(
        (k for k, s in signatures.items() if any(i.dtype == object for i in s.values())), None
    )
    if name is None or prepared.source.inlined is None:
        return error
    _, module = prepared.source.inlined()
    places = Places(module, signature := module.signatures[name])
    string_ops = [node for node in places.nodes if any(v.type.dtype == STRING for v in node.inputs)]
    if missing and missing.isdisjoint(node.op for node in string_ops):
        return error
    feeds = feeds_after(
        places, [node for node in places.nodes if node.op in missing & _PREPROCESSING_OPS]
    )
    values = {value for each in feeds for value in places.find(each, "feed").values()}
    cuts_whole_model = values >= set(signature.outputs.values())
    if (
        feeds
        and len(feeds) <= _MAX_FEEDS
        and not cuts_whole_model
        and all(v.type.dtype != STRING for v in values)
    ):
        flags = shlex.join(word for each in feeds for word in ("--feed", each))
        hint = f"do that part in the app, and cut it off with {flags}"
        error.hint = ", or ".join(filter(None, [hint, error.hint]))
    return error
