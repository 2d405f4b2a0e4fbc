"""These types hold the result of a verification."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from prelite.common.calls import Call
from prelite.verification.comparison import Comparison
from prelite_passes.errors import PreliteError


@dataclass(frozen=True)
class CheckedCall:
    """One call that both sides ran, with a comparison for each output."""

    signature: str
    input_shapes: dict[str, tuple[int, ...]]
    outputs: list[Comparison]


@dataclass(frozen=True)
class LostSamples:
    """The samples on which an output of a quantized file gives another answer altogether."""

    signature: str
    output: str
    samples: Sequence[int | None]
    """Their positions in the user's data. A generated call has none."""

    def __str__(self) -> str:
        first, *others = self.samples
        subject = "a call" if first is None else f"sample {first}"
        more = f", as do {len(others)} more" if others else ""
        return f"{subject} gets another answer altogether{more}"


@dataclass(frozen=True)
class Verification:
    """The result of verifying one file.

    The status `partial` means that nothing differed, but a wrong file might have passed too.
    """

    status: Literal["passed", "partial", "skipped", "failed"]
    reference: Literal["original", "prepared"] | None = None
    calls: Sequence[CheckedCall] = ()
    notes: Sequence[str] = ()
    lost: Sequence[LostSamples] = ()

    @property
    def worst(self) -> Comparison | None:
        """The floating-point comparison whose error is largest relative to its limit."""
        inexact = (out for call in self.calls for out in call.outputs if out.limit)
        return max(inexact, key=lambda out: out.excess, default=None)


class CannotVerifyError(PreliteError):
    """The file could not be compared with its source. It may well be right."""


class MismatchError(PreliteError):
    """The TFLite file does not compute what its source does."""

    verification = Verification("failed")
    """The comparisons of all calls, including those that match."""
    calls: Sequence[Call] = ()
    """The calls from a fresh state up to and including the worst one."""
    output = ""
    """The name of the worst output. It is empty if the runtime refused the call."""
    is_noise = False
    """Whether the output of a quantized file is too noisy, so that finer steps may help."""

    def add_location(self, location: str) -> None:
        self.message = "; ".join(filter(None, [self.message, location]))
