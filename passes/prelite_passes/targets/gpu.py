"""LiteRT's GPU back end, WebGPU. What it refuses runs on the CPU, in CompiledModel."""

from dataclasses import replace

from prelite_passes.targets import gpu_outputs, gpu_refused, gpu_wrong
from prelite_passes.targets.compiled import COMPILED

GPU = replace(
    COMPILED,
    name="gpu",
    label="the GPU",
    backend="WebGPU",
    has_kernel=gpu_refused.KERNELS.__contains__,
    custom_ops=frozenset(),
    rows=(*COMPILED.rows, *gpu_refused.ROWS, *gpu_wrong.ROWS),
    modes=("dynamic", "float16", "int8"),
    takes_open_shapes=False,
    fixes_open_batch=True,
    computes_in_float16=True,
    lost_outputs=gpu_outputs.lost_outputs,
    fallback=COMPILED,
)
