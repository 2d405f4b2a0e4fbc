"""Finding an LSTM by its `lstm_` tag.

The converter trusts such a tag. prelite first runs the function, and compares it with an LSTM.
"""

import numpy as np

from prelite_passes.analysis.inference import Analysis
from prelite_passes.analysis.interfaces import is_tagged_indy_lstm
from prelite_passes.ir import Array, Function, Node, Uses
from prelite_passes.ir.types import FLOAT32
from prelite_passes.pipeline import Context
from prelite_passes.recurrent.naming import layer_name
from prelite_passes.recurrent.recurrence import (
    Cell,
    NotRecurrentError,
    Output,
    Recurrence,
    check_state_size,
    from_diagonals,
)

_TOLERANCE = 1e-4
_LARGE_STATE = 100.0
"""A cell state that is large enough to reveal a body that clips it."""


class WrongTagError(NotRecurrentError):
    """The function does not compute what its tag says."""


def from_tagged_call(
    function: Function, call: Node, callee: Function, analysis: Analysis, uses: Uses
) -> Recurrence:
    """Return the layer that the tag describes. `check_tag` tells whether the body computes it."""
    if len(call.inputs) == 7:
        raise NotRecurrentError("the fused op takes no mask")
    if (len(call.inputs), len(call.outputs)) != (6, 5):
        raise WrongTagError("it does not have the six arguments and five results of an LSTM")
    if any(value.type.dtype != FLOAT32 for value in call.inputs):
        raise NotRecurrentError("its operands are not all float32")
    kernel, recurrent_kernel, bias = (analysis[value].array for value in call.inputs[3:])
    if kernel is None or recurrent_kernel is None or bias is None:
        raise NotRecurrentError("its weights are not constant")
    units = bias.size // 4
    shapes = (kernel.shape[1:], recurrent_kernel.shape, bias.shape)
    diagonal = recurrent_kernel if is_tagged_indy_lstm(callee) else None
    columns = 4 * units if diagonal is None else 4
    if not units or shapes != ((4 * units,), (units, columns), (4 * units,)):
        raise WrongTagError("its weights do not have an LSTM's shapes")
    time_major = bool(callee.attrs.get("time_major"))
    shape = analysis[call.inputs[0]].shape or (None, None, None)
    if len(shape) != 3:
        raise WrongTagError("its input is not a batch of sequences")
    steps, batch = shape[:2] if time_major else shape[1::-1]
    if batch and any(analysis[state].shape != (batch, units) for state in call.inputs[1:3]):
        raise NotRecurrentError(f"its initial state is not known to be {batch} by {units}")
    check_state_size((batch, units))
    if uses.is_used(call.outputs[4]):
        raise NotRecurrentError("its fifth result is used, which the fused op does not give")
    sequence = Output.SEQUENCE if time_major else Output.BATCH_MAJOR_SEQUENCE
    roles = (Output.LAST, sequence, Output.HIDDEN, Output.CELL)
    return Recurrence(
        layer_name(function, call),
        Cell("lstm", kernel, _dense(recurrent_kernel, callee), bias, diagonal=diagonal),
        call.inputs[0],
        steps,
        batch,
        call.inputs[1:3],
        [analysis[state].constant for state in call.inputs[1:3]],
        {v: role for v, role in zip(call.outputs, roles, strict=False) if uses.is_used(v)},
        time_major,
        backwards=bool(callee.attrs.get("go_backwards")),
        has_constant_input=analysis[call.inputs[0]].constant is not None,
    )


def check_tag(layer: Recurrence, callee: Function, analysis: Analysis, context: Context) -> None:
    """Raise `WrongTagError` unless the body matches an LSTM in numpy on random values."""
    random = np.random.default_rng(0)
    features, units = layer.cell.features, layer.cell.units
    steps, batch = layer.steps or 4, layer.batch or 2

    def normal(scale: float, *shape: int) -> Array:
        return random.normal(0, scale, shape).astype(np.float32)

    # Small recurrent weights, so that rounding errors fade rather than grow.
    weights = [
        normal(features**-0.5, features, 4 * units),
        normal(0.5 / units**0.5, units, 4 if is_tagged_indy_lstm(callee) else 4 * units),
    ]
    layout = (steps, batch) if layer.time_major else (batch, steps)
    calls = []
    for state_scale, forget_bias in ((1.0, 0.0), (_LARGE_STATE, 2.0)):
        bias = normal(0.5, 4 * units)
        bias[units : 2 * units] += forget_bias
        states = [normal(0.5, batch, units), normal(state_scale, batch, units)]
        calls.append([normal(1, *layout, features), *states, *weights, bias])
    if (results := context.tensorflow.run(analysis.module, callee, calls)) is None:
        raise NotRecurrentError("TensorFlow cannot run its body here, to check the tag")
    for arguments, actual in zip(calls, results, strict=True):
        x, h, c, kernel, recurrent, bias = arguments
        expected = _lstm(layer, x, h, c, kernel, _dense(recurrent, callee), bias)
        for value, role in layer.readers.items():
            ours, theirs = expected[role], actual[value.index]
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, _TOLERANCE):
                raise WrongTagError(f"its {role.value} is not that of an LSTM")


def _dense(recurrent: Array, callee: Function) -> Array:
    return from_diagonals(recurrent) if is_tagged_indy_lstm(callee) else recurrent


def _lstm(
    layer: Recurrence, x: Array, h: Array, c: Array, kernel: Array, recurrent: Array, bias: Array
) -> dict[Output, Array]:
    def sigmoid(value: Array) -> Array:
        return np.asarray(0.5 + 0.5 * np.tanh(value / 2))

    steps = x if layer.time_major else x.swapaxes(0, 1)
    outputs = []
    for row in steps[::-1] if layer.backwards else steps:
        i, f, candidate, o = np.split(row @ kernel + h @ recurrent + bias, 4, axis=1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(candidate)
        outputs.append(h := sigmoid(o) * np.tanh(c))
    sequences = {
        Output.SEQUENCE: np.stack(outputs),
        Output.BATCH_MAJOR_SEQUENCE: np.stack(outputs, 1),
    }
    return {**sequences, Output.LAST: h, Output.HIDDEN: h, Output.CELL: c}
