"""Make the converter's fused LSTMs, branches and loops compute what the source did.

As the converter writes it, the fused op keeps its state from one invoke to the next, starts from
zero whatever constant the source started from, and clips its cell to ±10.
"""

from collections.abc import Sequence

from ai_edge_litert import schema_py_generated as schema

from prelite.tflite import flatbuffer
from prelite.tflite.aliasing import separate_results
from prelite.tflite.empty_outputs import copy_shrinking_outputs
from prelite.tflite.fused_lstm import CELL, HIDDEN, find_fused_lstms
from prelite_passes.errors import PreliteError
from prelite_passes.recurrent.manifest import MATCH_LIMIT, FusedLayer, Manifest


def finished(content: bytes, manifest: Manifest | None) -> bytes:
    finish(model := flatbuffer.parse(content), manifest)
    return flatbuffer.serialize(model)


def finish(model: schema.ModelT, manifest: Manifest | None) -> None:
    """Cure every fused LSTM. With no manifest, a constant initial state is taken to be zero."""
    separate_results(model)
    copy_shrinking_outputs(model)
    lstms = find_fused_lstms(model)
    layers: Sequence[FusedLayer | None] = [None] * len(lstms)
    if manifest is not None:
        layers = _match([lstm.describe() for lstm in lstms], manifest.layers)
    for lstm, layer in zip(lstms, layers, strict=True):
        lstm.remove_cell_clip()
        states = (layer.hidden, layer.cell) if layer else (None, None)
        for slot, constant in zip((HIDDEN, CELL), states, strict=True):
            if layer and layer.stateful:
                lstm.own_state(slot)
            else:
                lstm.reset_on_each_call(slot, constant)


def _match(found: Sequence[FusedLayer], expected: Sequence[FusedLayer]) -> list[FusedLayer]:
    """The manifest's entry for each op that was found, nearest pairs first."""
    pairs = sorted(
        (distance, op, entry)
        for op, candidate in enumerate(found)
        for entry, layer in enumerate(expected)
        if (distance := layer.distance(candidate)) <= MATCH_LIMIT
    )
    matched: dict[int, FusedLayer] = {}
    unmatched = dict(enumerate(expected))
    for _, op, entry in pairs:
        if op not in matched and entry in unmatched:
            matched[op] = unmatched.pop(entry)
    problems = [f"no fused op fits {_outline(layer)}" for layer in unmatched.values()]
    problems += [
        f"no layer fits the fused op {_outline(candidate)}"
        for op, candidate in enumerate(found)
        if op not in matched
    ]
    if problems:
        raise PreliteError(
            f"the file's fused LSTMs are not those of the manifest: {', '.join(problems)}",
            hint="the file and the manifest must come from the same prepared model",
        )
    return [matched[op] for op in range(len(found))]


def _outline(layer: FusedLayer) -> str:
    hidden, cell = ("computed" if s is None else "constant" for s in (layer.hidden, layer.cell))
    return f"'{layer.name}' ({layer.features} features, {layer.units} units, {hidden} h, {cell} c)"
