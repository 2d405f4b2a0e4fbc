"""How a value depends on the steps of a stream."""

from dataclasses import dataclass, field, replace
from fractions import Fraction

from prelite_passes.ir import Node, Value

LAST_STEP_IS_LATE = "needs the last step, which a window that looks ahead gives late"


@dataclass(frozen=True)
class Timing:
    """How a value's steps in the stream relate to its steps in the model."""

    rate: Fraction = Fraction(1)
    """Its steps for each of the input's."""
    lag: int = 0
    """The stream gives this many before the model's first. Below 0, it skips a padding's zeros."""
    shortfall: int = 0
    """The model gives this many fewer than `rate` says."""
    history: Fraction = Fraction(0)
    """The input steps that the windows on the way look back on."""
    boundary_op: Node | None = None
    """The first op that makes it depend on where the signal began."""

    @property
    def delay(self) -> int:
        """The model's last steps, which the stream has yet to give."""
        return self.lag - self.shortfall

    def delayed(self, steps: int) -> "Timing":
        return replace(self, lag=self.lag + steps, history=self.history + steps / self.rate)

    def with_boundary_op(self, node: Node) -> "Timing":
        return replace(self, boundary_op=self.boundary_op or node)

    def scaled(self, factor: Fraction) -> "Timing":
        lag, shortfall = int(self.lag * factor), -((-self.shortfall * factor) // 1)
        return replace(self, rate=self.rate * factor, lag=lag, shortfall=shortfall)


@dataclass(frozen=True)
class PerStep:
    """One entry for each step, along `axis`."""

    axis: int
    merged_from: Value | None = None
    """If set, axis 0 runs over both of this value's first axes, the batch and the time."""
    timing: Timing = field(default=Timing(), compare=False)


@dataclass(frozen=True)
class Summary:
    """A function of the steps so far, which is the model's own value once all have been given."""

    slides: bool = False
    """It is the model's value for the latest window, however long the stream."""
    history: Fraction = field(default=Fraction(0), compare=False)


@dataclass(frozen=True)
class NotStreamable:
    """It depends on steps in a way that pieces would change."""

    node: Node
    reason: str
    is_first_step: bool = False
    """It is made from the first step alone, so any piece gives its shape."""


Dependence = PerStep | Summary | NotStreamable


class NotStreamableError(Exception):
    """Its text follows the op's name in a refusal."""

    def __init__(self, reason: str = "is not known to treat each step by itself") -> None:
        super().__init__(reason)


class FirstStepError(NotStreamableError):
    def __init__(self) -> None:
        super().__init__("takes the signal's first step")
