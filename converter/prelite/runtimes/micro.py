"""The LiteRT worker's jobs for TFLite Micro: run a file, and measure its arena."""

import multiprocessing
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from tflite_micro.python.tflite_micro import runtime

from prelite.common.calls import Tensors
from prelite.formats.tflite.reader import read_ports, read_tflite
from prelite.runtimes import cortex_m
from prelite.runtimes.native_log import native_log
from prelite.runtimes.session import Invoke, entry_point
from prelite_passes.errors import PreliteError
from prelite_passes.ir.tfl.signatures import entry_points, main_function
from prelite_passes.targets.cmsis_nn_memory import round_up

_ROOMY_ARENA = 1 << 28  # Pages that are never touched cost nothing.
_ARENA_STEP = 1024
_MARGIN_PARTS, _MARGIN_BYTES = 32, 256
"""The margin for another compiler or release of Micro: 1/32 of the arena, and these bytes."""
_HOST_PARTS, _HOST_BYTES = 5, 1536
"""The most that is added for a 64-bit host: 1/5 of the arena, or else these bytes."""


def start(content: bytes) -> Invoke:
    entries = entry_points(ports := read_ports(content))
    with native_log() as log:
        micro = _start(content, log)

    def invoke(signature: str, inputs: Tensors) -> Tensors:
        entry = entry_point(entries, signature)
        if entry.function is not main_function(ports):
            raise ValueError("Micro runs only the first signature of a file")
        for name, position in entry.input_positions.items():
            micro.set_input(np.asarray(inputs[name], order="C"), position)
        with native_log() as log:
            try:
                micro.invoke()
            except RuntimeError as error:
                raise RuntimeError(_cause(log()) or error) from None
        return {name: micro.get_output(at).copy() for name, at in entry.output_positions.items()}

    return invoke


def arena_size(content: bytes) -> int:
    """Return the bytes that the file needs on a Cortex-M, or here if that is only a little more."""
    module, on_host = read_tflite(content), host_arena_size(content)
    if not cortex_m.is_predictable(module):
        return round_up(on_host + cortex_m.kernel_bytes(module), _ARENA_STEP)
    least = cortex_m.least_arena(module)
    size = round_up(least + least // _MARGIN_PARTS + _MARGIN_BYTES, _MARGIN_BYTES)
    is_affordable = on_host - least <= max(least // _HOST_PARTS, _HOST_BYTES)
    return max(size, on_host) if is_affordable else size


def host_arena_size(content: bytes) -> int:
    """Return the arena that the file needs on this machine, in bytes, rounded up to whole KiB.

    Planning needs scratch space beyond what Micro says that it uses.
    """
    with native_log() as log:
        _start(content, log).print_allocations()
        used = int(re.findall(r"Arena allocation total (\d+)", log())[-1])
    size = (used // _ARENA_STEP + 1) * _ARENA_STEP
    while size < _ROOMY_ARENA and not _fits(content, size):
        size += max(1, size // 16 // _ARENA_STEP) * _ARENA_STEP
    return size


def _fits(content: bytes, size: int) -> bool:
    """Try an arena in a process of its own, since some kernels crash when the arena runs out."""
    trial = multiprocessing.get_context("fork").Process(
        target=runtime.Interpreter.from_bytes, args=[content], kwargs={"arena_size": size}
    )
    trial.start()
    trial.join()
    return trial.exitcode == 0


def _start(content: bytes, log: Callable[[], str]) -> Any:
    try:
        return runtime.Interpreter.from_bytes(content, arena_size=_ROOMY_ARENA)
    except RuntimeError as error:
        hint = "rewrite the model with other ops, or choose another --runtime"
        if lacking := re.search(r"Didn't find op for builtin opcode '(\w+)'", log()):
            raise PreliteError(f"Micro has no kernel for {lacking[1]}", hint=hint) from None
        raise PreliteError(f"Micro refuses the file: {_cause(log()) or error}", hint=hint) from None


def _cause(log: str) -> str:
    return "; ".join(line.strip() for line in log.strip().splitlines()[:3])
