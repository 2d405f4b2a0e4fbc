"""cuDNN ops cannot run here, so the expected values come from cuDNN's published equations."""

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import oracle
from fixtures.modules import save, weights
from prelite_passes.errors import PreliteError

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
UNITS, LAYERS = 4, 2


def step(mode, x, h, c, w, r, bw, br):
    def sigmoid(value):
        return 1 / (1 + np.exp(-value))

    a, b = w @ x + bw, r @ h + br
    if mode == "lstm":
        i, f, g, o = a + b
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c
    if mode == "gru":
        reset, update = sigmoid(a[:2] + b[:2])
        return (1 - update) * np.tanh(a[2] + reset * b[2]) + update * h, c
    return (np.tanh(a + b) if mode == "rnn_tanh" else np.maximum(a + b, 0))[0], c


def network(mode, directions):
    gates = GATES[mode]
    widths = [3] * directions + [directions * UNITS] * directions
    return [
        [
            weights(gates, UNITS, *shape, seed=10 * i + k)
            for k, shape in enumerate([[n], [UNITS], [], []])
        ]
        for i, n in enumerate(widths)
    ]


def expected(mode, directions, x, h, c, lengths):
    """All batch-major."""
    h, c, cells = h.copy(), c.copy(), network(mode, directions)
    for layer in range(LAYERS):
        y = np.zeros((*x.shape[:2], directions, UNITS), np.float32)
        for row, length in enumerate(lengths):
            for direction in range(directions):
                k = layer * directions + direction
                for t in range(length)[:: 1 - 2 * direction]:
                    h[row, k], c[row, k] = step(mode, x[row, t], h[row, k], c[row, k], *cells[k])
                    y[row, t, direction] = h[row, k]
        x = y.reshape(*y.shape[:2], -1)
    return {"y": x, "h": h, **({"c": c} if mode == "lstm" else {})}


def signature(op, mode, directions):
    cells = network(mode, directions)
    parts = [*(m for cell in cells for m in cell[:2]), *(b for cell in cells for b in cell[2:])]
    attrs = {
        "params": np.concatenate([part.ravel() for part in parts]),
        "rnn_mode": mode,
        "direction": "bidirectional" if directions == 2 else "unidirectional",
    }

    def function(x, h, c, lengths):
        if op == "CudnnRNNV3":
            more = {"sequence_lengths": lengths, "time_major": False}
            outputs = tf.raw_ops.CudnnRNNV3(input=x, input_h=h, input_c=c, **more, **attrs)[:3]
        else:
            x, h, c = (tf.transpose(each, [1, 0, 2]) for each in (x, h, c))
            outputs = getattr(tf.raw_ops, op)(input=x, input_h=h, input_c=c, **attrs)[:3]
            outputs = [tf.transpose(each, [1, 0, 2]) for each in outputs if each.shape.rank]
        return dict(zip("yhc" if mode == "lstm" else "yh", outputs, strict=False))

    state = tf.TensorSpec([None, LAYERS * directions, UNITS])
    lengths = tf.TensorSpec([None], tf.int32)
    return function, {
        "x": tf.TensorSpec([None, None, 3]),
        "h": state,
        "c": state,
        "lengths": lengths,
    }


CASES = [
    ("CudnnRNN", "lstm", 1),
    ("CudnnRNNV2", "gru", 2),
    ("CudnnRNN", "rnn_relu", 2),
    ("CudnnRNNV3", "lstm", 2),
    ("CudnnRNNV3", "gru", 1),
    ("CudnnRNNV3", "rnn_tanh", 1),
]


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    signatures = {f"case{i}": signature(*case) for i, case in enumerate(CASES)}
    model = save(tmp_path_factory.mktemp("cudnn") / "model", **signatures)
    return prelite.convert(model, verify=False).content


@pytest.mark.parametrize(("op", "mode", "directions"), CASES)
def test_stacks_directions_and_lengths(content, op, mode, directions):
    calls = []
    for steps, lengths in (5, [5, 2, 1]), (3, [2]):
        state = len(lengths), LAYERS * directions, UNITS
        lengths = np.array(lengths if op == "CudnnRNNV3" else [steps] * len(lengths), np.int32)
        x, h, c = (
            oracle.normal(len(lengths), steps, 3),
            oracle.normal(*state),
            oracle.normal(*state, seed=1),
        )
        calls.append({"x": x, "h": h, "c": c, "lengths": lengths})
    name = f"case{CASES.index((op, mode, directions))}"
    oracle.assert_matches(content, lambda **given: expected(mode, directions, **given), calls, name)


def test_the_report_says_what_was_compared_and_bad_parameters_are_named(tmp_path):
    def model(size):
        def function(x):
            zeros = tf.zeros([1, 1, UNITS])
            return tf.raw_ops.CudnnRNN(input=x, input_h=zeros, input_c=zeros, params=weights(size))[
                0
            ]

        return save(
            tmp_path / str(size), serving_default=(function, {"x": tf.TensorSpec([5, 1, 3])})
        )

    report = prelite.convert(model(4 * UNITS * (3 + UNITS + 2))).report
    assert report.verification.reference == "prepared"
    assert [layer.form for layer in report.layers] == ["fused"]
    with pytest.raises(PreliteError, match="cannot lower CudnnRNN: its 7 parameters do not fit"):
        prelite.convert(model(7))
