"""The function optimizer, which runs its four parts until none finds more to do."""

from dataclasses import dataclass
from typing import Literal

from prelite_passes.functions.gradients import InlineSymbolicGradients
from prelite_passes.functions.inline import InlineFunctions
from prelite_passes.functions.specialize import SpecializeFunctions
from prelite_passes.functions.trim import TrimLibrary
from prelite_passes.ir import Module
from prelite_passes.pipeline import Context, Pass, option
from prelite_passes.rewrite.growth import Growth


@dataclass(frozen=True)
class OptimizeFunctions(Pass):
    """Inline calls and gradients, specialize the calls that stay, and trim the library.

    The parts repeat until nothing changes, and share one [growth limit](limits.md).
    """

    name = "optimize-functions"

    inline: bool = option(True, "run inline-functions")
    specialize: bool = option(True, "run specialize-functions")
    gradients: bool = option(True, "run inline-symbolic-gradients")
    trim: bool = option(True, "run trim-library")
    level: Literal["default", "aggressive"] = option(
        "default", "aggressive disregards _noinline and _nospecialize"
    )
    composites: Literal["keep", "inline"] = option("keep", "inline gives up their fused ops")

    def run(self, module: Module, context: Context) -> None:
        growth = Growth(module)  # One allowance for all rounds, which also bounds their number.
        counts = context.remarks.counts

        while True:
            if self.gradients:
                InlineSymbolicGradients().run(module, context, growth)
            if self.inline:
                InlineFunctions(self.level, self.composites).run(module, context, growth)
            if self.trim:
                TrimLibrary().run(module, context)
            before = counts["calls specialized"]
            if self.specialize:
                SpecializeFunctions(self.level, self.composites).run(module, context, growth)
            if counts["calls specialized"] == before:  # The others leave nothing to do.
                return
