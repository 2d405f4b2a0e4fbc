"""This module compares the tensors that feed a lossy op at the end of the graph.

A lossy op, such as an argmax or a saturated softmax, can give the same output for a right and a
wrong input. The inputs of a stub (see `SourceProperties.stubs`) are compared in the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ai_edge_litert.tools import flatbuffer_utils

from prelite.common.calls import Call, Refusal
from prelite.formats.graphdef.writer import tensor_name
from prelite.tflite import flatbuffer
from prelite.tflite.exposure import expose, port_name
from prelite.tflite.signatures import signature_def
from prelite.tflite.subgraph import Subgraph
from prelite.verification.candidate import Candidate
from prelite.verification.judge import Judge, Limits, Sample
from prelite.verification.reference import Source
from prelite.verification.source_properties import stub_called
from prelite_passes.ir import Module, Value
from prelite_passes.ir.traversal import ancestors

# This maps TensorFlow's names to TFLite's. None of these ops has a weight or a threshold,
# which would go unchecked when only the op's input is compared.
_LOSSY_OPS = {
    "Softmax": "SOFTMAX",
    "LogSoftmax": "LOG_SOFTMAX",
    "Sigmoid": "LOGISTIC",
    "Tanh": "TANH",
    "ArgMax": "ARG_MAX",
    "ArgMin": "ARG_MIN",
    "Round": "ROUND",
    "Floor": "FLOOR",
}
_PASS_THROUGH = ("Identity", "IdentityN", "Cast", "Reshape", "Squeeze", "ExpandDims")
_PASS_THROUGH_IN_FILE = ("CAST", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "QUANTIZE", "DEQUANTIZE")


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
    file: Candidate, source: Source, calls: Sequence[Call], signature: str, judge: Judge
) -> IntermediateComparison | None:
    """Compare the tensors before the lossy ops that produce the output of `judge`.

    Return None if there is no such op, or if either side cannot give those tensors.
    """
    if source.inlined is None or file.is_stream:
        return None
    inlined, module = source.inlined()
    output = module.signatures[inlined.aliases.get(signature, signature)].outputs[judge.output]
    ops, values = _lossy_ops_in_source(module, output)
    content, file_ops, count = _lossy_ops_in_file(file.content, signature, judge.output)
    if not ops or not file_ops or count != len(values):
        return None
    ports = {port_name(n): tensor_name(value) for n, value in enumerate(values)}
    signature_calls = [call for call in calls if call.signature == signature]
    expected, actual = (
        inlined.run(signature_calls, also=ports),
        replace(file, content=content).run(signature_calls),
    )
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
    return IntermediateComparison(
        ops[-1], judges, [_LOSSY_OPS.get(op, "CUSTOM") for op in ops] == file_ops
    )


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


def _lossy_ops_in_file(content: bytes, signature: str, output: str) -> tuple[bytes, list[str], int]:
    """Make the inputs of the earliest lossy op into outputs of the file.

    Return the edited file, the lossy ops from the output backwards, and the number of new outputs.
    """
    model = flatbuffer.parse(content)
    entry = signature_def(model, signature)
    subgraph = Subgraph(model, model.subgraphs[entry.subgraphIndex])
    tensor = next(port.tensorIndex for port in entry.outputs if port.name.decode() == output)
    ops, tensors = list[str](), list[int]()
    while op := subgraph.writer(tensor):
        name = flatbuffer_utils.opcode_to_name(model, op.opcodeIndex)
        if name in ("CUSTOM", "NON_MAX_SUPPRESSION_V4"):
            ops, tensors = [*ops, "CUSTOM"], [t for t in op.inputs if not subgraph.is_constant(t)]
            break
        if name not in (*_LOSSY_OPS.values(), *_PASS_THROUGH_IN_FILE):
            break
        tensor = op.inputs[0]
        if name in _LOSSY_OPS.values():
            ops, tensors = [*ops, name], [tensor]
    expose(model, signature, tensors)
    return flatbuffer.serialize(model), ops, len(tensors)
