"""One op on the time axis, as the functions that know how ops treat time see it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

from prelite_passes.ir import Node, Value
from prelite_passes.streaming.dependence import NotStreamableError, PerStep, Timing
from prelite_passes.streaming.editor import NodeEditor
from prelite_passes.streaming.probe import Probe

Edit = Callable[[NodeEditor], object]


@dataclass
class Site:
    node: Node
    sequences: dict[int, PerStep]
    """By the operand's position."""
    probe: Probe
    merged_axes: Mapping[Value, int]
    """The time axis of each value from which the batch and the time may have been merged."""
    edits: list[Edit] = field(default_factory=list)
    """What has to change for the op to stream, in order."""

    @property
    def position(self) -> int:
        return next(iter(self.sequences))

    @property
    def first(self) -> PerStep:
        return self.sequences[self.position]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.probe.shape(self.node.inputs[self.position])

    def with_timing(self, timing: Timing, axis: int | None = None) -> PerStep:
        return replace(self.first, timing=timing, axis=self.first.axis if axis is None else axis)

    def require_separate_time_axis(self) -> None:
        if any(each.merged_from for each in self.sequences.values()):
            raise NotStreamableError("needs past steps while the batch and the time are one axis")

    def delay(self, position: int, steps: int) -> None:
        if steps > 0:
            self.require_separate_time_axis()
            sequence = self.sequences[position]
            self.sequences[position] = replace(sequence, timing=sequence.timing.delayed(steps))
            self.edits.append(lambda editor: editor.delay(position, sequence.axis, steps))

    def align(self) -> None:
        """Delay the operands until they are in step, with every skipped zero given."""
        timings = [each.timing for each in self.sequences.values()]
        if len({(each.rate, each.shortfall) for each in timings}) > 1:
            raise NotStreamableError("joins sequences of different lengths")
        lag = max(0, *(each.lag for each in timings))
        for position, each in list(self.sequences.items()):
            self.delay(position, lag - each.timing.lag)
        history = max(each.timing.history for each in self.sequences.values())
        boundary_op = next(filter(None, (each.boundary_op for each in timings)), None)
        timing = replace(self.first.timing, history=history, boundary_op=boundary_op)
        self.sequences = {at: replace(each, timing=timing) for at, each in self.sequences.items()}

    def change_rate(self, factor: Fraction, axis: int | None = None) -> PerStep:
        """Each step becomes several, or several one; the first group starts with the model's."""
        self.delay(self.position, -self.first.timing.lag % factor.denominator)
        return self.with_timing(self.first.timing.scaled(factor), axis)

    def zero_warm_up(self) -> None:
        position, sequence = self.position, self.first
        self.edits.append(
            lambda editor: editor.zero_warm_up(position, sequence.axis, sequence.timing.lag)
        )

    def set_input(self, position: int, constant: list[int] | list[list[int]]) -> None:
        def edit(editor: NodeEditor) -> None:
            self.node.inputs[position] = editor.builder.value(constant)  # type: ignore[arg-type]

        self.edits.append(edit)
