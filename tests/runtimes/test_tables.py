"""Each runtime's table, held against the runtime itself."""

import os
import sys
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from fixtures import quantizing
from fixtures.single_ops import FORMS, RECURRENT_FORMS, Bias, Data, Form, Weights, single_op
from fixtures.small_files import Graph, parse, read_ops, samples_of, serialize
from prelite.common.calls import Refusal
from prelite.formats.tflite.options import CODES
from prelite.formats.tflite.reader import read_tflite
from prelite.runtimes import litert
from prelite.workers.process import Worker
from prelite_passes.ir import Node
from prelite_passes.ir.tfl import opcodes
from prelite_passes.targets import RUNTIMES
from prelite_passes.targets.element_types import COMMON_TYPES
from prelite_passes.targets.table import Support

LSTM = "unidirectional_sequence_lstm"
WEIGHTED = ["conv_2d", "depthwise_conv_2d", "fully_connected", "transpose_conv"]
WITH_SIZES = ["broadcast_to", "expand_dims", "fill", "pad", "padv2", "transpose"]
WITH_SIZES += ["resize_bilinear", "resize_nearest_neighbor"]
RUNNABLE_HERE = ["interpreter", "compiled", "micro"]
SHARED_WITH_THE_INTERPRETER = ("float32", "int64")
"""CompiledModel is slow to start and has the interpreter's kernels, so it gets only these types."""

NUMPY = {
    "div": lambda x, y: (x / y).astype(x.dtype),
    "greater": np.greater,
    "mul": np.multiply,
    "not_equal": np.not_equal,
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "sum": lambda x: x.sum(0),
}
"""What the ops that some runtime gets wrong should give."""


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    type: str
    variant: str
    content: bytes
    inputs: dict
    node: Node

    def __repr__(self):
        return f"{self.op} on {self.type} {self.variant}".strip()


def case_of(op, type, variant, content, inputs):
    (node,) = (n for n in opcodes.all_operators(read_tflite(content)) if n.op == f"tfl.{op}")
    return Case(op, type, variant, content, inputs, node)


def case(op, type="float32", variant="", **changes):
    return case_of(op, type, variant, *single_op(op, type, **changes))


def with_operands(op, changes, **fields):
    form = (FORMS | RECURRENT_FORMS)[op]
    operands = tuple(changes.get(at, each) for at, each in enumerate(form.operands))
    return replace(form, operands=operands, **fields)


def with_int32_bias(op):
    form = with_operands(op, {len(FORMS[op].operands) - 1: Bias(type="quantized int32")})
    return case(op, "quantized int16", "with an int32 bias", form=form)


def integer_lstm():
    graph = Graph()
    content = graph.finish(y=graph.lstm(graph.input("x", (1, 3, 4)), 4, 4))
    samples = samples_of(x=graph.random.normal(size=(4, 1, 3, 4)))
    content = quantizing.quantized(content, samples, "int8")
    return case_of(LSTM, "quantized int8", "", content, samples[0])


def slice_with_computed_bounds():
    """The slice is not the output, since CompiledModel refuses an output of computed size."""
    graph, options = Graph(), schema.StridedSliceOptionsT()
    x, begin = graph.input("x", (4,)), graph.input("begin", (1,), "int32")
    part = graph.op("STRIDED_SLICE", x, begin, [4], [1], options=options)
    content = graph.finish(y=graph.op("SUM", part, [0], options=schema.ReducerOptionsT()))
    inputs = {"x": np.ones(4, np.float32), "begin": np.ones(1, np.int32)}
    return case_of("strided_slice", "float32", "with computed bounds", content, inputs)


def with_computed_sizes(op):
    """A MAXIMUM of the sizes with themselves hides that they are constant."""
    content, inputs = single_op(op, "float32")
    model = parse(content)
    graph, position, code = model.subgraphs[0], int(op != "fill"), schema.BuiltinOperator.MAXIMUM
    stored = graph.operators[0].inputs[position]
    graph.tensors.append(schema.TensorT(graph.tensors[stored].shape, schema.TensorType.INT32))
    graph.operators[0].inputs[position] = computed = len(graph.tensors) - 1
    model.operatorCodes.append(schema.OperatorCodeT(code, None, 1, code))
    graph.operators.insert(
        0, schema.OperatorT(len(model.operatorCodes) - 1, [stored] * 2, [computed])
    )
    return case_of(op, "float32", "with computed sizes", serialize(model), inputs)


