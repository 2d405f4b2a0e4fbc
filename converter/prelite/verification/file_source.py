"""This module runs a TFLite file as the source that another file is compared with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from prelite.common.calls import Call, Outcome, Refusal
from prelite.formats.tflite.writer import write_tflite
from prelite.runtimes import litert
from prelite.verification.deadlines import endless_loop, first_deadline
from prelite.verification.reference import Source, SourceProperties
from prelite.verification.result import CannotVerifyError
from prelite.workers.process import WorkerTimeoutError
from prelite_passes.ir import Module, Value
from prelite_passes.ir.clone import clone_module
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.tfl.signatures import entry_points
from prelite_passes.ops.tfl import RANDOM
from prelite_passes.tflite.ports import computed_values, expose


@dataclass(frozen=True)
class Naming:
    """What one file calls the signature and the ports of another that has no signatures."""

    signature: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class FileSource:
    """A TFLite file that runs in the LiteRT worker and gives the expected results.

    It has the methods of `Source`. Calls and results have the names of the file being verified.
    """

    content: bytes
    module: Module
    """The file as it was read. It is never changed."""
    properties: SourceProperties = field(default_factory=SourceProperties)
    runtime: str = "interpreter"
    naming: Naming | None = None
    """The source's names for those of the file being verified, where they differ."""
    can_resume: ClassVar[bool] = False

    def run(self, calls: Sequence[Call], *, fresh: bool = True) -> list[Outcome]:
        """Run the calls in order. Starting a file is cheap, so every run starts it afresh."""
        if (naming := self.naming) is None:
            return self._run(calls)
        own = [
            Call(naming.signature, {naming.inputs[k]: v for k, v in call.inputs.items()})
            for call in calls
        ]
        theirs = {name: other for other, name in naming.outputs.items()}
        return [
            each if isinstance(each, Refusal) else {theirs.get(k, k): v for k, v in each.items()}
            for each in self._run(own)
        ]

    @property
    def may_not_end(self) -> bool:
        return bool(self.properties.dataflow.loops)

    def _run(self, calls: Sequence[Call]) -> list[Outcome]:
        seconds = first_deadline(self.content, may_not_end=self.may_not_end)
        try:
            return litert.run(self.runtime, self.content, calls, seconds)
        except WorkerTimeoutError:
            cause = endless_loop(self.properties.dataflow.loops, seconds)
            message = f"cannot verify: in the source, {cause}"
            raise CannotVerifyError(message, hint="give --inputs on which it ends") from None

    def output(self, signature: str, name: str) -> Value:
        if self.naming:
            signature, name = self.naming.signature, self.naming.outputs[name]
        return entry_points(self.module)[signature].outputs[name]

    def computed_values(self, signature: str) -> list[Value]:
        return computed_values(self.module, self.naming.signature if self.naming else signature)

    def exposing(self, signature: str, values: Sequence[Value]) -> "FileSource":
        """Return this source with these values of `module` as further outputs."""
        module, cloner = clone_module(self.module)
        key = self.naming.signature if self.naming else signature
        expose(module, key, [cloner.values[value] for value in values])
        return replace(self, content=write_tflite(module))

    def unreached(self) -> set[str]:
        """LiteRT does not tell which branches have run."""
        return set()

    def is_random(self) -> bool:
        return any(node.op in RANDOM for node in opcodes.all_operators(self.module))

    def in_float64(self) -> None:
        """LiteRT has hardly any kernels for it."""

    def variant(self, seed: int, perturbation: float = 0) -> "FileSource":
        """The weights stay as they are, and LiteRT seeds an op that has no seed by itself."""
        return self


Reference = Source | FileSource
