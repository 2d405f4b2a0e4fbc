"""Running a series of calls, which is the same for every runtime."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from prelite.common.calls import Call, Outcome, Refusal, Tensors
from prelite.common.deadline import deadline
from prelite.formats.tflite.reader import read_ports
from prelite_passes.ir import Array, Value
from prelite_passes.ir.tfl.signatures import EntryPoint, entry_points
from prelite_passes.quantization.encoding import Encoding

Invoke = Callable[[str, Tensors], Tensors]
"""Takes a signature's name and its inputs, as the file stores them, and returns its outputs."""

_LACKS_KERNEL = re.compile(r"unresolved custom op|Select TensorFlow op")


def entry_point(entries: Mapping[str, EntryPoint], signature: str) -> EntryPoint:
    if signature not in entries:
        raise ValueError(f"the file has no signature '{signature}'")
    return entries[signature]


def play(
    content: bytes, invoke: Invoke, calls: Iterable[Call], seconds: float | None = None
) -> Iterator[Outcome]:
    """Make the calls, and yield their outcomes.

    The caller gives and gets floats where the file has them quantized.

    If a call takes more than `seconds`, the worker ends.
    """
    entries = entry_points(read_ports(content))
    last: Outcome = {}
    for call in calls:
        if call.feedback and isinstance(last, Refusal):
            yield last
            continue
        inputs = call.inputs_after({} if isinstance(last, Refusal) else last)
        try:
            entry = entry_point(entries, call.signature)
            takes, gives = entry.inputs, entry.outputs
            stored = {name: stored_for(array, takes.get(name)) for name, array in inputs.items()}
            with deadline(seconds):
                outputs = invoke(call.signature, stored)
            last = {name: _dequantized(array, gives[name]) for name, array in outputs.items()}
        except (RuntimeError, ValueError) as error:
            yield (last := refusal(error))
        else:
            yield {name: array for name, array in last.items() if name not in call.unreturned}


def refusal(error: Exception) -> Refusal:
    """Turn a runtime's error into a `Refusal`.

    LiteRT tells the cause only in words, which are read here and nowhere else.
    """
    reason = " ".join(str(error).split())
    return Refusal(reason, lacks_kernel=bool(_LACKS_KERNEL.search(reason)))


def stored_for(array: Array, port: Value | None) -> Array:
    """Convert the array to the form in which the port takes it."""
    encoding = port and array.dtype.kind == "f" and Encoding.of_value(port)
    return encoding.store(array) if encoding else array


def _dequantized(array: Array, port: Value) -> Array:
    encoding = Encoding.of_value(port)
    return encoding.quantization.dequantize(array) if encoding else array