def product_with_zero_points():
    content, inputs = single_op("batch_matmul", "quantized int8")
    model = parse(content)
    for tensor in model.subgraphs[0].tensors:
        tensor.quantization.zeroPoint = [-3]
    return case_of("batch_matmul", "quantized int8", "with zero points", serialize(model), inputs)


def with_leading_axes(op, rank, changes=None):
    """The usual form behind axes of size 1. `changes` has the operands that list the axes."""
    form = with_operands(op, changes or {})

    def lifted(each):
        is_data = isinstance(each, Data) and not each.is_constant
        return replace(each, shape=(1,) * (rank - 2) + each.shape) if is_data else each

    operands, result = tuple(map(lifted, form.operands)), lifted(form.result)
    options = schema.ConcatenationOptionsT(rank - 2) if op == "concatenation" else form.options
    return case(op, variant=f"at rank {rank}", form=Form(operands, result, options))


def beyond_micros_limits():
    paddings, ones = [*[[0, 0]] * 5, [1, 1]], [1] * 4
    wide_index = Data((2,), "int64")
    return [
        *(with_leading_axes(op, 5) for op in ("l2_normalization", "prelu")),
        with_leading_axes("strided_slice", 5, {1: [0, 0, 0, 0, 1], 2: [1, 1, 1, 2, 3], 3: [1] * 5}),
        *(with_leading_axes(op, 6, {1: paddings}) for op in ("pad", "padv2")),
        with_leading_axes("batch_matmul", 6),
        with_leading_axes("broadcast_to", 6, {1: [*ones, 2, 4]}),
        with_leading_axes("slice", 6, {1: [0] * 6, 2: [*ones, 2, 2]}),
        with_leading_axes("transpose", 6, {1: [0, 1, 2, 3, 5, 4]}),
        *(with_leading_axes(op, 7) for op in ("concatenation", "reverse_v2")),
        case(
            "arg_max",
            variant="to int64",
            form=Form((Data(), [1]), wide_index, schema.ArgMaxOptionsT(4)),
        ),
        case(
            "arg_min",
            variant="to int64",
            form=Form((Data(), [1]), wide_index, schema.ArgMinOptionsT(4)),
        ),
        case("cast", variant="to int64", form=Form((Data(),), Data(type="int64"))),
        case(
            "gather",
            variant="by int64",
            form=with_operands("gather", {0: Data((3, 4)), 1: wide_index}),
        ),
    ]


@cache
def all_cases():
    vector, int8 = Weights((4,)), "quantized int8"
    diagonal = schema.UnidirectionalSequenceLSTMOptionsT(4, diagonalRecurrentTensors=True)
    lstms = {
        "diagonal": with_operands(LSTM, dict.fromkeys(range(5, 9), vector), options=diagonal),
        "with peepholes": with_operands(LSTM, dict.fromkeys(range(9, 12), vector)),
        "with a projection": with_operands(LSTM, {16: Weights((4, 4))}),
        "normalized": with_operands(LSTM, dict.fromkeys(range(20, 24), vector)),
    }
    hybrids = [*WEIGHTED, "svdf", LSTM]
    matmul = with_operands("batch_matmul", {1: Weights((4, 4))})
    of_strings = ["expand_dims", "reshape", "slice", "squeeze", "strided_slice"]
    return [
        *(case(op, type) for op in FORMS for type in COMMON_TYPES),
        *(case(op) for op in RECURRENT_FORMS),
        *(case(op, variant="hybrid", weights=int8) for op in hybrids),
        *(case(LSTM, variant=name, form=form) for name, form in lstms.items()),
        *map(with_int32_bias, WEIGHTED),
        *(case(op, "string") for op in of_strings),
        case("batch_matmul", variant="hybrid", form=matmul, weights=int8),
        case("batch_matmul", "quantized int16", "with int8 weights", form=matmul),
        case("prelu", "quantized int16", "with int8 slopes", form=Form((Data(), vector))),
        case("gather", "string", form=Form((Data((4,)), [1, 0]), Data((2,)))),
        slice_with_computed_bounds(),
        product_with_zero_points(),
        case("dequantize", "float16"),
        integer_lstm(),
    ]


