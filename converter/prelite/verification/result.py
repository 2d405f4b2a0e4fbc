"""What a verification found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from prelite.common.calls import Call
from prelite.verification.comparison import Comparison
from prelite_passes.errors import PreliteError


@dataclass(frozen=True)
class CheckedCall:
    signature: str
    input_shapes: dict[str, tuple[int, ...]]
    outputs: list[Comparison]


@dataclass(frozen=True)
class Verification:
    """`partial` means that nothing differed, but a wrong file might have passed too."""

    status: Literal["passed", "partial", "skipped", "failed"]
    reference: Literal["original", "prepared"] | None = None
    calls: Sequence[CheckedCall] = ()
    notes: Sequence[str] = ()

    @property
    def worst(self) -> Comparison | None:
        """The floating-point output that came nearest to its limit."""
        inexact = (out for call in self.calls for out in call.outputs if out.limit)
        return max(inexact, key=lambda out: out.excess, default=None)


class MismatchError(PreliteError):
    """The TFLite file does not compute what its source does."""

    verification = Verification("failed")
    """Every call, matching or not."""
    calls: Sequence[Call] = ()
    """From a fresh state up to the call that did worst."""
    output = ""
    """The one that did worst, unless the runtime refused the call."""

    def add_location(self, location: str) -> None:
        self.message = "; ".join(filter(None, [self.message, location]))
