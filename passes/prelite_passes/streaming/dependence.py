"""These types describe how a value depends on the steps of a stream."""

from dataclasses import dataclass, field, replace
from fractions import Fraction

from prelite_passes.ir import Node, Value

BACKWARDS = "runs backwards in time"


@dataclass(frozen=True)
class Timing:
    """A timing says how a value's steps in the stream line up with its steps in the model."""

    rate: Fraction = Fraction(1)
    """The value has this many steps for each input step."""
    lag: int = 0
    """The stream produces this many warm-up steps before the model's first step.

    A negative lag means that the stream omits that many leading zeros of the model's padding.
    """
    shortfall: int = 0
    """The model's value has this many steps fewer than `rate` times the input's length."""
    history: Fraction = Fraction(0)
    """The windows that lead to the value look back on this many input steps."""
    boundary_op: Node | None = None
    """This is the first op whose padding or initial state ties the value to the signal's ends."""

    @property
    def delay(self) -> int:
        """Return how many of the model's last steps the stream has not yet produced."""
        return self.lag - self.shortfall

    def delayed(self, steps: int) -> "Timing":
        """Return the timing behind a delay line of this many steps."""
        return replace(self, lag=self.lag + steps, history=self.history + steps / self.rate)

    def with_boundary_op(self, node: Node) -> "Timing":
        """Record `node` as the boundary op, unless there is an earlier one."""
        return replace(self, boundary_op=self.boundary_op or node)

    def scaled(self, factor: Fraction) -> "Timing":
        """Return the timing after the number of steps is multiplied by `factor`."""
        lag, shortfall = int(self.lag * factor), -((-self.shortfall * factor) // 1)
        return replace(self, rate=self.rate * factor, lag=lag, shortfall=shortfall)


@dataclass(frozen=True)
class PerStep:
    """The value is a sequence, with one entry for each step along `axis`."""

    axis: int
    merged_from: Value | None = None
    """If this is set, a reshape of that value merged its batch and time axes into one."""
    timing: Timing = field(default=Timing(), compare=False)

    @property
    def axes(self) -> tuple[int]:
        return (self.axis,)


@dataclass(frozen=True)
class Pairs:
    """The value has an entry for each pair of steps, as attention's scores do."""

    axes: tuple[int, int]
    """These are its two time axes, the lower one first."""
    timing: Timing = field(compare=False)
    origin: Node = field(compare=False)
    """This op was the first to pair the steps."""


@dataclass(frozen=True)
class Summary:
    """The value summarizes the steps so far, and equals the model's after the last step."""

    slides: bool = False
    """If this is true, it equals the model's value for the latest window at any later step too."""
    history: Fraction = field(default=Fraction(0), compare=False)
    """The windows that lead to the value look back on this many input steps."""


@dataclass(frozen=True)
class NotStreamable:
    """The value cannot be computed chunk by chunk, because of `node`."""

    node: Node
    reason: str
    is_first_step: bool = False
    """If this is true, it depends on the first step alone, so any chunk can supply its shape."""


Dependence = PerStep | Pairs | Summary | NotStreamable


class NotStreamableError(Exception):
    """A rule raises this to refuse an op. The user's message is the op's name and this text."""

    def __init__(self, reason: str = "has no streaming rule") -> None:
        super().__init__(reason)


class FirstStepError(NotStreamableError):
    """A rule raises this for an op that selects the first step of the whole signal."""

    def __init__(self) -> None:
        super().__init__("takes the signal's first step")
