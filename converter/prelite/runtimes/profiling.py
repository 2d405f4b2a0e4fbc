"""The LiteRT worker's job: time the parts of a file.

XNNPACK runs many ops as one, so each part is cut out and timed as a file of its own. It gets the
tensors that the parts before it have computed.
"""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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
_LEAST_TURNS = 3
_LEAST_SECONDS = 0.3
"""Quick files get more turns, until all of them together have taken this long."""
_SECONDS_FOR_A_READING = 1e-4
"""A quicker file is invoked several times at once, so that reading the clock does not count."""
_BYTES_AT_ONCE = 256 << 20
"""The parts that take turns hold about this much in their inputs and outputs."""


@dataclass(frozen=True)
class Times:
    """The least seconds of processor time, on one thread."""

    whole: float
    parts: list[float]


def time_parts(
    content: bytes, call: Call, parts: Sequence[Sequence[int]], seconds: float
) -> Times | Refusal:
    """Time the whole signature and each of its parts.

    Each part lists positions among the signature's operators. The parts are in running order.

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
        whole, empty = _Timer(_started(everything, arrays, seconds)), _Timer(_empty_file())
        times, timers, held = list[float](), list[_Timer](), 0
        for excerpt in excerpts:
            timers.append(_Timer(interpreter := _started(excerpt, arrays, seconds)))
            for value, port in zip(excerpt.outputs, interpreter.get_output_details(), strict=True):
                arrays[value] = interpreter.get_tensor(port["index"])
            for value in (*excerpt.inputs, *excerpt.outputs):
                held += arrays[value].nbytes
                if last_reader.get(value, excerpt) is excerpt:
                    del arrays[value]
            if held > _BYTES_AT_ONCE and excerpt is not excerpts[-1]:
                times += _least_seconds(timers)
                timers, held = [], 0
        *last, total, overhead = _least_seconds([*timers, whole, empty])
    except (RuntimeError, ValueError) as error:
        return refusal(error)
    total, *times = (max(0.0, each - overhead) for each in (total, *times, *last))
    return Times(total, times)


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


def _empty_file() -> Interpreter:
    """Return a file that takes only the time that invoking an interpreter from Python costs."""
    function = (module := Module()).functions.add(Function("empty"))
    return _started(Cutter(module, function).excerpt([]), {}, None)


@dataclass
class _Timer:
    interpreter: Interpreter
    least: float = math.inf
    repeats: int = 1

    def read(self) -> None:
        before = _clock()
        for _ in range(self.repeats):
            self.interpreter.invoke()
        self.least = min(self.least, (_clock() - before) / self.repeats)
        self.repeats = math.ceil(_SECONDS_FOR_A_READING / max(self.least, 1e-6))


def _least_seconds(timers: Sequence[_Timer]) -> list[float]:
    """The files take turns, so that a change in the machine's load hits them alike."""
    turns, end = 0, _clock() + _LEAST_SECONDS
    while turns < _LEAST_TURNS or _clock() < end:
        turns += 1
        for timer in timers:
            timer.read()
            timer.read()  # Now its input is in the cache, as if the part before had just run.
    return [timer.least for timer in timers]
