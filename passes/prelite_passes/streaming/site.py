"""This module defines what a streaming rule is given to work on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

from prelite_passes.ir import Node, Value
from prelite_passes.ops.formulas import Exact
from prelite_passes.rewrite.expr import Size
from prelite_passes.streaming.dependence import (
    Dependence,
    NotStreamable,
    NotStreamableError,
    PerStep,
    Summary,
    Timing,
)
from prelite_passes.streaming.editor import NodeEditor
from prelite_passes.streaming.sizes import Sizes

Edit = Callable[[NodeEditor], object]


@dataclass(frozen=True)
class Attention:
    """This describes an op that sums over the keys of causal attention."""

    weakest_fill: float | None
    """The model's mask adds at most this to the score of a later step."""
    may_hide_all_keys: bool
    """This says whether the signal can mask a step from itself, as padding does."""


@dataclass
class Site:
    """A site is one op that reads a sequence, with the edits that its rule has asked for so far.

    A rule does not change the graph. It updates `sequences` and appends to `edits`. Only a rule
    may refuse the op, so it looks up every shape that its edits will need.
    """

    node: Node
    sequences: dict[int, PerStep]
    """These are the operands that have a time axis, by their position."""
    sizes: Sizes
    merged_axes: Mapping[Value, int]
    """This gives the time axis of each value that `PerStep.merged_from` may refer to."""
    dependences: Mapping[Value, Dependence]
    """This says how each earlier value depends on time."""
    edits: list[Edit] = field(default_factory=list)
    """These changes, applied in order, make the op stream."""
    capacity: int | None = None
    """The op is defined for at most this many input steps."""
    attention: Attention | None = None

    @property
    def position(self) -> int:
        """Return the position of the first operand that is a sequence."""
        return next(iter(self.sequences))

    @property
    def first(self) -> PerStep:
        """Return how the first sequence depends on time."""
        return self.sequences[self.position]

    @property
    def shape(self) -> tuple[Exact, ...]:
        """Return the first sequence's shape in the model."""
        return self.sizes.shape(self.node.inputs[self.position])

    @property
    def rank(self) -> int:
        """Return the first sequence's rank."""
        return self.sizes.rank(self.node.inputs[self.position])

    def with_timing(self, timing: Timing, axis: int | None = None) -> PerStep:
        """Describe a result that is like the first sequence, but has this timing and axis."""
        return replace(self.first, timing=timing, axis=self.first.axis if axis is None else axis)

    def limit_length(self, length: int | None, timing: Timing) -> None:
        """Record that the op's sequences, which have this timing, cannot be longer."""
        if length is not None:
            steps = int((length + timing.shortfall) / timing.rate)
            self.capacity = min(steps, self.capacity or steps)

    def require_separate_time_axis(self) -> None:
        """Refuse the op if a sequence has its batch and time merged into one axis."""
        if any(each.merged_from for each in self.sequences.values()):
            raise NotStreamableError("needs past steps, but its batch and time axes are merged")

    def delay(self, position: int, steps: int) -> None:
        """Delay an operand by `steps`, if that is positive."""
        if steps > 0:
            self.require_separate_time_axis()
            sequence = self.sequences[position]
            self.sequences[position] = replace(sequence, timing=sequence.timing.delayed(steps))
            self.prepend_past(position, steps)
            self.edits.append(lambda editor: editor.cut(position, sequence.axis, 0, -steps))

    def prepend_past(self, position: int, steps: int) -> None:
        """Prepend an operand's previous `steps`, and keep them in a new state."""
        if steps:
            axis = self.sequences[position].axis
            shape = self.sizes.open_shape(self.node.inputs[position], axis, steps)
            self.edits.append(lambda editor: editor.prepend_past(position, axis, shape))

    def result_sizes(self, axis: int) -> Callable[[NodeEditor], list[Size]]:
        """Return a function that builds the result's shape, with -1 for its time axis."""
        self.sizes.require_fixed_or_batch(self.node.output, axis)
        shape = self.sizes.shape(self.node.output)
        return lambda editor: editor.sizes(shape, {axis: -1})

    def align(self) -> None:
        """Delay the sequences until they have the same lag, and none omits any padding."""
        timings = [each.timing for each in self.sequences.values()]
        if len({(each.rate, each.shortfall) for each in timings}) > 1:
            raise NotStreamableError("combines sequences of different lengths")
        lag = max(0, *(each.lag for each in timings))
        for position, each in list(self.sequences.items()):
            self.delay(position, lag - each.timing.lag)
        history = max(each.timing.history for each in self.sequences.values())
        boundary_op = next(filter(None, (each.boundary_op for each in timings)), None)
        timing = replace(self.first.timing, history=history, boundary_op=boundary_op)
        self.sequences = {at: replace(each, timing=timing) for at, each in self.sequences.items()}

    def change_rate(self, factor: Fraction, axis: int | None = None) -> PerStep:
        """Describe a result that has `factor` times as many steps as the first sequence.

        If steps are joined into groups, the operand is delayed until a group starts at the model's
        first step.
        """
        self.delay(self.position, -self.first.timing.lag % factor.denominator)
        return self.with_timing(self.first.timing.scaled(factor), axis)

    def last_step(self) -> Summary | NotStreamable:
        """Describe a result that needs the model's last step, which must not be delayed."""
        if self.first.timing.delay:
            reason = "needs the last step, which is delayed by an earlier op that looks ahead"
            return NotStreamable(self.node, reason)
        return Summary(history=self.first.timing.history)

    def zero_warm_up(self) -> None:
        """Zero the warm-up steps of the first sequence."""
        position, sequence = self.position, self.first
        self.edits.append(
            lambda editor: editor.zero_warm_up(position, sequence.axis, sequence.timing.lag)
        )

    def set_input(self, position: int, constant: list[int] | list[list[int]]) -> None:
        """Replace an operand with a constant."""

        self.edits.append(lambda editor: editor.set_input(position, constant))
