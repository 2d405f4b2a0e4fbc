"""The fused cells of `tf.contrib.rnn`.

They become plain arithmetic, in which `lower-recurrences` can recognize the cell.
"""

from typing import Any

from prelite_passes.ir.types import INT32
from prelite_passes.rewrite.rules import Builder, Expr, example, floats, integers, lowers

_STATE, _PEEPHOLES = floats(2, 4, edges=False, batched=False), floats(4, edges=False, batched=False)
_LSTM = (
    floats(7, 16, edges=False, batched=False),
    *[_PEEPHOLES] * 3,
    floats(16, edges=False, batched=False),
)
_GRU_SHAPES = (2, 3), (2, 4), (7, 8), (7, 4), (8,), (4,)
_CLOSE: dict[str, Any] = {"absolute": 1e-5}


def _lstm_step(
    b: Builder,
    x: Expr,
    states: list[Expr],
    weights: tuple[Expr, ...],
    forget_bias: float,
    clip: float,
    use_peephole: bool,
) -> list[Expr]:
    """Computes one LSTM step, and returns the gates and states in the order of the op's results."""
    (cell, hidden), (kernel, *peepholes, bias) = states, weights
    total = b.op("MatMul", b.concat([x, hidden], 1), kernel) + bias
    input_gate, candidate, forget_gate, output_gate = b.split(total, 4, 1)
    if b.node.op == "BlockLSTMV2":
        candidate, forget_gate = forget_gate, candidate
    if use_peephole:
        input_gate, forget_gate = (
            input_gate + cell * peepholes[0],
            forget_gate + cell * peepholes[1],
        )
    input_gate, forget_gate, candidate = (
        b.sigmoid(input_gate),
        b.sigmoid(forget_gate + forget_bias),
        b.tanh(candidate),
    )
    cell = candidate * input_gate + cell * forget_gate
    cell = b.clip(cell, -clip, clip) if clip > 0 else cell
    output_gate = b.sigmoid(output_gate + cell * peepholes[2] if use_peephole else output_gate)
    cell_tanh = b.tanh(cell)
    return [
        input_gate,
        cell,
        forget_gate,
        output_gate,
        candidate,
        cell_tanh,
        cell_tanh * output_gate,
    ]


@lowers(
    "LSTMBlockCell",
    because="TFLite has no such op",
    examples=[
        example(
            floats(2, 3, edges=False, batched=False),
            _STATE,
            _STATE,
            *_LSTM,
            cell_clip=clip,
            use_peephole=clip > 0,
            **_CLOSE,
        )
        for clip in (-1.0, 0.5)
    ],
)
def lstm_cell(
    b: Builder,
    x: Expr,
    cell: Expr,
    hidden: Expr,
    *weights: Expr,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
) -> list[Expr]:
    return _lstm_step(b, x, [cell, hidden], weights, forget_bias, cell_clip, use_peephole)


@lowers(
    "BlockLSTM",
    "BlockLSTMV2",
    because="TFLite has no such op",
    examples=[
        example(steps, floats(5, 2, 3, edges=False, batched=False), _STATE, _STATE, *_LSTM, **more)
        for steps, more in [
            (5, _CLOSE),
            (integers(low=5, high=6, dtype="int64", edges=False), _CLOSE | {"use_peephole": True}),
        ]
    ],
)
def block_lstm(
    b: Builder,
    steps: Expr,
    x: Expr,
    cell: Expr,
    hidden: Expr,
    *weights: Expr,
    forget_bias: float | None,
    cell_clip: float,
    use_peephole: bool,
) -> list[Expr]:
    """Runs the cell in a loop. The results are zero for the time steps from `steps` on."""
    shape = [-1 if size is None else size for size in (cell.known_shape or (None, None))]

    def step(time: Expr, cell: Expr, hidden: Expr, *lists: Expr) -> list[Expr]:
        row = b.gather(x, time)
        values = _lstm_step(
            b, row, [cell, hidden], weights, forget_bias or 0.0, cell_clip, use_peephole
        )
        written = zip(lists, values, strict=True)
        return [values[1], values[6], *(b.op("TensorListSetItem", a, time, v) for a, v in written)]

    empty = [b.op("TensorListReserve", shape, x.size(0), element_dtype=x.dtype) for _ in range(7)]
    lists = b.repeat(b.cast(steps, INT32), step, cell, hidden, *empty)[2:]
    return [b.op("TensorListStack", each, shape, element_dtype=x.dtype) for each in lists]


@lowers(
    "GRUBlockCell",
    because="TFLite has no such op",
    examples=[
        example(*(floats(*shape, edges=False, batched=False) for shape in _GRU_SHAPES), **_CLOSE)
    ],
)
def gru_cell(
    b: Builder, x: Expr, hidden: Expr, gates: Expr, kernel: Expr, gate_bias: Expr, bias: Expr
) -> list[Expr]:
    total = b.op("MatMul", b.concat([x, hidden], 1), gates) + gate_bias
    reset, update = b.split(b.sigmoid(total), 2, 1)
    candidate = b.tanh(b.op("MatMul", b.concat([x, hidden * reset], 1), kernel) + bias)
    return [reset, update, candidate, update * hidden + (1.0 - update) * candidate]
