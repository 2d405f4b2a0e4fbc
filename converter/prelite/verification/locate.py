"""This module finds the first node whose values differ, and the stage that caused the difference.

Names do not survive lowering and fusion, so nodes are matched by their values. A node of the source
counts as correct if the other side has a tensor that equals its result, or equals something that
was computed from its result.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from prelite.common.calls import Call, Outcome, Refusal
from prelite.formats import io
from prelite.formats.graphdef.writer import tensor_name
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.verification.candidate import Candidate
from prelite.verification.comparison import errors, is_inexact, magnitude
from prelite.verification.file_source import FileSource, Reference
from prelite.verification.reference import Source
from prelite.verification.result import MismatchError
from prelite.verification.variation import Array, real
from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType, Module, Node, Value
from prelite_passes.ir.opcodes import IDENTITIES
from prelite_passes.ir.traversal import ancestors, in_execution_order
from prelite_passes.targets import RUNTIMES
from prelite_passes.tflite.ports import computed_values, expose, inner_port

_MATCH_TOLERANCE = 1e-3
"""Two tensors match if they differ by at most this fraction of the range of their values."""


def locate(
    error: MismatchError, file: Candidate, source: Reference, prepared: Source | None
) -> str:
    """Describe where the mismatch begins, or return an empty string if that is unknown."""
    if not error.output or file.mode:
        return ""
    try:
        stage, tensors = _faulty_stage(error, file, source, prepared)
        node = None if file.is_stream else _first_differing_node(error, source, tensors)
    except PreliteError:  # A failure to locate the mismatch must not hide the mismatch.
        return ""
    place = f"the first node that differs is '{node.name}' ({node.op})" if node else ""
    return ", and ".join(filter(None, [place, stage and f"{stage} introduced the difference"]))


def _faulty_stage(
    error: MismatchError, file: Candidate, source: Reference, prepared: Source | None
) -> tuple[str, Sequence[Array]]:
    """Return the first stage whose result is wrong, and that stage's tensors in the worst call."""
    calls, signature = error.calls, error.calls[-1].signature
    expected = _output(source.run(calls), error.output)
    wrong = _output(file.run(calls), error.output)

    def is_right(outcomes: list[Outcome]) -> bool:
        return _distance(expected, _output(outcomes, error.output)) < _distance(expected, wrong) / 4

    if prepared and not is_right(file.run_with(prepared.run, calls)):
        module = io.load(prepared.graph.folder)
        outputs = module.signatures[prepared.aliases.get(signature, signature)].outputs
        computed = [] if file.is_stream else _computed(module, outputs.values())
        values = _values(prepared, calls, computed)
        return "prelite's passes", list(values.values())
    if is_right((plain := replace(file, runtime="plain")).run(calls)):
        return f"the runtime ({RUNTIMES[file.runtime].backend})", _tensors_in_file(file, calls)
    return "the converter, or a kernel of LiteRT," if prepared else "", _tensors_in_file(
        plain, calls
    )


def _tensors_in_file(file: Candidate, calls: Sequence[Call]) -> list[Array]:
    if file.is_stream:
        return []
    module, signature = read_tflite(file.content), calls[-1].signature
    expose(module, signature, computed_values(module, signature))
    outcome = replace(file, content=write_tflite(module)).run(calls)[-1]
    return [] if isinstance(outcome, Refusal) else list(outcome.values())


def _output(outcomes: list[Outcome], name: str) -> Array | None:
    return None if isinstance(outcomes[-1], Refusal) else outcomes[-1].get(name)


def _distance(expected: Array | None, actual: Array | None) -> float:
    if expected is None or actual is None or actual.shape != expected.shape:
        return np.inf
    return float(errors(expected, actual).max(initial=0))


