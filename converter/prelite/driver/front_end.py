"""Naming the `--feed` that cuts off a front end which cannot run on a device."""

import shlex

from prelite.driver.preparation import PreparedSavedModel
from prelite.formats.saved_model.cutting import Places, feeds_after
from prelite_passes.errors import PreliteError
from prelite_passes.ir.types import STRING

_MOST_FEEDS = 12
_PREPARING = {"AudioSpectrogram", "Mfcc", "SparseToDense", "RaggedTensorToTensor"}


def with_front_end(
    error: PreliteError, prepared: PreparedSavedModel, missing: set[str]
) -> PreliteError:
    """The error, with a first hint if the model begins by decoding, parsing or splitting text."""
    signatures = prepared.distinct_signatures
    name = next(
        (k for k, s in signatures.items() if any(i.dtype == object for i in s.values())), None
    )
    if name is None or prepared.source.inlined is None:
        return error
    _, module = prepared.source.inlined()
    places = Places(module, signature := module.signatures[name])
    readers = [node for node in places.nodes if any(v.type.dtype == STRING for v in node.inputs)]
    if missing and missing.isdisjoint(node.op for node in readers):
        return error
    feeds = feeds_after(places, [node for node in places.nodes if node.op in missing & _PREPARING])
    values = {value for each in feeds for value in places.find(each, "feed").values()}
    is_all = values >= set(signature.outputs.values())
    if (
        feeds
        and len(feeds) <= _MOST_FEEDS
        and not is_all
        and all(v.type.dtype != STRING for v in values)
    ):
        flags = shlex.join(word for each in feeds for word in ("--feed", each))
        hint = f"do that part in the app, and cut it off with {flags}"
        error.hint = ", or ".join(filter(None, [hint, error.hint]))
    return error
