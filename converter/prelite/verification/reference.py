"""The SavedModel that a file is compared with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from prelite.common.calls import Call, Outcome, SavedGraph
from prelite.verification.streams import without_delayed_steps
from prelite.workers import tensorflow as workers
from prelite_passes.ir import Module
from prelite_passes.ir.module import Stream

_JOBS = {
    "first": workers.reference,
    "second": workers.second_reference,
    "onednn": workers.onednn_reference,
}


@dataclass(frozen=True)
class SourceProperties:
    """What the source's graph says about its results."""

    branches: Mapping[str, str] = field(default_factory=dict)
    """The branches and loop bodies that depend on the inputs, by function, with their places."""
    input_independent: frozenset[tuple[str, str]] = frozenset()
    """The signatures' outputs that no input's values reach, and so need not vary."""
    stubs: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """Those that come from a composite whose body is a stand-in, with that composite's name."""
    precision: float = 0
    """The unit of rounding, if the model computes in less than float32."""
    has_angles: bool = False
    """The angle of a zero depends on its sign, which no two Fourier transforms agree on."""
    is_slow: bool = False
    """A call takes long enough to be worth a process of its own."""


@dataclass(frozen=True)
class Source:
    graph: SavedGraph
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For a signature that is not in the graph, the equal one that is."""
    properties: SourceProperties = field(default_factory=SourceProperties)
    inlined: Callable[[], tuple["Source", Module]] | None = None
    """Gives the model with its calls inlined, where any node's value can be asked for."""
    worker: Literal["first", "second", "onednn"] = "first"
    streams: Mapping[str, Stream] = field(default_factory=dict)
    """How the file that it is compared with streams."""

    def run(
        self, calls: Sequence[Call], *, fresh: bool = True, also: Mapping[str, str] | None = None
    ) -> list[Outcome]:
        """Unless `fresh`, carry on with the model, and the state, of the run before."""
        calls = [replace(c, signature=self.aliases.get(c.signature, c.signature)) for c in calls]
        outcomes: list[Outcome] = _JOBS[self.worker].run(self.graph, calls, fresh, also)
        pairs = zip(calls, outcomes, strict=True)
        return [
            without_delayed_steps(each, self.streams.get(call.signature)) for call, each in pairs
        ]

    def unreached(self) -> set[str]:
        """The branches that have not run since the last fresh run began."""
        if not self.graph.watched:
            return set()
        return set(self.graph.watched) - set[str](_JOBS[self.worker].reached(self.graph))

    def is_random(self) -> bool:
        return workers.reference.is_random(self.graph)

    def variant(self, seed: int, perturbation: float = 0) -> "Source":
        return replace(self, graph=replace(self.graph, seed=seed, perturbation=perturbation))
