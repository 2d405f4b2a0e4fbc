"""`prelite.prepare`: the rewritten SavedModel, for a converter script of the user's own."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from prelite.driver.context import new_context
from prelite.driver.options import CustomObjects, Options
from prelite.driver.preparation import rewrite
from prelite.driver.workspace import open_workspace
from prelite.formats.saved_model.serving import chosen_signatures, keep_for_serving
from prelite.formats.sources import Model
from prelite_passes.analysis.flow import inference_functions, live_nodes
from prelite_passes.analysis.markers import is_marker
from prelite_passes.ir.opcodes import CONTROL_FLOW, FRAME_OPS
from prelite_passes.pipeline.remarks import Layer, Remark
from prelite_passes.recurrent.recurrence import LAYER_NAME


@dataclass(frozen=True)
class Preparation:
    folder: Path
    layers: Sequence[Layer]
    remarks: Sequence[Remark]
    needs_finish: bool
    """Whether the converter writes a fused LSTM, a branch, a loop or a marker for `finish`."""


def prepare(
    model: Model,
    output: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    recurrent: str = "auto",
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
    tags: str | Sequence[str] = (),
    custom_objects: CustomObjects = None,
    trust: bool = False,
    streaming: bool = False,
    keep_composites: bool = False,
) -> Preparation:
    """Write the model to the folder `output`, with its object graph, variables and assets."""
    options = Options.of(
        batch_size=batch_size,
        input_shapes=input_shapes,
        recurrent=recurrent,
        feeds=feeds,
        fetches=fetches,
        tags=tags,
        custom_objects=custom_objects,
        trust=trust,
        streaming=streaming,
        keep_composites=keep_composites,
        may_time=False,
    )
    context = new_context()
    with open_workspace(model, options) as workspace:
        module = workspace.load()
        names = chosen_signatures(module, options.signatures)
        # No function can hold what trains a TensorFlow 1 loop, and only signatures can stream.
        if streaming or any(node.op in FRAME_OPS for node in live_nodes(module, module.graph)):
            keep_for_serving(module, names)
        manifest = rewrite(module, options, context, Path(output))
    nodes = (node for each in inference_functions(module) for node in live_nodes(module, each))
    needs_finish = (
        bool(manifest.layers)
        or any(map(is_marker, module.functions))
        or any(node.op in CONTROL_FLOW and LAYER_NAME not in node.attrs for node in nodes)
    )
    layers = list(dict.fromkeys(context.remarks.layers))  # Each signature repeats them.
    return Preparation(Path(output), layers, context.remarks.entries, needs_finish)
