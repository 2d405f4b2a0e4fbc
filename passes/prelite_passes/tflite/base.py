"""What all passes on a TFLite file have in common."""

from abc import abstractmethod
from dataclasses import dataclass

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.tfl.checks import check_tflite
from prelite_passes.ir.tfl.opcodes import is_tflite
from prelite_passes.pipeline import Context, Pass


@dataclass(frozen=True)
class TflitePass(Pass):
    """A pass that takes a module of the `tfl` dialect, and refuses any other."""

    def run(self, module: Module, context: Context) -> None:
        if not is_tflite(module):
            hint = "give it a .tflite file, or MLIR in the tfl dialect"
            raise PreliteError(f"{self.name} works on TFLite's ops alone", hint=hint)
        check_tflite(module)
        self.rewrite(module, context)

    @abstractmethod
    def rewrite(self, module: Module, context: Context) -> None:
        """Change `module` in place."""
