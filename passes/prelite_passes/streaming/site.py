"""One op on the time axis, as the functions that know how ops treat time see it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

from prelite_passes.ir import Node, Value
from prelite_passes.streaming.memory import Memory
from prelite_passes.streaming.probe import Probe
from prelite_passes.streaming.timing import Clock, TangledError, Timed

Edit = Callable[[Memory], object]


@dataclass
class Site:
    node: Node
    timed: dict[int, Timed]
    """By the operand's position."""
    probe: Probe
    merged_axes: Mapping[Value, int]
    """The time axis of each value from which the batch and the time may have been merged."""
    edits: list[Edit] = field(default_factory=list)
    """What has to change for the op to stream, in order."""

    @property
    def position(self) -> int:
        return next(iter(self.timed))

    @property
    def first(self) -> Timed:
        return self.timed[self.position]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.probe.shape(self.node.inputs[self.position])

    def with_clock(self, clock: Clock, axis: int | None = None) -> Timed:
        return replace(self.first, clock=clock, axis=self.first.axis if axis is None else axis)

    def need_own_axis(self) -> None:
        if any(each.merged_from for each in self.timed.values()):
            raise TangledError("needs past steps while the batch and the time are one axis")

    def delay(self, position: int, steps: int) -> None:
        if steps > 0:
            self.need_own_axis()
            timed = self.timed[position]
            self.timed[position] = replace(timed, clock=timed.clock.later(steps))
            self.edits.append(lambda memory: memory.delay(position, timed.axis, steps))

    def align(self) -> None:
        """Delay the operands until they are in step, with every skipped zero given."""
        clocks = [each.clock for each in self.timed.values()]
        if len({(each.rate, each.short) for each in clocks}) > 1:
            raise TangledError("joins sequences of different lengths")
        lag = max(0, *(each.lag for each in clocks))
        for position, each in list(self.timed.items()):
            self.delay(position, lag - each.clock.lag)
        history = max(each.clock.history for each in self.timed.values())
        anchor = next(filter(None, (each.anchor for each in clocks)), None)
        clock = replace(self.first.clock, history=history, anchor=anchor)
        self.timed = {at: replace(each, clock=clock) for at, each in self.timed.items()}

    def at_rate(self, factor: Fraction, axis: int | None = None) -> Timed:
        """Each step becomes several, or several one; the first group starts with the model's."""
        self.delay(self.position, -self.first.clock.lag % factor.denominator)
        return self.with_clock(self.first.clock.scaled(factor), axis)

    def silence_warm_up(self) -> None:
        position, timed = self.position, self.first
        self.edits.append(lambda m: m.silence_warm_up(position, timed.axis, timed.clock.lag))

    def set_input(self, position: int, constant: list[int] | list[list[int]]) -> None:
        def edit(memory: Memory) -> None:
            self.node.inputs[position] = memory.builder.value(constant)  # type: ignore[arg-type]

        self.edits.append(edit)