def cases_for(runtime):
    types = SHARED_WITH_THE_INTERPRETER if runtime == "compiled" else None
    listed = [*all_cases(), *(beyond_micros_limits() if runtime == "micro" else ())]
    listed += map(with_computed_sizes, WITH_SIZES if runtime == "micro" else ())
    cases = (each for each in listed if types is None or each.type in types)
    return [each for each in cases if RUNTIMES[runtime].has_kernel(each.node.op)]


@pytest.fixture(scope="module")
def run_each():
    worker = Worker("LiteRT", "fixtures.crashing_runs", PYTHONPATH=os.pathsep.join(sys.path))
    yield worker.jobs("fixtures.crashing_runs").run_each
    worker.stop()


def numpy_weighted(case):
    """The convolutions here have windows of one pixel."""
    (op,), (x,) = read_ops(case.content), case.inputs.values()
    weights, bias = (each.data * each.scales for each in (op.inputs[1], op.inputs[-1]))
    return (x * weights if case.op == "depthwise_conv_2d" else x @ weights.reshape(4, 4).T) + bias


def numpy_lstm(case):
    (op,) = read_ops(case.content)
    weights = [each.data * each.scales for each in op.inputs[1:9]]
    biases = [each.data for each in op.inputs[12:16]]
    hidden = cell = np.zeros((2, 4))
    steps = []
    for x in case.inputs["x0"].swapaxes(0, 1):
        sums = [x @ weights[at].T + hidden @ weights[4 + at].T + biases[at] for at in range(4)]
        input_gate, forget_gate, _, output_gate = 1 / (1 + np.exp(-np.array(sums)))
        cell = forget_gate * cell + input_gate * np.tanh(sums[2])
        steps.append(hidden := output_gate * np.tanh(cell))
    return np.stack(steps, 1)


def differs_from_numpy(case, found):
    """Only ops that some runtime gets wrong are compared. Their numbers need no rounding."""
    if (case.op, case.variant) == (LSTM, "hybrid"):
        # This kernel rounds inputs of at most 2 to 8 bits, so it may be off by one such step.
        return not np.allclose(found, numpy_lstm(case), rtol=0, atol=2 / 127)
    if case.op in WEIGHTED and case.type == "quantized int16":
        return not np.array_equal(found, numpy_weighted(case))
    return case.op in NUMPY and not np.array_equal(found, NUMPY[case.op](*case.inputs.values()))


def observed_support(case, outcome):
    if isinstance(outcome, Refusal):
        return Support.REFUSED
    return Support.WRONG if differs_from_numpy(case, outcome.get("y0")) else Support.TAKEN


@pytest.mark.parametrize("runtime", RUNNABLE_HERE)
def test_the_runtime_refuses_and_miscomputes_just_what_its_table_says(run_each, runtime):
    cases, differences = cases_for(runtime), []
    outcomes = run_each(runtime, [(each.content, each.inputs) for each in cases])
    rows = tuple(row for row in RUNTIMES[runtime].rows if not row.only_on_devices)
    table = replace(RUNTIMES[runtime], rows=rows)
    for each, outcome in zip(cases, outcomes, strict=True):
        stated = table.verdict(each.node).support
        observed = observed_support(each, outcome)
        if observed != (Support.TAKEN if stated == Support.SLOW else stated):
            differences.append(f"{each}: {stated.name} in the table, but {outcome}")
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize("runtime", RUNNABLE_HERE)
def test_each_row_has_a_witness_for_each_of_its_ops_and_types(runtime):
    table, seen = RUNTIMES[runtime], set()
    for each in cases_for(runtime):
        row = table.verdict(each.node).row
        seen |= {(row, each.node.op, each.type), (row, each.node.op, None)}
    inherited = RUNTIMES["interpreter"].rows if runtime == "compiled" else ()
    rows = [row for row in table.rows if not row.only_on_devices and row not in inherited]
    claims = {(row, op, type) for row in rows for op in row.ops for type in row.types or [None]}
    assert claims
    assert [(row.reason, op, type) for row, op, type in claims - seen] == []


