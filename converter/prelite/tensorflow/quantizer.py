"""Worker jobs: TensorFlow's calibrator, the one interpreter that shows the tensors inside loops."""

from collections.abc import Sequence
from typing import Any

from ai_edge_litert import schema_py_generated as schema
from tensorflow.lite.python.optimize import calibrator

from prelite.common.calls import Call
from prelite.common.deadline import deadline


class _Calibration:
    def __init__(self, content: bytes) -> None:
        self.content = content  # The native calibrator reads it in place, up to the end.
        self.model = schema.ModelT.InitFromPackedBuf(content, 0)
        # The public class cannot resize an input twice, and guesses the order of inputs.
        self.native: Any = calibrator.Calibrator(content)._calibrator
        self.shapes: dict[str, list[list[int]]] = {}


_running: list[_Calibration] = []


def begin(content: bytes) -> None:
    _running[:] = [_Calibration(content)]


def feed(calls: Sequence[Call], seconds: float | None) -> None:
    """Run these calls through the calibrator.

    The state in the file's variables carries over from the calls before.
    """
    (run,) = _running
    for call in calls:
        entry = next(
            s for s in run.model.signatureDefs if s.signatureKey.decode() == call.signature
        )
        names = {port.tensorIndex: port.name.decode() for port in entry.inputs or ()}
        inputs = [
            call.inputs[names[each]] for each in run.model.subgraphs[entry.subgraphIndex].inputs
        ]
        if run.shapes.get(call.signature) != (shapes := [list(each.shape) for each in inputs]):
            run.native.Prepare(shapes, call.signature)
            run.shapes[call.signature] = shapes
        with deadline(seconds):
            run.native.FeedTensor(inputs, call.signature)


def end() -> dict[tuple[int, int], tuple[float, float]]:
    """The least and the largest value of each tensor, by its subgraph's index and its own."""
    run = _running.pop()
    model = schema.ModelT.InitFromPackedBuf(bytes(run.native.Calibrate()), 0)
    return {
        (number, index): (float(found.min[0]), float(found.max[0]))
        for number, graph in enumerate(model.subgraphs)
        for index, tensor in enumerate(graph.tensors or ())
        if (found := tensor.quantization) and found.min is not None and len(found.min)
    }
