"""Reading a TensorFlow.js graph model into the IR."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from prelite.formats import io, schema
from prelite.formats.endpoints import GraphIndex
from prelite.formats.graphdef.encoding import parse_binary
from prelite.formats.graphdef.reader import read_graph
from prelite.formats.graphdef.tensors import element_type, write_tensor
from prelite.formats.graphdef.writer import short_name
from prelite.formats.json_files import located_in, member
from prelite.formats.mlir.to_graph import DEFAULT_SIGNATURE, Graph
from prelite.formats.tfjs.fused_ops import unfuse
from prelite.formats.tfjs.weights import read_weights
from prelite_passes.analysis.constants import source_of
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array, DType, Signature, Tensor, Value
from prelite_passes.ir.names import Names

_FIRST_PRODUCER = 27
"""The GraphDef version when TensorFlow.js appeared. Its converter may leave the version out."""
_FILLING = ("LookupTableImport", "InitializeTable")


def read_graph_model(document: dict[str, Any], file: Path, *, follow_links: bool) -> Graph:
    """Read a graph model with its weights. The module has its signature, if it declares one."""
    with located_in(file):
        weights = read_weights(document, file.parent, follow_links=follow_links)
        if "modelTopology" in document:
            graph = _graph_def(document["modelTopology"], weights)
        else:
            graph = parse_binary("GraphDef", io.read_graph_file(file, "graphdef"), str(file))
            _complete(graph, weights)
        metadata = member(document, "userDefinedMetadata", dict, {})
        signature = member(document, "signature", dict, metadata.get("signature") or {})
        filling = _add_initializer(graph, document, signature, weights)
        index = GraphIndex(module := io.checked(read_graph(graph)))
        if signature:
            inputs, outputs = (_ports(signature, side, index) for side in ("inputs", "outputs"))
            module.signatures[DEFAULT_SIGNATURE] = Signature(inputs, outputs)
        return Graph(module, [index.node(name, "the initializer") for name in filling])


def _graph_def(topology: dict[str, Any], weights: Mapping[str, Array]) -> Any:
    from google.protobuf import json_format

    try:
        message = schema.message("GraphDef")()
        graph = json_format.ParseDict(_respelled(topology), message, ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError, ValueError, OverflowError) as error:
        # Protobuf names each enclosing field before it gives the cause.
        cause = re.sub(r"^(Failed to parse \w+ field: )+", "", str(error))
        raise PreliteError(f"the graph is not valid: {cause[:200]}") from None
    _complete(graph, weights)
    return graph


def _respelled(value: Any, key: str = "") -> Any:
    """Rewrite as base64 the bytes that early converters wrote as a list of numbers.

    Protobuf's JSON takes only base64.
    """
    if isinstance(value, dict):
        return {name: _respelled(inner, name) for name, inner in value.items()}
    if not isinstance(value, list):
        return value
    if key == "s" and value and all(isinstance(each, int) for each in value):
        return base64.b64encode(bytes(value)).decode()
    return [_respelled(each, key) for each in value]


def _complete(graph: Any, weights: Mapping[str, Array]) -> None:
    """Fill in the graph's constants and unfuse its ops, so that TensorFlow can run it."""
    graph.versions.producer = max(graph.versions.producer, _FIRST_PRODUCER)
    _fill_constants(graph.node, weights)
    unfuse(graph.node, in_function=False)
    for function in graph.library.function:
        _fill_constants(function.node_def, weights)
        unfuse(function.node_def, in_function=True)
        identities = {node.name for node in function.node_def if node.op == "Identity"}
        for node in function.node_def:
            node.input[:] = [_result(name, identities) for name in node.input]
        for key, name in list(function.ret.items()):
            function.ret[key] = _result(name, identities)


def _result(reference: str, identities: set[str]) -> str:
    """Update a reference to a fused node that has become an identity.

    A function refers to a result by its name, which a fused op and an identity do not share.
    """
    node = reference.partition(":")[0]
    return f"{node}:output:0" if node in identities else reference


def _fill_constants(nodes: Any, weights: Mapping[str, Array]) -> None:
    """Put each weight into its constant, in that constant's own type.

    The shards have only 32-bit numbers.
    """
    for node in (each for each in nodes if each.op == "Const"):
        tensor = node.attr["value"].tensor
        if (array := weights.get(node.name)) is None:
            raise PreliteError(f"the manifest has no weight for the constant '{node.name}'")
        dtype = DType(node.attr["dtype"].type or tensor.dtype or DType.of(array).code)
        wanted = element_type(dtype)
        if wanted is None or any((wanted.kind == k) != (array.dtype.kind == k) for k in "Oc"):
            raise PreliteError(
                f"the weight '{node.name}' is {DType.of(array)}, and its node {dtype}"
            )
        tensor.Clear()
        with np.errstate(all="ignore"):
            write_tensor(Tensor.of(array.astype(wanted, copy=False)), tensor)
        node.attr["dtype"].type = tensor.dtype = dtype.code


def _add_initializer(
    graph: Any, document: Any, signature: Any, weights: Mapping[str, Array]
) -> list[str]:
    """Merge the graph that fills the tables into the model's. Returns the nodes that fill them.

    The model has a placeholder for each table, with a number that both signatures share. An older
    model has the table's node itself, under the same name.
    """
    if not (topology := member(document, "modelInitializer", dict, {})):
        return []
    filling = io.checked(read_graph(initializer := _graph_def(topology, weights)))
    index = GraphIndex(filling)
    scope = Names(node.name.partition("/")[0] for node in graph.node).fresh("initializer")

    def source(name: str) -> str:
        """Return the merged graph's name for the source of a tensor, past any identities.

        Identities and control edges would make each call wait for a table to be filled again.
        """
        value = source_of(index.value(name, "the initializer's tensor"), filling)
        return f"{scope}/{short_name(value)}"

    tables = {node.name: source(node.name) for node in initializer.node if "HashTable" in node.op}
    made = _resources(member(document, "initializerSignature", dict, {}), "outputs")
    for number, name in _resources(signature, "inputs").items():
        if number not in made:
            raise PreliteError(f"the initializer does not make the table '{name}'")
        tables[name.partition(":")[0]] = source(made[number])
    for node in graph.node:
        node.input[:] = [tables.get(name.removesuffix(":0"), name) for name in node.input]
    for node in initializer.node:
        (copy := graph.node.add()).CopyFrom(node)
        copy.name = f"{scope}/{node.name}"
        copy.input[:] = [source(name) for name in node.input if not name.startswith("^")]
    return [f"{scope}/{node.name}" for node in initializer.node if node.op.startswith(_FILLING)]


def _resources(signature: Any, side: str) -> dict[str, str]:
    infos = member(signature, side, dict, {}).values()
    numbered = (each for each in infos if isinstance(each, dict) and "resourceId" in each)
    return {str(each["resourceId"]): member(each, "name", str) for each in numbered}


def _ports(signature: Any, side: str, index: GraphIndex) -> dict[str, Value]:
    ports = {}
    for key, info in member(signature, side, dict, {}).items():
        value = index.value(member(info, "name", str, key), "the signature's tensor")
        ports[key.removesuffix(":0")] = value
    return ports
