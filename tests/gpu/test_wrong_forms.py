"""The GPU's rows about wrong results, and the rules for float16, against the back end."""

import operator

import numpy as np
import pytest

from fixtures import gpu, random_gpu_ops, tflite_examples
from fixtures.rule_examples import calls_of, cases_of
from prelite.formats.tflite.writer import write_tflite
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Type
from prelite_passes.ir.types import FLOAT32
from prelite_passes.targets.gpu import GPU
from prelite_passes.targets.gpu_wrong import ROWS
from prelite_passes.targets.table import Support
from prelite_passes.tflite import legalize


@pytest.fixture(autouse=True)
def _adapter():
    gpu.require_adapter()


@pytest.fixture(scope="module")
def examples():
    families, programs = legalize.families(), []
    for case in cases_of([*families["layouts"], *families["corrections"]]):
        content = tflite_examples.file_of(case)
        made = random_gpu_ops.with_answers(content, [feeds for _, feeds in calls_of(case)])
        made.tolerance = 0.05
        programs.append(made)
    return [*programs, sum_of_parts()]


def sum_of_parts():
    """An example of a rule cannot read two results of one op."""
    content = write_tflite(
        tflite_examples.module_of(
            [Type(FLOAT32, (1, 2, 8))],
            lambda b, x: [operator.add(*b.results("tfl.unpack", x, num=2, axis=1))],
        )
    )
    return random_gpu_ops.with_answers(
        content, [{"x0": np.float32(np.arange(16).reshape(1, 2, 8))}]
    )


def is_wrong(program):
    try:
        return program.fault() is not None
    except PreliteError as error:
        return "crashed" in str(error)


@pytest.mark.thorough
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.when.__name__)
def test_the_back_end_is_wrong_where_a_row_says_so(examples, row):
    own = [each for each in examples if [found.row for found in each.rows(Support.WRONG)] == [row]]
    assert any(map(is_wrong, own))


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("seeds", "ops", "mode"),
    [
        (range(100), None, None),
        thorough(range(100, 1000), None, None),
        (range(30), ["conv_2d"], "int8"),
        thorough(range(5000, 5500), None, "int8"),
        thorough(range(30, 300), ["conv_2d"], "int8"),
        thorough(range(100), ["add", "reduce_max"], None),
        thorough(range(100), ["pad", "max_pool_2d"], None),
        thorough(range(100), ["padv2", "conv_2d"], None),
        thorough(range(100), ["div", "tanh", "sum"], None),
        thorough(range(100), ["log", "slice", "conv_2d"], None),
    ],
)
def test_what_no_row_covers_is_right(seeds, ops, mode):
    found = dict(random_gpu_ops.faults(seeds, ops, mode))
    assert len(found) > len(seeds) / 3
    assert {name: fault for name, fault in found.items() if fault} == {}


@pytest.mark.parametrize(
    ("seeds", "mode"),
    [(range(50, 80), None), thorough(range(80, 400), None), thorough(range(200), "int8")],
)
def test_outputs_that_ops_read_too_are_right(seeds, mode):
    found = dict(random_gpu_ops.faults(seeds, mode=mode, returns_all=True))
    assert len(found) > len(seeds) / 3
    assert {name: fault for name, fault in found.items() if fault} == {}


def convolved(b, x):
    weights = np.random.default_rng(0).normal(size=(3, 2, 2, 3))
    return b.op("tfl.conv_2d", x, weights, np.ones(3), padding="VALID")


STEPS = {
    "convolve": convolved,
    "scale": lambda b, x: x * np.float32([1, 2, 3]),
    "shift": lambda b, x: x + 0.5,
    "pad": lambda b, x: b.pad(x, 1, 1, 1),
    "take all": lambda b, x: b.op("tfl.slice", x, [0] * 4, x.shape),
    "tanh": lambda b, x: b.tanh(x),
}


@pytest.mark.parametrize(
    ("first", "second", "is_lost"),
    [
        ("convolve", "scale", True),
        ("shift", "convolve", True),
        ("pad", "convolve", True),
        ("tanh", "take all", True),
        ("convolve", "tanh", False),
        ("scale", "shift", False),
    ],
)
def test_an_output_between_merged_ops_is_lost_until_it_is_copied(first, second, is_lost):
    def body(b, x):
        return [inner := STEPS[first](b, x), STEPS[second](b, inner)]

    module = tflite_examples.module_of([Type(FLOAT32, (1, 4, 4, 3))], body)
    x = np.random.default_rng(0).normal(size=(1, 4, 4, 3)).astype("float32")
    before = random_gpu_ops.with_answers(write_tflite(module), [{"x0": x}])
    assert bool(before.fault()) == bool(GPU.objection_to(module)) == is_lost
    assert before.legalized().fault() is None


_GAINS = np.linspace(-1, 2, 8)


def moments_norm(b, x):
    mean = b.mean(x, 2, keep=True)
    variance = b.mean(b.op("SquaredDifference", x, mean), 2, keep=True)
    factor = b.op("Rsqrt", variance + 1e-12) * _GAINS
    return x * factor + (_GAINS - mean * factor)


def one_pass_norm(b, x):
    mean = b.mean(x, 1, keep=True)
    variance = b.relu(b.mean(x * x, 1, keep=True) - mean * mean)
    return (x - mean) / b.sqrt(variance + 1e-9)


def masked_softmax(b, x, amount):
    """The first row is wholly masked, and the others begin with a run of masked logits."""
    is_masked = b.cast(x + (np.arange(8) < [[8], [4], [6]]) * 2e4 > 1e4, FLOAT32)
    return b.op("Softmax", b.tanh(x) + is_masked * amount)


FORMS = {
    "moments": moments_norm,
    "one pass": one_pass_norm,
    "root mean square": lambda b, x: x * b.op("Pow", b.sum(x * x, 2, keep=True) / 8.0 + 1e-6, -0.5),
    "length": lambda b, x: x / b.maximum(b.sqrt(b.sum(b.square(x), 2, keep=True)), 1e-12),
    "builtin": lambda b, x: b.op("tfl.l2_normalization", x * 1e6),
    "mask": lambda b, x: masked_softmax(b, x, -1e9),
    "lowest mask": lambda b, x: masked_softmax(b, x, float(np.finfo("float32").min)),
    "softplus": lambda b, x: b.log(b.exp(b.minimum(x, 80.0)) + 1.0),
}


@pytest.mark.parametrize("name", FORMS)
def test_norms_and_masks_hold_in_float16(name):
    module = tflite_examples.module_of([Type(FLOAT32, (1, 3, 8))], lambda b, x: [FORMS[name](b, x)])
    x = np.random.default_rng(0).normal(size=(1, 3, 8)).astype("float32")
    calls = [{"x0": x * scale} for scale in (1, 1000, 0.01, 0)]
    before = random_gpu_ops.with_answers(write_tflite(module), calls)
    after = before.legalized()
    assert len(before.calls) == len(calls)
    assert after.fault("interpreter") is None
    before.tolerance = after.tolerance = 1e-2
    assert before.fault("gpu_float16")
    assert after.fault("gpu_float16") is None