def test_a_slow_op_misses_xnnpack_where_the_dense_layer_of_a_loop_gets_it():
    table = RUNTIMES["interpreter"]
    slow = [each for each in all_cases() if table.verdict(each.node).support == Support.SLOW]
    assert slow
    for each in slow:
        assert each.op.upper() in litert.delegation.outside_xnnpack(each.content)
        dense, _ = single_op("fully_connected", each.type, weights="quantized int8")
        assert litert.delegation.outside_xnnpack(dense) == {}


def with_op_codes(*codes):
    """A file whose ops have no operands. Only their codes are meant to be read."""
    graph = Graph()
    graph.model.operatorCodes = list(codes)
    graph.subgraph.operators = [schema.OperatorT(index, [], []) for index in range(len(codes))]
    for op in graph.subgraph.operators:
        if codes[op.opcodeIndex].builtinCode == schema.BuiltinOperator.VAR_HANDLE:
            op.builtinOptions = schema.VarHandleOptionsT("", "name")  # Micro's package reads it.
            op.builtinOptionsType = schema.BuiltinOptions.VarHandleOptions
    return serialize(graph.model), {}


def builtin(op):
    version = 2 if op == "tfl.broadcast_to" else 1
    return schema.OperatorCodeT(min(CODES[op], 127), version=version, builtinCode=CODES[op])


def custom(name):
    return schema.OperatorCodeT(CODES[opcodes.CUSTOM], name, builtinCode=CODES[opcodes.CUSTOM])


@pytest.mark.parametrize("runtime", ["interpreter", "micro"])
def test_the_list_of_ops_is_what_the_runtime_registers(run_each, runtime):
    """A runtime names the first op that it lacks, and no runtime has the second op here."""
    ops = sorted(CODES.keys() - {opcodes.CUSTOM, "tfl.concat_embeddings"})
    files = [with_op_codes(builtin(op), builtin("tfl.concat_embeddings")) for op in ops]
    outcomes = dict(zip(ops, run_each(runtime, files), strict=True))
    registered = {op for op in ops if "CONCAT_EMBEDDINGS" in outcomes[op].reason}
    differing = registered ^ set(filter(RUNTIMES[runtime].has_kernel, ops))
    assert not differing, "\n".join(f"{op} {outcomes[op]}" for op in differing)


def test_micro_registers_the_custom_ops_in_its_table(run_each):
    names = [*sorted(RUNTIMES["micro"].custom_ops), "Unknown"]
    files = [with_op_codes(custom(name), builtin("tfl.concat_embeddings")) for name in names]
    outcomes = zip(names, run_each("micro", files), strict=True)
    assert [name for name, got in outcomes if "CONCAT_EMBEDDINGS" not in got.reason] == ["Unknown"]


def test_the_interpreter_has_the_custom_ops_in_its_table(run_each):
    """XNNPACK takes the transposed convolution only if it is well formed, so all get its form."""
    picture = Data((1, 2, 2, 4))
    form = Form((picture, Weights((4, 1, 1, 4)), Bias()), picture)
    content, inputs = single_op("conv_2d", "float32", form)
    model, files = parse(content), []
    padding_and_strides = np.array([1, 1, 1], np.int32).view(np.uint8)
    model.subgraphs[0].operators[0].customOptions = padding_and_strides
    for name in (names := [*sorted(RUNTIMES["interpreter"].custom_ops), "Unknown"]):
        model.operatorCodes = [custom(name)]
        files.append((serialize(model), inputs))
    outcomes = zip(names, run_each("interpreter", files), strict=True)
    lacking = [name for name, got in outcomes if isinstance(got, Refusal) and got.lacks_kernel]
    assert lacking == ["Unknown"]


def test_micro_runs_an_open_batch_at_the_stored_size(run_each):
    content, inputs = single_op("mul", "float32")
    model = parse(content)
    for tensor in model.subgraphs[0].tensors:
        tensor.shapeSignature = [-1, 4]
    (outcome,) = run_each("micro", [(serialize(model), inputs)])
    np.testing.assert_array_equal(outcome["y0"], inputs["x0"] * inputs["x1"])
    assert RUNTIMES["micro"].objection_to(read_tflite(serialize(model))) is None
    model.subgraphs[0].tensors[0].shapeSignature = [2, -1]
    assert "needs static shapes" in RUNTIMES["micro"].objection_to(read_tflite(serialize(model)))
