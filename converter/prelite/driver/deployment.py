"""What an application needs to know about a file: its number formats, its arena, its ops."""

from dataclasses import replace

from prelite.driver.report import Micro, Quantization, Report
from prelite.driver.target import Target
from prelite.runtimes.litert import LITERT
from prelite.runtimes.session import ports, scale_and_zero
from prelite.tflite import flatbuffer


def with_deployment(report: Report, content: bytes, target: Target) -> Report:
    quantization = micro = None
    if target.quantize:
        model = flatbuffer.parse(content)
        left = flatbuffer.count_float_ops(model).items() if target.is_calibrated else ()
        scales = {
            signature: {
                name: parameters
                for side in ports(model, signature)
                for name, tensor in side.items()
                if (parameters := scale_and_zero(tensor))
            }
            for signature in report.signatures
        }
        quantization = Quantization(target.quantize, dict(sorted(left)), scales)
    if target.runtime == "micro":
        micro = Micro(LITERT.call("micro.arena_size", content), list(report.builtin_ops))
    return replace(report, runtime=target.runtime, quantization=quantization, micro=micro)
