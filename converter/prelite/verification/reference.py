"""This module runs the source: the SavedModel that a file is compared with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from prelite.common.calls import Call, Outcome, Refusal, SavedGraph, in_messages
from prelite.verification.dataflow import Dataflow
from prelite.verification.deadlines import endless_loop
from prelite.verification.narrowing import Narrowing
from prelite.verification.streams import without_delayed_steps, without_padded_steps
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
    """The facts about the source's graph that affect how its results are checked."""

    branches: Mapping[str, str] = field(default_factory=dict)
    """Maps the function name of each input-dependent branch or loop body to its description."""
    input_independent: frozenset[tuple[str, str]] = frozenset()
    """The (signature, output) pairs that depend on no input's values, and so need not vary."""
    stubs: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """Maps each (signature, output) pair that comes from a stub to the stub's name.

    A stub is a composite function whose body does not compute what its fused op does.
    """
    precision: float = 0
    """The machine epsilon if the model computes in 16 bits, and otherwise 0."""
    dataflow: Dataflow = field(default_factory=Dataflow)
    is_slow: bool = False
    """Whether calls take long enough to justify running the source in a process of its own."""
    narrowing: Narrowing = field(default_factory=Narrowing)
    rounds_activations: bool = False
    """Whether the model is quantized, or simulates that as it did in training."""


@dataclass(frozen=True)
class Source:
    """A SavedModel that runs in a TensorFlow worker and gives the expected results."""

    graph: SavedGraph
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Maps each signature that is not in the graph to an equal one that is."""
    properties: SourceProperties = field(default_factory=SourceProperties)
    inlined: Callable[[], tuple["Source", Module]] | None = None
    """Returns the model with its calls inlined, so that any node's value can be fetched."""
    worker: Literal["first", "second", "onednn"] = "first"
    streams: Mapping[str, Stream] = field(default_factory=dict)
    """For each signature that the file streams, this describes the stream."""
    can_resume: ClassVar[bool] = True
    """Whether a run can go on from the state that the one before has left."""

    def run(
        self, calls: Sequence[Call], *, fresh: bool = True, also: Mapping[str, str] | None = None
    ) -> list[Outcome]:
        """Run the calls in order, and also fetch the tensors that `also` names.

        If `fresh` is false, the model keeps the state of the previous run.
        """
        calls = [replace(c, signature=self.aliases.get(c.signature, c.signature)) for c in calls]
        outcomes: list[Outcome] = []
        for part in in_messages(calls):
            outcomes += _JOBS[self.worker].run(self.graph, part, fresh and not outcomes, also)
        return list(map(self._as_streamed, calls, outcomes))

    def _as_streamed(self, call: Call, outcome: Outcome) -> Outcome:
        stream = self.streams.get(call.signature)
        timely = without_delayed_steps(self._with_loop_named(outcome), stream)
        return without_padded_steps(timely, call, stream)

    def _with_loop_named(self, outcome: Outcome) -> Outcome:
        if isinstance(outcome, Refusal) and outcome.is_timeout:
            return replace(outcome, reason=endless_loop(self.properties.dataflow.loops))
        return outcome

    @property
    def may_not_end(self) -> bool:
        """Whether a call may run for ever, in a loop or in a branch that holds one."""
        return bool(self.graph.watched or self.properties.dataflow.loops)

    def unreached(self) -> set[str]:
        """Return the branches that have not run since the last fresh run began."""
        if not self.graph.watched:
            return set()
        return set(self.graph.watched) - set[str](_JOBS[self.worker].reached(self.graph))

    def is_random(self) -> bool:
        return workers.reference.is_random(self.graph)

    def in_float64(self) -> "Source | None":
        """Return this source with the ops outside its loops and branches computed in float64."""
        if self.inlined is None:
            return None
        source, _ = self.inlined()
        graph = replace(source.graph, is_float64=True)
        return replace(source, graph=graph, worker=self.worker, streams=self.streams)

    def variant(self, seed: int, perturbation: float = 0) -> "Source":
        """Return this source with new random seeds, and with its weights perturbed."""
        return replace(self, graph=replace(self.graph, seed=seed, perturbation=perturbation))
