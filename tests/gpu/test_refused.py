"""The GPU's rows of refusals, held against the back end in both directions."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from fixtures.gpu import require_adapter
from fixtures.rule_examples import Case, calls_of
from fixtures.single_ops import FORMS, Data, Form, single_op
from fixtures.tflite_examples import file_of
from prelite.common.calls import Call, Refusal
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.runtimes import litert
from prelite.workers.process import WorkerCrashError
from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType, Type
from prelite_passes.ir.quantization import Quantization
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.rewrite.rules import example, fixed, integers
from prelite_passes.targets import gpu_refused
from prelite_passes.targets.element_types import COMMON_TYPES
from prelite_passes.targets.gpu import GPU
from prelite_passes.targets.table import Support
from prelite_passes.tflite import legalize

X, IMAGE, FLAGS = fixed(2, 4), fixed(1, 2, 2, 4), fixed(2, 4, dtype="bool")
IDS = integers(3, high=2, batched=False)
W = np.random.default_rng(0).normal(size=(40, 32))
PER_CHANNEL = Type(DType.named("int8"), quantization=Quantization.symmetric([0.1, 0.2], 0))


def of(op, *operands, **attrs):
    return example(*operands, op=f"tfl.{op}", **attrs)


NEIGHBOURS = [
    *(of("add", fixed(*a), fixed(*b)) for a, b in [((), ()), ((2, 1, 4), (3, 1)), ((1,), (2, 3))]),
    of("mul", *[fixed(2, 4, shared=True)] * 2),
    of("add", X, of("add", W[0, :4], W[1, :4])),
    of("add", X, of("tanh", W[0, :4])),
    of("add_n", X, fixed(2, 4)),
    of("add_n", X, fixed(2, 4), fixed(2, 4)),
    of("atan2", X, fixed(2, 4)),
    of("right_shift", IDS, 1),
    of("bitwise_xor", IDS, 1),
    of("less", of("bitcast", X, to=Type(INT32, (2, 4))), 0),
    of("logical_and", FLAGS, np.ones((2, 4), bool)),
    *(
        of("batch_matmul", fixed(*a, 2, 3), fixed(*b, 3, 4))
        for a, b in [((1, 2), (2,)), ((2, 1), (2,)), ((1,), ()), ((2,), ()), ((2, 2), (2, 2))]
    ),
    of("batch_matmul", fixed(2, 2, 40), W),
    of("batch_matmul", fixed(2, 2, 40), W[None]),
    of("fully_connected", fixed(2, 32), W, W[:, 0], quantize="float16"),
    of("add", fixed(40, 32), W, quantize="dynamic"),
    of("add", fixed(1, 40, 32), W[None], quantize="dynamic"),
    of("embedding_lookup", IDS, W),
    of("gather", X, integers(2, high=4, batched=False), axis=1, batch_dims=1),
    of("embedding_lookup", IDS, W, quantize="float16"),
    of("select_v2", fixed(40, 32, dtype="bool"), fixed(40, 32), W, quantize="float16"),
    of("select_v2", fixed(2, 1, dtype="bool"), fixed(), X),
    of("strided_slice", X, [0, -3], [2, 4], [1, 2]),
    of("strided_slice", X, [0, 0], [2, 5], [1, 2]),
    of("pad", IMAGE, [[0, 0], [1, 1], [0, 0], [0, 0]]),
    of("prelu", IMAGE, W[:2, :8].reshape(2, 2, 4)),
    of("prelu", IMAGE, W[:2, :4].reshape(2, 1, 4)),
    of("prelu", X, fixed(4)),
    of("one_hot", IDS, 4, 1.0, 0.0, axis=-1),
    of("one_hot", IDS, 4, 1.0, 0.0, axis=0),
    of("space_to_depth", IMAGE, block_size=1, to=Type(FLOAT32, IMAGE.shape)),
    of("split", integers(high=1, batched=False), X, num_splits=2),
    of("dynamic_update_slice", IMAGE, fixed(1, 1, 2, 4), integers(4, high=1, batched=False)),
    of("dequantize", of("quantize", X, to=PER_CHANNEL)),
    of("cast", X, out_data_type=DType.named("complex64")),
]
"""Forms on both sides of the rows' conditions, beyond the rules' examples."""

CRASHING = {"bias_apart", "pack_by_concatenating", "with_a_copy", "lookup_by_gathering"}
"""The back end crashes on some examples of these rules, and each crash costs a new worker."""


@dataclass(frozen=True)
class File:
    name: str
    content: bytes
    inputs: dict

    @property
    def verdicts(self):
        return [GPU.verdict(node) for node in opcodes.all_operators(read_tflite(self.content))]


def file_of_example(name, op, each):
    content = file_of(case := Case(name, None, op, each, is_open=False))
    return File(f"{name}, {op}", content, next(calls_of(case))[1])


def examples(*, crashing):
    rules = [rule for family in legalize.families().values() for rule in family if rule.only_if]
    return [
        file_of_example(f"{rule.name} {number}", each.op or rule.ops[0], each)
        for rule in rules
        for number, each in enumerate(rule.examples)
        if rule.name != "parts_as_slices"  # No row can state its form.
        if rule.runtime == GPU.name and (rule.name in CRASHING) == crashing
    ]


def single_ops(types):
    """Each op in each type that the CPU takes, with the version that the writer gives it."""
    widths = [[0, 0], [0, 0], [1, 1], [0, 0]]
    forms = FORMS | {
        op: Form((Data(IMAGE.shape), widths, *form.operands[2:]), Data((1, 2, 4, 4)), form.options)
        for op, form in FORMS.items()
        if "pad" in op
    }
    forms["embedding_lookup"] = Form((Data((2,), "int32"), Data((3, 4), is_constant=True)))
    for op, form in forms.items():
        for type in types if GPU.has_kernel(f"tfl.{op}") else ["float32"]:
            content, inputs = single_op(op, type, form)
            if not GPU.fallback.objection_to(module := read_tflite(content)):
                yield File(f"{op} on {type}", write_tflite(module), inputs)


GROUPS = {
    "floats": lambda: list(single_ops(["float32"])),
    "neighbours": lambda: [file_of_example(n, each.op, each) for n, each in enumerate(NEIGHBOURS)],
    "examples": lambda: examples(crashing=False),
    "crashing examples": lambda: examples(crashing=True),
    "other types": lambda: list(single_ops(COMMON_TYPES[1:])),
}
QUICK = "floats", "neighbours"


@cache
def files_of(group):
    return GROUPS[group]()


def refusal_of(file):
    """Why the back end does not run the whole file, or None if it does."""
    try:
        if reasons := litert.gpu.refusals(file.content):
            return reasons
        (outcome,) = litert.jobs.run("gpu", file.content, [Call("serving_default", file.inputs)])
    except (PreliteError, WorkerCrashError) as error:
        return error
    return outcome if isinstance(outcome, Refusal) else None


@pytest.mark.parametrize(
    "group",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.thorough) for name in GROUPS],
)
def test_the_back_end_refuses_just_what_the_table_says(group):
    require_adapter()
    differences = []
    for file in files_of(group):
        stated = max(each.support for each in file.verdicts)
        if stated != Support.WRONG and bool(seen := refusal_of(file)) != (
            stated == Support.REFUSED
        ):
            differences.append(f"{file.name}: {stated.name} in the table, but {seen or 'it runs'}")
    assert not differences, "\n".join(differences)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "form",
    [
        of("gather", fixed(4, 9), integers(4, low=3, high=9, batched=False), axis=1, batch_dims=1),
        of("embedding_lookup", integers(5, low=9, high=40, batched=False), W, quantize="dynamic"),
        of("select_v2", fixed(4, dtype="bool"), fixed(3, 4), 1.5),
    ],
    ids=lambda form: form.op,
)
def test_the_back_end_miscomputes_what_the_table_says(form):
    require_adapter()
    file = file_of_example("", form.op, form)
    assert max(each.support for each in file.verdicts) == Support.WRONG
    call = [Call("serving_default", file.inputs)]
    (found,), (wanted,) = (litert.jobs.run(on, file.content, call) for on in ("gpu", "interpreter"))
    assert not np.allclose(found["y0"], wanted["y0"], atol=0.1)


@pytest.mark.thorough
def test_each_row_has_a_witness():
    seen = {each.row for group in GROUPS for file in files_of(group) for each in file.verdicts}
    assert [row.reason for row in gpu_refused.ROWS if row not in seen] == []
