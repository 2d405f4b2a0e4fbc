"""The LiteRT worker's jobs for the GPU back end, on whatever adapter the machine has."""

import os
import re
from functools import cache
from pathlib import Path
from typing import Any

import ai_edge_litert
from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options
from ai_edge_litert.environment import Environment, EnvironmentOptions

from prelite.common.calls import Tensors
from prelite.formats.tflite.writer import write_tflite
from prelite.runtimes import compiled
from prelite.runtimes.native_log import native_log
from prelite.runtimes.session import Invoke
from prelite_passes.ir import Block, Function, Module, Node, Type
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.types import FLOAT32

_REFUSALS = re.compile(r"not supported by GPU delegate:\n(.*?)\n[^\n]*operations will run", re.S)
_FAULTS = re.compile(
    r"(?:Validation error|Variable tensors not|only supports static|Failed to .*?[A-Z_]{8,}:).*"
)
"""The faults to look for in the log.

A shader that does not compile is only logged, and its results are then zeros.
"""


def start(content: bytes, *, in_float16: bool = False) -> Invoke:
    """Load a file on the GPU. The ops that it refuses run on the CPU, as they do in an app."""

    def compile(content: bytes) -> Any:
        return _compile(content, HardwareAccelerator.GPU | HardwareAccelerator.CPU, in_float16)

    with native_log() as log:
        try:
            run = compiled.start(content, compile)
        finally:  # The log has a better cause than the error does.
            _raise_logged_fault(log())

    def invoke(signature: str, inputs: Tensors) -> Tensors:
        with native_log() as log:
            outputs = run(signature, inputs)
            _raise_logged_fault(log())
        return outputs

    return invoke


def refusals(content: bytes) -> list[str] | None:
    """The back end's reasons for leaving ops to the CPU, or None if the machine has no adapter."""
    if not _has_adapter():
        return None
    with native_log() as log:
        _is_wholly_taken(content)
        said = log()
    lines = (line for listed in _REFUSALS.findall(said) for line in listed.splitlines())
    return list(dict.fromkeys(line.strip() for line in lines if line.strip()))


@cache
def _has_adapter() -> bool:
    """Whether the back end takes a file of one op that every GPU has."""
    x = Node(ARGUMENT, "x", (), [Type(FLOAT32, (1, 4))]).output
    y = tensors.new_operator("tfl.tanh", "y", [x], x.type)
    function = Function("main", [Block([x], [y.node], ordered=True)], public=True)
    tensors.set_results(function, [y])
    (module := Module()).functions.add(function)
    return _is_wholly_taken(write_tflite(module))


def _is_wholly_taken(content: bytes) -> bool:
    try:
        _compile(content, HardwareAccelerator.GPU, in_float16=False)
    except RuntimeError:
        return False
    return True


def _compile(content: bytes, hardware: Any, in_float16: bool) -> Any:
    options = Options(hardware, gpu_options=GpuOptions(enforce_f32=not in_float16))
    return CompiledModel.from_buffer(content, environment=_environment(), options=options)


@cache
def _environment() -> Any:
    # A software driver takes far longer to optimize a shader than to run it a few times.
    os.environ.setdefault("GALLIVM_PERF", "nopt")
    folder = str(Path(ai_edge_litert.__file__).parent)
    return Environment.create(options=EnvironmentOptions(runtime_path=folder))


def _raise_logged_fault(log: str) -> None:
    if found := _FAULTS.search(log):
        raise RuntimeError(found[0])
