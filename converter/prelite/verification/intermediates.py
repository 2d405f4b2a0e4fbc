"""This module compares the tensors that feed a lossy op at the end of the graph.

A lossy op, such as an argmax or a saturated softmax, can give the same output for a right and a
wrong input. The inputs of a stub (see `SourceProperties.stubs`) are compared in the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from prelite.common.calls import Call, Refusal
from prelite.formats.graphdef.writer import tensor_name
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.verification.candidate import Candidate
from prelite.verification.file_source import FileSource, Reference
from prelite.verification.judge import Judge, Limits, Sample
from prelite.verification.source_properties import stub_called
from prelite.verification.streams import Runner
from prelite_passes.ir import Module, Value
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.tfl.signatures import entry_points
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ops.tfl import tensorflow_op
from prelite_passes.tflite.ports import expose, inner_port

# None of these ops has a weight or a threshold, which would go unchecked when only the op's input
# is compared.
_LOSSY_OPS = "Softmax", "LogSoftmax", "Sigmoid", "Tanh", "ArgMax", "ArgMin", "Round", "Floor"
_PASS_THROUGH = (
    *("Identity", "IdentityN", "Cast", "Reshape", "Squeeze", "ExpandDims"),
    *(opcodes.QUANTIZE, opcodes.DEQUANTIZE),
)
_STUB = "custom op"


@dataclass(frozen=True)
class IntermediateComparison:
    """The comparison of the tensors that `op` reads, with one judge for each tensor."""

    op: str
    judges: list[Judge]
    has_same_ops: bool
    """Whether both sides have the same lossy ops from here to the output.

    Only then are the tensors known to correspond, so that a difference is the file's fault.
    """


def compare_intermediates(
    file: Candidate, source: Reference, calls: Sequence[Call], signature: str, judge: Judge
) -> IntermediateComparison | None:
    """Compare the tensors before the lossy ops that produce the output of `judge`.

    Return None if there is no such op, or if either side cannot give those tensors.
    """
    if file.is_stream or not (found := _source_side(source, signature, judge.output)):
        return None
    ops, count, run_source = found
    module = read_tflite(file.content)
    file_ops, values = _lossy_ops_in_file(entry_points(module)[signature].outputs[judge.output])
    if not ops or not file_ops or count != len(values):
        return None
    expose(module, signature, values)
    ports = list(map(inner_port, range(count)))
    signature_calls = [call for call in calls if call.signature == signature]
    expected = run_source(signature_calls)
    actual = replace(file, content=write_tflite(module)).run(signature_calls)
    by_number = {sample.number: sample for sample in judge.samples}
    matching = [by_number.get(n) for n, call in enumerate(calls) if call.signature == signature]
    judges = []
    for port in ports:
        samples = []
        for sample, want, got in zip(matching, expected, actual, strict=True):
            if isinstance(want, Refusal) or isinstance(got, Refusal):
                return None
            if sample and got[port].size == want[port].size:
                value = got[port].reshape(want[port].shape).astype(want[port].dtype)
                samples.append(Sample(0, sample.series, sample.is_extreme, want[port], value))
        if not samples:
            return None
        judges.append(
            Judge(judge.output, samples, Limits(None, file.mode, source.properties.precision))
        )
    has_same_ops = [op if op in _LOSSY_OPS else _STUB for op in ops] == file_ops
    return IntermediateComparison(ops[-1], judges, has_same_ops)


def _source_side(
    source: Reference, signature: str, output: str
) -> tuple[list[str], int, Runner] | None:
    """Return the lossy ops, the number of tensors before them, and a runner that gives those."""
    if isinstance(source, FileSource):
        ops, values = _lossy_ops_in_file(source.output(signature, output))
        return ops, len(values), lambda calls: source.exposing(signature, values).run(calls)
    if source.inlined is None:
        return None
    inlined, module = source.inlined()
    outputs = module.signatures[inlined.aliases.get(signature, signature)].outputs
    ops, values = _lossy_ops_in_source(module, outputs[output])
    ports = {inner_port(n): tensor_name(value) for n, value in enumerate(values)}
    return ops, len(values), partial(inlined.run, also=ports)


def _lossy_ops_in_source(module: Module, value: Value) -> tuple[list[str], list[Value]]:
    """Return the lossy ops from the output backwards, and the inputs of the earliest one."""
    ops, values = list[str](), list[Value]()
    while True:
        node = value.node
        if stub := stub_called(module, node):
            fed = {each.node for each in module.feeds}
            varying = [each for each in node.inputs if fed & ancestors([each.node])]
            return [*ops, stub.name], varying
        if node.op not in (*_LOSSY_OPS, *_PASS_THROUGH):
            return ops, values
        value = node.inputs[value.index]
        if node.op in _LOSSY_OPS:
            ops, values = [*ops, node.op], [value]


def _lossy_ops_in_file(value: Value) -> tuple[list[str], list[Value]]:
    """Return the lossy ops from the output backwards, and the inputs of the earliest one."""
    ops, values = list[str](), list[Value]()
    while True:
        node, op = value.node, tensorflow_op(value.node)
        if op in (opcodes.CUSTOM, "tfl.non_max_suppression_v4"):
            computed = (each for each in node.inputs if each.node.op not in opcodes.PSEUDO_OPS)
            return [*ops, _STUB], list(computed)
        if op not in (*_LOSSY_OPS, *_PASS_THROUGH):
            return ops, values
        value = node.inputs[0]
        if op in _LOSSY_OPS:
            ops, values = [*ops, op], [value]
