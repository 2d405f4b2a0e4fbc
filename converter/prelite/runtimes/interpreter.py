"""The LiteRT worker's job: run a TFLite file as an application would."""

from functools import cache
from typing import Any

from ai_edge_litert.interpreter import Interpreter

from prelite.common.calls import Refusal, Tensors
from prelite.formats.tflite.reader import read_ports
from prelite.runtimes.session import Invoke, entry_point, refusal
from prelite_passes.ir.tfl.signatures import entry_points, main_function, signatures_of
from prelite_passes.ir.types import is_static


def start(content: bytes, **settings: Any) -> Invoke:
    interpreter, ports = Interpreter(model_content=content, **settings), read_ports(content)
    if signatures_of(ports):
        runner = cache(interpreter.get_signature_runner)
        return lambda signature, inputs: runner(signature)(**inputs)
    entries = entry_points(ports)
    takes = [each["index"] for each in interpreter.get_input_details()]
    gives = [each["index"] for each in interpreter.get_output_details()]

    def invoke_by_index(signature: str, inputs: Tensors) -> Tensors:
        entry = entry_point(entries, signature)
        for name, position in entry.input_positions.items():
            interpreter.resize_tensor_input(takes[position], inputs[name].shape)
        interpreter.allocate_tensors()
        for name, position in entry.input_positions.items():
            interpreter.set_tensor(takes[position], inputs[name])
        interpreter.invoke()
        return {k: interpreter.get_tensor(gives[at]) for k, at in entry.output_positions.items()}

    return invoke_by_index


def refusal_to_load(content: bytes) -> Refusal | None:
    """Why the file cannot run on any input, if that is so."""
    inputs = main_function(read_ports(content)).arguments
    try:
        interpreter = Interpreter(model_content=content)
    except (RuntimeError, ValueError) as error:
        return refusal(error)
    try:
        interpreter.allocate_tensors()
    except (RuntimeError, ValueError) as error:
        # Open sizes count as 1 here, and a kernel may refuse only that.
        has_fixed_sizes = all(is_static(value.type.shape) for value in inputs)
        return found if (found := refusal(error)).lacks_kernel or has_fixed_sizes else None
    return None
