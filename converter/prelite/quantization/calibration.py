"""The range of each tensor of a float file, over the user's samples."""

from collections.abc import Iterable, Sequence
from itertools import islice

from ai_edge_litert import schema_py_generated as schema

from prelite.common.calls import Call, Refusal, Tensors
from prelite.runtimes import litert
from prelite.tflite import flatbuffer
from prelite.tflite.fused_lstm import find_fused_lstms
from prelite.tflite.subgraph import Subgraph
from prelite.workers.tensorflow import quantizer
from prelite_passes.errors import PreliteError

Ranges = dict[tuple[int, int], tuple[float, float]]
"""By the index of the subgraph and that of the tensor."""

_CHUNK = 16  # Samples that travel to the worker at once.
_LSTM_INTERMEDIATES = 5


def calibrate(model: schema.ModelT, samples: Iterable[Sequence[Call]]) -> Ranges:
    """The samples are one run of calls, so that state builds up as it will in use."""
    for lstm in find_fused_lstms(model):  # The calibrator and the integer kernel both need them.
        while len(lstm.op.intermediates or ()) < _LSTM_INTERMEDIATES:
            spare = lstm.subgraph.add(schema.TensorT(shape=[0]), "prelite/intermediate")
            lstm.op.intermediates = [*(lstm.op.intermediates or ()), spare]
    probe = flatbuffer.parse(content := flatbuffer.serialize(model))
    for loop in (
        op for g in probe.subgraphs for op in Subgraph(probe, g).ops(schema.BuiltinOperator.WHILE)
    ):
        body = probe.subgraphs[loop.builtinOptions.bodySubgraphIndex]
        Subgraph(probe, body).copy_unchanged_outputs()  # The calibrator crashes on those.
    quantizer.begin(flatbuffer.serialize(probe))
    rest = iter(samples)
    while chunk := list(islice(rest, _CHUNK)):
        quantizer.feed([call for sample in chunk for call in _with_feedback(content, sample)])
    if not (ranges := quantizer.end()):
        raise PreliteError("calibration saw no floating-point tensor", hint="leave out --quantize")
    return ranges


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
