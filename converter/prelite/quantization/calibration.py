"""Running a float file on the user's samples, to learn the range of each of its tensors."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from prelite.common.calls import Call, Refusal, Tensors
from prelite.formats.tflite.layout import tensors_in_order
from prelite.formats.tflite.writer import subgraph_order, write_tflite
from prelite.runtimes import litert
from prelite.verification.dataflow import loops_among
from prelite.verification.deadlines import endless_loop
from prelite.workers.process import JobError, WorkerTimeoutError
from prelite.workers.tensorflow import quantizer
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Attributes, Module, Node, Type, Value
from prelite_passes.ir.clone import clone_module
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.tfl.signatures import entry_points, set_signatures
from prelite_passes.ir.types import FLOAT32
from prelite_passes.quantization.quantizable import LSTM_INTERMEDIATES
from prelite_passes.quantization.ranges import drop_ranges, set_range
from prelite_passes.tflite.copies import copy_results
from prelite_passes.tflite.fused_lstms import fused_lstms
from prelite_passes.tflite.in_place import preserve_operands
from prelite_passes.tflite.ports import computed_values, expose, inner_port

if TYPE_CHECKING:
    from prelite.runtimes.statistics import Statistics

_SAMPLES_AT_ONCE = 16
"""How many samples are sent to the worker together."""


def _call_composites_as_branches(module: Module) -> None:
    """Turn each composite op into an IF whose branches both run the composite's body.

    The calibrator of an older TensorFlow lacks the composite op.
    """
    for function in module.functions:
        for node in [each for each in function.body.nodes if each.op == opcodes.COMPOSITE]:
            always = tensors.new_constant(f"{node.name}/always", np.array([True]))
            function.body.nodes.insert(0, always.node)
            body, fields = node.attrs["decomposition"], node.attrs.get(tensors.FIELDS, ())
            node.op, node.origin, node.inputs = opcodes.IF, None, [always, *node.inputs]
            node.attrs = Attributes({"then": body, "else": body, tensors.FIELDS: fields})


def calibrate(
    module: Module, samples: Iterable[Sequence[Call]], seconds: float | None = None
) -> None:
    """Widen each tensor's range to what it holds on these samples.

    The samples form one run, so state builds up as it will in use. `seconds` is how long one call
    may take.
    """
    for node in fused_lstms(module):
        _add_intermediates(node)
    probe, cloner = clone_module(module)
    preserve_operands(probe)
    _call_composites_as_branches(probe)
    set_signatures(probe, entry_points(probe))  # The calibrator finds a subgraph by its signature.
    for loop in (node for node in opcodes.all_operators(probe) if node.op == opcodes.WHILE):
        # The calibrator crashes on a float that a loop's body hands through unchanged.
        body = probe.functions[loop.attrs["body"].name]
        unchanged = {value for value in body.arguments if tensors.is_float(value)}
        copy_results(body, [at for at, value in enumerate(body.body.results) if value in unchanged])
    before = {value: tensors.fields_of(value).get("range", ()) for value in cloner.values}
    drop_ranges(probe)
    content, rest = write_tflite(probe), iter(samples)
    try:
        quantizer.begin(content)
        while chunk := list(islice(rest, _SAMPLES_AT_ONCE)):
            calls = [call for each in chunk for call in _with_feedback(content, each, seconds)]
            quantizer.feed(calls, seconds)
        ranges = quantizer.end()
    except WorkerTimeoutError:
        loops = loops_among(opcodes.all_operators(module))
        raise PreliteError(
            f"cannot calibrate: on a sample, {endless_loop(loops, seconds)}"
        ) from None
    except JobError as error:
        raise PreliteError(f"cannot calibrate: {error.message}") from None
    if not ranges:
        raise PreliteError("calibration saw no floating-point tensor", hint="leave out --quantize")
    originals = {copy: original for original, copy in cloner.values.items()}
    for number, function in enumerate(subgraph_order(probe)):
        for index, value in enumerate(tensors_in_order(function)):
            if value in originals and (number, index) in ranges and not tensors.is_constant(value):
                ends = *ranges[number, index], *before[originals[value]]
                set_range(originals[value], min(ends), max(ends))


def _add_intermediates(node: Node) -> None:
    for _ in range(node.attrs.get(tensors.INTERMEDIATES, 0), LSTM_INTERMEDIATES):
        node.outputs.append(value := Value(node, len(node.outputs), Type(FLOAT32, (0,))))
        tensors.set_fields(value, name=f"{node.name}/intermediate{value.index}")
        node.attrs[tensors.INTERMEDIATES] = node.attrs.get(tensors.INTERMEDIATES, 0) + 1


def _with_feedback(content: bytes, calls: Sequence[Call], seconds: float | None) -> list[Call]:
    """Return the calls with their fed-back inputs filled in.

    The calibrator gives no outputs, so a run of the float file says what is fed back.
    """
    if not any(call.feedback for call in calls):
        return list(calls)
    resolved: list[Call] = []
    before: Tensors = {}
    outcomes = litert.jobs.run("interpreter", content, calls, seconds)
    for call, outcome in zip(calls, outcomes, strict=True):
        if isinstance(outcome, Refusal):
            raise PreliteError(f"cannot calibrate: LiteRT says: {outcome.reason}")
        resolved.append(Call(call.signature, call.inputs_after(before)))
        before = outcome
    return resolved


def observe(
    module: Module, calls: Sequence[Call], seconds: float | None = None
) -> "dict[Value, Statistics]":
    """Return statistics of the tensors of the first call's signature, except inside loops."""
    key, (probe, cloner) = calls[0].signature, clone_module(module)
    values = list(filter(tensors.is_float, computed_values(module, key)))
    expose(probe, key, [cloner.values[value] for value in values])
    ports = {inner_port(number): value for number, value in enumerate(values)}
    own = [call for call in calls if call.signature == key]
    found = litert.statistics.observe(write_tflite(probe), own, list(ports), seconds)
    ports |= entry_points(module)[key].inputs
    return {ports[name]: statistics for name, statistics in found.items()}
