"""Pipelines of passes, as `prelite-opt` runs them."""

from collections.abc import Iterable, Sequence

from prelite.context import new_context
from prelite_passes.ir import Module
from prelite_passes.pipeline import Context, Pass, PassManager, Remarks
from prelite_passes.pipeline.manager import Observer, build_passes
from prelite_passes.pipeline.syntax import parse_steps
from prelite_passes.registry import known_passes


class Pipeline:
    def __init__(self, passes: Iterable[Pass] = ()) -> None:
        self.passes = tuple(passes)

    @classmethod
    def parse(cls, text: str) -> "Pipeline":
        """Read mlir-opt's syntax, such as `select-implementation{device=CPU},trim-library`."""
        return cls(build_passes(parse_steps(text), known_passes()))

    def run(
        self, module: Module, context: Context | None = None, observers: Sequence[Observer] = ()
    ) -> Remarks:
        """Change `module` in place, and return what the passes had to say."""
        context = context or new_context()
        PassManager(self.passes).run(module, context, observers)
        return context.remarks

    def __str__(self) -> str:
        return ",".join(map(str, self.passes))
