"""The order in which a model's author gave its inputs and outputs. A signature has only names."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from prelite.common.calls import Ports
from prelite_passes.analysis.constants import source_of
from prelite_passes.ir import Function, Module, Signature, Value
from prelite_passes.ir.calls import callee_name


def port_order(module: Module) -> dict[str, Ports]:
    layers = _output_layers(module)
    places = {node: position for position, node in enumerate(module.graph.body.nodes)}
    order = {}
    for name, signature in module.signatures.items():
        taken, given = _inner_positions(module, signature)
        inputs = sorted(
            signature.inputs.items(), key=lambda p: (taken.get(p[1], 0), places[p[1].node])
        )
        outputs = sorted(
            signature.outputs.items(),
            key=lambda p: (layers.get(p[0], 0), given.get(p[1], 0), places[p[1].node], p[1].index),
        )
        order[name] = Ports(*(tuple(key for key, _ in side) for side in (inputs, outputs)))
    return order


def put_in_order(module: Module, order: Mapping[str, Ports]) -> None:
    for name, signature in module.signatures.items():
        if ports := order.get(name):
            signature.inputs = _ordered(signature.inputs, ports.inputs)
            signature.outputs = _ordered(signature.outputs, ports.outputs)


def _ordered(values: dict[str, Value], first: Iterable[str]) -> dict[str, Value]:
    return {key: values[key] for key in (*first, *values) if key in values}


def _inner_positions(
    module: Module, signature: Signature
) -> tuple[dict[Value, int], dict[Value, int]]:
    """Return the positions of the inputs and of the outputs in the author's own function.

    TensorFlow 2 wraps that function in one that takes and gives its ports sorted.
    """
    call = next((value.node for value in signature.outputs.values()), None)
    wrapper: Function | None = module.functions.get(callee_name(call) or "") if call else None
    inner = [node for node in wrapper.body.nodes if callee_name(node)] if wrapper else []
    if call is None or wrapper is None or len(inner) != 1:
        return {}, {}
    outer = dict(zip(wrapper.arguments, call.inputs, strict=False))
    sources = (source_of(value, module) for value in inner[0].inputs)
    taken = {outer[value]: position for position, value in enumerate(sources) if value in outer}
    results = zip(call.outputs, wrapper.body.results, strict=False)
    return taken, {output: source_of(result, module).index for output, result in results}


def _output_layers(module: Module) -> dict[str, int]:
    """Return the position of each output layer, from the metadata that Keras 2 saves.

    The model returns a dictionary, which is sorted, so the graph itself has lost the order.
    """
    file = module.origin.folder / "keras_metadata.pb"
    text = file.read_bytes().decode(errors="replace") if file.is_file() else ""
    start = re.search(r'{"name": ', text)
    try:
        described: Any = json.JSONDecoder().raw_decode(text, start.start())[0] if start else {}
        return {each[0]: n for n, each in enumerate(described["config"]["output_layers"])}
    except (ValueError, LookupError, TypeError):
        return {}
