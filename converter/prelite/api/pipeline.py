"""Pipelines of passes, as `prelite-opt` runs them."""

from collections.abc import Iterable, Iterator, Sequence

from prelite.driver.context import new_context
from prelite_passes.errors import UsageError
from prelite_passes.ir import Module
from prelite_passes.pipeline import Context, Pass, PassManager, Remarks
from prelite_passes.pipeline.base import nearest
from prelite_passes.pipeline.manager import Observer
from prelite_passes.pipeline.syntax import Step, parse_options, parse_steps
from prelite_passes.registry import find_pass, known_passes

_TRANSPARENT_ANCHORS = ("builtin.module", "any")


class Pipeline:
    def __init__(self, passes: Iterable[Pass] = ()) -> None:
        self.steps = tuple(passes)
        """The passes as they were given. `passes` merges neighbouring ones of TensorFlow's."""
        merged: list[Pass] = []
        for step in self.steps:
            if merged and (both := merged[-1].merged_with(step)):
                merged[-1] = both
            else:
                merged.append(step)
        self.passes = tuple(merged)

    @classmethod
    def parse(cls, text: str) -> "Pipeline":
        """Read mlir-opt's syntax, such as `select-implementation{device=CPU},trim-library`.

        A name that is not one of prelite's is taken for one of TensorFlow's MLIR passes.
        """
        return cls(_passes(parse_steps(text), anchors=()))

    def run(
        self, module: Module, context: Context | None = None, observers: Sequence[Observer] = ()
    ) -> Remarks:
        """Change `module` in place, and return the passes' remarks."""
        context = context or new_context()
        PassManager(self.passes).run(module, context, observers)
        return context.remarks

    def __str__(self) -> str:
        return ",".join(map(str, self.passes))


def _passes(steps: Iterable[Step], anchors: tuple[str, ...]) -> Iterator[Pass]:
    """Yield the passes that the steps name. prelite's own ignore the ops they are nested under."""
    for step in steps:
        if step.nested is not None:
            inner = anchors if step.name in _TRANSPARENT_ANCHORS else (*anchors, step.name)
            yield from _passes(step.nested, inner)
        elif found := find_pass(step.name):
            yield found.from_options(parse_options(step.options))
        else:
            yield _tensorflow_pass(step, anchors)


def _tensorflow_pass(step: Step, anchors: tuple[str, ...]) -> Pass:
    from prelite.driver.tensorflow_passes import WELL_KNOWN, TensorFlowPasses, UnknownPassError

    nested = step
    for anchor in reversed(anchors):
        nested = Step(anchor, nested=(nested,))
    try:
        return TensorFlowPasses.of(nested)
    except UnknownPassError:
        hint = nearest(step.name, [*known_passes(), *WELL_KNOWN], cutoff=0.7, or_begun=True)
        hint = hint or "prelite-opt --list-passes shows ours; TensorFlow's go by their own names"
        raise UsageError(f"unknown pass '{step.name}'", hint=hint) from None
