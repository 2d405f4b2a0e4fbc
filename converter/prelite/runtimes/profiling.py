"""The LiteRT worker's job: time the parts of a file.

XNNPACK runs many ops as one, so each part is cut out and timed as a file of its own. It gets the
tensors that the parts before it have computed.
"""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from ai_edge_litert.interpreter import Interpreter

from prelite.common.calls import Call, Refusal
from prelite.common.deadline import deadline
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.runtimes.session import refusal, stored_for
from prelite_passes.ir import Array, Function, Module, Value
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.tfl.signatures import entry_points
from prelite_passes.tflite.excerpts import Cutter, Excerpt, is_source

# On Windows, a thread's processor time advances in steps of 16 ms.
_clock = time.perf_counter if sys.platform == "win32" else time.thread_time
_LEAST_ROUNDS = 4
_SECONDS_FOR_A_ROUND = 2e-4
"""A quicker file is invoked several times in a round, so that reading the clock does not count."""
_SECONDS_FOR_A_FILE = 0.3
"""The whole call gets so long, and its parts together again, if the least rounds are quicker."""


@dataclass(frozen=True)
class Times:
    """The least seconds of processor time, on one thread."""

    whole: float
    parts: list[float]


def time_parts(
    content: bytes, call: Call, parts: Sequence[Sequence[int]], seconds: float
) -> Times | Refusal:
    """Each part lists positions among the signature's operators. The parts are in running order.

    If one invocation takes more than `seconds`, the worker ends.
    """
    entry = entry_points(module := read_tflite(content))[call.signature]
    cutter, ops = Cutter(module, entry.function), opcodes.operators(entry.function)
    ports = entry.inputs
    arrays = {ports[name]: stored_for(array, ports[name]) for name, array in call.inputs.items()}
    excerpts = [cutter.excerpt([ops[at] for at in part]) for part in parts]
    last_reader = {value: excerpt for excerpt in excerpts for value in excerpt.inputs}
    try:
        everything = cutter.excerpt([node for node in ops if not is_source(node)])
        whole = _least_seconds(_started(everything, arrays, seconds), _SECONDS_FOR_A_FILE)
        times = []
        for excerpt in excerpts:
            interpreter = _started(excerpt, arrays, seconds)
            for value, port in zip(excerpt.outputs, interpreter.get_output_details(), strict=True):
                if value in last_reader:
                    arrays[value] = interpreter.get_tensor(port["index"])
            for value in excerpt.inputs:
                if last_reader[value] is excerpt:
                    del arrays[value]
            times.append(_least_seconds(interpreter, _SECONDS_FOR_A_FILE / len(excerpts)))
    except (RuntimeError, ValueError) as error:
        return refusal(error)
    whole, *times = (max(0.0, each - _seconds_of_an_empty_file()) for each in (whole, *times))
    return Times(whole, times)


def _started(excerpt: Excerpt, arrays: Mapping[Value, Array], seconds: float | None) -> Interpreter:
    """An interpreter that has run the excerpt once, and so has packed its weights."""
    interpreter = Interpreter(model_content=write_tflite(excerpt.module), num_threads=1)
    indices = [port["index"] for port in interpreter.get_input_details()]
    given = dict(zip(indices, (arrays[value] for value in excerpt.inputs), strict=True))
    for index, array in given.items():
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in given.items():
        interpreter.set_tensor(index, array)
    with deadline(seconds):
        interpreter.invoke()
    return interpreter


def _least_seconds(interpreter: Interpreter, allowance: float) -> float:
    least, rounds, repeats, end = math.inf, 0, 1, _clock() + allowance
    while rounds < _LEAST_ROUNDS or _clock() < end:
        before = _clock()
        for _ in range(repeats):
            interpreter.invoke()
        taken = _clock() - before
        least, rounds = min(least, taken / repeats), rounds + 1
        repeats *= 4 if taken < _SECONDS_FOR_A_ROUND / 4 else 1
    return least


@cache
def _seconds_of_an_empty_file() -> float:
    """What it costs to invoke the interpreter from Python."""
    function = (module := Module()).functions.add(Function("empty"))
    excerpt = Cutter(module, function).excerpt([])
    return _least_seconds(_started(excerpt, {}, None), _SECONDS_FOR_A_FILE / 30)