def _first_differing_node(
    error: MismatchError, source: Reference, tensors: Sequence[Array]
) -> Node | None:
    """Return the source's first node whose result has no match among `tensors`."""
    if not tensors or not (found_in_source := _source_values(error, source)):
        return None
    output, values = found_in_source
    by_size = defaultdict(list)
    for tensor in tensors:
        by_size[tensor.size].append(tensor)
    last = output
    while last.node.op in IDENTITIES:
        last = last.node.inputs[last.index]
    found = {
        value
        for value, array in values.items()
        if not array.size or any(_is_same(array, other) for other in by_size[array.size])
    } - {last}
    confirmed = ancestors(value.node for value in found if _is_distinctive(values[value]))
    unmatched = (v.node for v in values if v not in found and v.node not in confirmed)
    return next((node for node in unmatched if _may_be_wrong(node, values)), last.node)


def _source_values(
    error: MismatchError, source: Reference
) -> tuple[Value, dict[Value, Array]] | None:
    """Return the source's wrong output, and the contents of the values that lead to it."""
    signature = error.calls[-1].signature
    if isinstance(source, FileSource):
        needed = ancestors([(output := source.output(signature, error.output)).node])
        values = [each for each in source.computed_values(signature) if each.node in needed]
        outcome = source.exposing(signature, values).run(error.calls)[-1]
        if isinstance(outcome, Refusal):
            return None
        return output, {value: outcome[inner_port(n)] for n, value in enumerate(values)}
    if source.inlined is None:
        return None
    inlined, module = source.inlined()
    output = module.signatures[inlined.aliases.get(signature, signature)].outputs[error.output]
    return output, _values(inlined, error.calls, _computed(module, [output]))


def _may_be_wrong(node: Node, values: dict[Value, Array]) -> bool:
    """Return False for a node that gives only zeros, booleans or small counts.

    Such nodes are often fused away, so a missing match is not evidence of a fault.
    """
    arrays = (values[each] for each in node.outputs if each in values)
    return any(each.any() if is_inexact(each) else _is_distinctive(each) for each in arrays)


def _computed(module: Module, outputs: Iterable[Value]) -> list[Value]:
    """List the numeric values between the inputs and these outputs, in execution order."""
    needed, reached = ancestors(value.node for value in outputs), set(module.feeds)
    found = []
    for node in in_execution_order(module.graph.body):
        if node in needed and not reached.isdisjoint(node.inputs) and node.op != "Shape":
            reached.update(node.outputs)
            found += [] if node.op in IDENTITIES else list(filter(_is_numeric, node.outputs))
    return found


def _is_numeric(value: Value) -> bool:
    dtype = value.type.dtype
    return isinstance(dtype, DType) and dtype.numpy is not None and dtype.numpy.kind in "biufc"


def _values(source: Source, calls: Sequence[Call], values: Sequence[Value]) -> dict[Value, Array]:
    """Run the source on the calls, and return the contents of `values` in the last call."""
    if not values:
        return {}
    source.run(calls[:-1])
    names = {tensor_name(value): value for value in values}
    (outcome,) = source.run(calls[-1:], fresh=False, also={name: name for name in names})
    return {} if isinstance(outcome, Refusal) else {v: outcome[k] for k, v in names.items()}


def _is_distinctive(array: Array) -> bool:
    """Return whether another tensor is unlikely to equal this one by chance."""
    if not is_inexact(array):
        return len(np.unique(array)) > 2
    return bool(array.size and array.any() and (array.size == 1 or (array != array.flat[0]).any()))


def _is_same(array: Array, other: Array) -> bool:
    if is_inexact(array) != is_inexact(other) or (array.dtype.kind == "c") != (
        other.dtype.kind == "c"
    ):
        return False
    scale = float(np.ptp(real(array))) or magnitude(array)
    limit = _MATCH_TOLERANCE * scale + 1e-6 * magnitude(array) if is_inexact(array) else 0
    want, got = array.ravel(), other.ravel()
    return all(errors(want[:n], got[:n]).max() <= limit for n in (64, None))
