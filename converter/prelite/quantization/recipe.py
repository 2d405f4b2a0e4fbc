"""One way to quantize a float file, which gives a file for any choice of layers to spare."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from ai_edge_litert import schema_py_generated as schema

from prelite.quantization.integer import Calibrated, quantizable, to_integers
from prelite.quantization.layers import Place, layers_of
from prelite.quantization.ports import set_port_type
from prelite.quantization.weights_only import shrink_weights, with_weights
from prelite.tflite import flatbuffer
from prelite.tflite.compaction import compact

_Op = schema.BuiltinOperator
_WORTH_CONVERTING_FOR = (
    *(_Op.FULLY_CONNECTED, _Op.CONV_2D, _Op.DEPTHWISE_CONV_2D, _Op.TRANSPOSE_CONV),
    *(_Op.BATCH_MATMUL, _Op.UNIDIRECTIONAL_SEQUENCE_LSTM, _Op.WHILE, _Op.GATHER),
)
_RUNTIME = "2.17.0"
"""The first whose FULLY_CONNECTED takes a scale for each channel."""


@dataclass(frozen=True)
class Recipe:
    model: schema.ModelT
    """It is never changed."""
    calibrated: Calibrated | None
    """None for `dynamic`."""
    io_type: str = "float32"
    integers_only: bool = False
    spared_weights_shrink: bool = False
    """A spared layer computes in floats, but still stores its weights in 8 bits."""

    @cached_property
    def layers(self) -> dict[str, list[Place]]:
        """Those that have something to quantize, with those ops."""
        able = self._able
        layers = {
            name: [p for p in places if p in able] for name, places in layers_of(self.model).items()
        }
        return {name: places for name, places in layers.items() if places}

    @cached_property
    def _able(self) -> set[Place]:
        if self.calibrated is None:
            return with_weights(self.model)
        able = quantizable(self.model, self.calibrated)
        return able if self.integers_only else _around_weights(self.model, able) or able

    def build(self, spared: Collection[str] = ()) -> schema.ModelT:
        model = flatbuffer.editable_copy(self.model)
        chosen = {
            place for name, places in self.layers.items() if name not in spared for place in places
        }
        if self.calibrated is None:
            shrink_weights(model, chosen, self._able if self.spared_weights_shrink else chosen)
        else:
            to_integers(model, self.calibrated, chosen)
        if self.calibrated and self.io_type != "float32":
            set_port_type(model, self.io_type, self.calibrated.ranges)
        compact(model)
        flatbuffer.require_runtime(model, _RUNTIME)
        return model

    def weights_in(self, names: Collection[str]) -> int:
        """In bytes."""
        model = self.model
        ops = ((model.subgraphs[n], at) for name in names for n, at in self.layers[name])
        buffers = {
            graph.tensors[t].buffer
            for graph, at in ops
            for t in graph.operators[at].inputs
            if t >= 0
        }
        return sum(len(data) for each in buffers if (data := model.buffers[each].data) is not None)


def _around_weights(model: schema.ModelT, able: set[Place]) -> set[Place]:
    """A few ops between float ones would only lose accuracy and time, as in a magnitude's sum."""
    links: dict[tuple[int, int], list[Place]] = {}
    for number, position in able:
        op = model.subgraphs[number].operators[position]
        for each in (*op.inputs, *op.outputs):
            if (
                each >= 0
                and model.subgraphs[number].tensors[each].type == schema.TensorType.FLOAT32
            ):
                links.setdefault((number, each), []).append((number, position))
    ops = {
        (number, position): model.subgraphs[number].operators[position] for number, position in able
    }
    codes = {place: flatbuffer.builtin_code(model, op) for place, op in ops.items()}
    loops = (op.builtinOptions for place, op in ops.items() if codes[place] == _Op.WHILE)
    inside = {each for loop in loops for each in (loop.bodySubgraphIndex, loop.condSubgraphIndex)}
    pending = [
        place for place in able if place[0] in inside or codes[place] in _WORTH_CONVERTING_FOR
    ]
    found = set(pending)
    while pending:
        number, position = pending.pop()
        op = model.subgraphs[number].operators[position]
        near = {
            place for each in (*op.inputs, *op.outputs) for place in links.get((number, each), ())
        }
        pending += near - found
        found |= near
    return found
