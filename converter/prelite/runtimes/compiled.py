"""The LiteRT worker's job: run a TFLite file through CompiledModel, on the CPU."""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from ai_edge_litert.compiled_model import CompiledModel

from prelite.common.calls import Tensors
from prelite.formats.tflite.reader import read_ports, read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.runtimes import interpreter
from prelite.runtimes.native_log import native_log
from prelite.runtimes.session import Invoke, entry_point
from prelite_passes.ir.tfl.signatures import entry_points, set_signatures, signatures_of
from prelite_passes.ir.tfl.tensors import default_shape, numpy_type


def start(content: bytes, compile: Callable[[bytes], Any] = CompiledModel.from_buffer) -> Invoke:
    if not signatures_of(ports := read_ports(content)):
        # The Python API can resize an input only by its name in a signature.
        set_signatures(module := read_tflite(content), entry_points(module))
        content = write_tflite(module)
    entries = entry_points(ports)
    with native_log() as log:
        try:
            compiled = compile(content)
        except RuntimeError as error:
            causes = re.findall(r"ERROR: (?:\[.*?\] )?(.+)", log())[:2]
            raise RuntimeError("; ".join([*causes, str(error)])) from None
    sizer = cache(lambda: interpreter.start(content))

    def invoke(signature: str, inputs: Tensors) -> Tensors:
        entry = entry_point(entries, signature)
        takes, gives = entry.inputs, entry.outputs
        shapes = {name: default_shape(value) for name, value in gives.items()}
        if open_inputs := [name for name in takes if None in (takes[name].type.shape or ())]:
            # The caller must know the size of each output, which only a run can tell.
            shapes = {name: value.shape for name, value in sizer()(signature, inputs).items()}
            for name in open_inputs:
                compiled.resize_input_tensor_by_name(signature, name, inputs[name].shape)
        sources = {name: compiled.create_input_buffer_by_name(signature, name) for name in takes}
        targets = {name: compiled.create_output_buffer_by_name(signature, name) for name in gives}
        for name, buffer in sources.items():
            buffer.write(inputs[name])
        compiled.run_by_name(signature, sources, targets)
        return {
            name: buffer.read(math.prod(shapes[name]), numpy_type(gives[name])).reshape(
                shapes[name]
            )
            for name, buffer in targets.items()
        }

    return invoke
