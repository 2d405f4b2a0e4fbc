"""From the converter's float file and samples to a file that computes in integers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from prelite.common.calls import Call, Refusal, Tensors
from prelite.quantization.ranges import Ranges, read_ranges, widen, write_ranges
from prelite.runtimes import litert
from prelite.tflite import flatbuffer
from prelite.tflite.finish import finished
from prelite.tflite.fused_lstm import CELL, HIDDEN, FusedLstm, find_fused_lstms
from prelite.tflite.signatures import scale_and_zero
from prelite.tflite.subgraph import Subgraph
from prelite.workers.tensorflow import quantizer
from prelite_passes.errors import PreliteError
from prelite_passes.recurrent.manifest import Manifest

_Op = schema.BuiltinOperator
_CELL_HEADROOM = 4.0
_LARGEST_CELL = 32.0  # The integer kernels take no coarser scale.
_INT16_MAX = 32767
_CHUNK = 64  # Samples that travel to the worker at once.


def quantize(
    converted: bytes,
    manifest: Manifest | None,
    samples: Iterable[Sequence[Call]],
    mode: str,
    *,
    quantize_io: bool = False,
) -> bytes:
    """Each sample is a series of calls from a fresh state. The result has yet to be finished."""
    model = flatbuffer.parse(quantizer.add_intermediates(converted))
    cured = finished(flatbuffer.serialize(model), manifest)
    seen = _observe(cured, samples, _has_memory(model, manifest))
    # The cure and the probe add tensors, but leave the others where they were.
    ranges = {key: seen[key] for key in seen if key[1] < len(model.subgraphs[key[0]].tensors)}
    for (number, index), limits in ranges.items():
        if not all(map(math.isfinite, limits)):
            name = model.subgraphs[number].tensors[index].name.decode(errors="replace")
            hint = "use --quantize dynamic or float16"
            raise PreliteError("calibration met a value that is not finite", f"tensor {name}", hint)
    twins = find_fused_lstms(flatbuffer.parse(cured))
    for lstm, twin in zip(find_fused_lstms(model), twins, strict=True):
        for slot in HIDDEN, CELL:
            ranges.pop((model.subgraphs.index(lstm.subgraph.graph), lstm.op.inputs[slot]), None)
        lstm.separate_states(twin)
        ranges |= _state_ranges(seen, lstm, twin)
    if mode == "int16x8":
        ranges = {key: (-(top := max(-low, high)), top) for key, (low, high) in ranges.items()}
    write_ranges(model, ranges)
    kept = list(_buffer_accesses(model))
    content = quantizer.quantize(flatbuffer.serialize(model), mode, quantize_io, kept)
    return _centered(content) if mode == "int16x8" else content


def _state_ranges(seen: Ranges, lstm: FusedLstm, cured: FusedLstm) -> Ranges:
    """The calibrator sees a fused op's state only before the first step and after the last."""
    number = lstm.subgraph.model.subgraphs.index(lstm.subgraph.graph)
    output, hidden, cell = (
        seen.get((number, tensor), (0.0, 0.0))
        for tensor in (cured.op.outputs[0], cured.op.inputs[HIDDEN], cured.op.inputs[CELL])
    )
    alike = lstm.op.inputs[HIDDEN], lstm.op.outputs[0], lstm.op.intermediates[-1]
    ranges = {(number, tensor): (min(*output, *hidden), max(*output, *hidden)) for tensor in alike}
    # The cell has 16 bits, so room to spare costs little.
    bound = min(_CELL_HEADROOM * max(1, *map(abs, cell)), _LARGEST_CELL)
    return ranges | {(number, lstm.op.inputs[CELL]): (-bound, bound)}


def _centered(content: bytes) -> bytes:
    """16-bit kernels want a zero point of 0, and the quantizer rounds a symmetric range to -1."""
    model = flatbuffer.parse(content)
    for tensor in (tensor for graph in model.subgraphs for tensor in graph.tensors):
        if tensor.type == schema.TensorType.INT16 and (parameters := scale_and_zero(tensor)):
            scale, zero = parameters
            if model.buffers[tensor.buffer].data is not None:
                values = (
                    np.frombuffer(model.buffers[tensor.buffer].data, np.int16) - float(zero)
                ) * scale
                scale *= 1 + abs(zero) / _INT16_MAX
                stored = (values / scale).round().clip(-_INT16_MAX, _INT16_MAX).astype(np.int16)
                tensor.buffer = len(model.buffers)
                model.buffers.append(schema.BufferT(data=stored.view(np.uint8)))
            elif abs(zero) > 1:
                scale *= 2  # The output of a sigmoid or a softmax, from 0 to 1.
            tensor.quantization.scale, tensor.quantization.zeroPoint = [scale], [0]
    return flatbuffer.serialize(model)


def _observe(cured: bytes, samples: Iterable[Sequence[Call]], has_memory: bool) -> Ranges:
    probe = flatbuffer.parse(cured)
    for body in _loop_bodies(probe):
        body.copy_unchanged_outputs()  # The calibrator crashes on those.
    content = flatbuffer.serialize(probe)
    ranges: Ranges = {}
    rest = iter(samples)
    while runs := [_with_feedback(cured, sample) for sample in islice(rest, _CHUNK)]:
        if not has_memory:
            runs = [[call for run in runs for call in run]]
        for calls in runs:
            widen(ranges, read_ranges(flatbuffer.parse(quantizer.observe(content, calls))))
    if not ranges:
        raise PreliteError("calibration saw no floating-point tensor", hint="leave out --quantize")
    return ranges


def _has_memory(model: schema.ModelT, manifest: Manifest | None) -> bool:
    stateful = manifest is not None and any(layer.stateful for layer in manifest.layers)
    return stateful or "VAR_HANDLE" in flatbuffer.count_ops(model)[0]


def _with_feedback(content: bytes, calls: Sequence[Call]) -> list[Call]:
    """The calibrator gives no outputs, so the float file says what is fed back."""
    if not any(call.feedback for call in calls):
        return list(calls)
    resolved: list[Call] = []
    before: Tensors = {}
    for call, outcome in zip(calls, litert.jobs.run("interpreter", content, calls), strict=True):
        if isinstance(outcome, Refusal):
            raise PreliteError(f"cannot calibrate: LiteRT says: {outcome.reason}")
        resolved.append(Call(call.signature, call.inputs_after(before)))
        before = outcome
    return resolved


def _loop_bodies(model: schema.ModelT) -> list[Subgraph]:
    loops = (op for graph in model.subgraphs for op in Subgraph(model, graph).ops(_Op.WHILE))
    numbers = sorted({op.builtinOptions.bodySubgraphIndex for op in loops})
    return [Subgraph(model, model.subgraphs[number]) for number in numbers]


def _buffer_accesses(model: schema.ModelT) -> Iterator[str]:
    """A loop's operands stay float, so an integer access would convert all steps in every step."""
    for body in _loop_bodies(model):
        for op in (*body.ops(_Op.GATHER), *body.ops(_Op.DYNAMIC_UPDATE_SLICE)):
            if op.inputs[0] in body.graph.inputs:
                yield body.graph.tensors[op.outputs[0]].name.decode()
