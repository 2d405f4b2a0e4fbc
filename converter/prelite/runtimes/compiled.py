"""The LiteRT worker's job: run a TFLite file through CompiledModel, on the CPU."""

import math
import re

from ai_edge_litert.compiled_model import CompiledModel

from prelite.common.calls import Tensors
from prelite.runtimes import interpreter
from prelite.runtimes.native_log import native_log
from prelite.runtimes.session import Invoke
from prelite.tflite import flatbuffer
from prelite.tflite.signatures import ports


def start(content: bytes) -> Invoke:
    model = flatbuffer.parse(content)
    with native_log() as log:
        try:
            compiled = CompiledModel.from_buffer(content)
        except RuntimeError as error:
            causes = re.findall(r"ERROR: (?:\[.*?\] )?(.+)", log())[:2]
            raise RuntimeError("; ".join([*causes, str(error)])) from None
    sizer = interpreter.start(content)

    def invoke(signature: str, inputs: Tensors) -> Tensors:
        takes, gives = ports(model, signature)
        shapes = {name: tuple(tensor.shape or ()) for name, tensor in gives.items()}
        if open_inputs := [name for name in takes if -1 in (takes[name].shapeSignature or ())]:
            # The caller must know the size of each output, which only a run can tell.
            shapes = {name: value.shape for name, value in sizer(signature, inputs).items()}
            for name in open_inputs:
                compiled.resize_input_tensor_by_name(signature, name, inputs[name].shape)
        sources = {name: compiled.create_input_buffer_by_name(signature, name) for name in takes}
        targets = {name: compiled.create_output_buffer_by_name(signature, name) for name in gives}
        for name, buffer in sources.items():
            buffer.write(inputs[name])
        compiled.run_by_name(signature, sources, targets)
        return {
            name: buffer.read(math.prod(shapes[name]), flatbuffer.dtype(gives[name])).reshape(
                shapes[name]
            )
            for name, buffer in targets.items()
        }

    return invoke
