"""Filling lookup tables from their asset files now, since a TFLite file has no assets.

The converter drops such an initializer without a word, and leaves the table empty.
"""

import os
from pathlib import Path

import numpy as np

from prelite.common.files import read_file
from prelite.formats.saved_model.reader import initializers
from prelite.formats.saved_model.serving import asset_paths, forget_assets
from prelite_passes.analysis.constants import source_of
from prelite_passes.cleanup.simplify import Simplify
from prelite_passes.errors import PreliteError
from prelite_passes.functions.inline import Inliner
from prelite_passes.ir import Array, Attributes, DType, Module, Node, Rewriter
from prelite_passes.ir.traversal import ancestors
from prelite_passes.pipeline import Context

_WHOLE_LINE, _LINE_NUMBER = -2, -1


def embed_vocabularies(module: Module, context: Context) -> None:
    """Replace each initializer that reads a table from an asset by one that imports constants.

    An object graph keeps its assets, and fills its tables from them when Python loads it.
    """
    if not (assets := asset_paths(module)):
        return
    starting = ancestors(initializers(module))
    Inliner(module, context, lambda call, _: None, only=starting).run()
    Simplify().run(module, context)
    has_objects = module.origin.meta_graph.HasField("object_graph_def")
    nodes = module.graph.body.nodes
    # TensorFlow 2 passes an asset's path through a variable.
    stores = [n for n in nodes if n.op == "AssignVariableOp" and n.inputs[1].node.name in assets]
    stored = {node.inputs[0]: node.inputs[1] for node in stores}
    with Rewriter(module, module.graph) as rewriter:
        for node in nodes:
            if node.name in assets:
                node.op, node.origin = "Const", None
                node.attrs = Attributes({"value": assets[node.name]})
                module.anchors -= set() if has_objects else {node}
            elif node in stores:
                rewriter.substitute(node, [], [])
            elif node.op == "ReadVariableOp" and node.inputs[0] in stored:
                rewriter.substitute(node, [stored[node.inputs[0]]], [])
    with Rewriter(module, module.graph) as rewriter:
        for node in module.graph.body.nodes:
            is_filler = node.op == "InitializeTableFromTextFileV2"
            if (
                is_filler
                and (asset := assets.get(source_of(node.inputs[1], module).node.name))
                and asset.array is not None
            ):
                columns = _columns(module, node, Path(os.fsdecode(asset.array.item())))
                made = rewriter.before(node)
                made.node("LookupTableImportV2", [node.inputs[0], *map(made.constant, columns)], ())
                rewriter.replace(node, [])
    if not has_objects:
        forget_assets(module)
    Simplify().run(module, context)


def _columns(module: Module, node: Node, path: Path) -> list[Array]:
    """The keys and the values, read as TensorFlow's kernel reads them."""
    attrs, table = node.attrs, source_of(node.inputs[0], module).node.attrs
    lines = read_file(path).replace(b"\r", b"").removesuffix(b"\n").split(b"\n")
    lines = lines[: attrs["vocab_size"]] if attrs.get("vocab_size", -1) >= 0 else lines
    delimiter = attrs.get("delimiter", "\t").encode()

    def column(index: int, dtype: DType) -> Array:
        if index == _LINE_NUMBER:
            first = attrs.get("offset", 0)
            return np.arange(first, first + len(lines), dtype=dtype.numpy)
        cells = lines if index == _WHOLE_LINE else [line.split(delimiter)[index] for line in lines]
        converted: Array = np.array(cells, object).astype(dtype.numpy)
        return converted

    try:
        return [column(attrs[f"{side}_index"], table[f"{side}_dtype"]) for side in ("key", "value")]
    except (LookupError, ValueError) as error:
        raise PreliteError(f"cannot fill a table from this file: {error}", str(path)) from None
