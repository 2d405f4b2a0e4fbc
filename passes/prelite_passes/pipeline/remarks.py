"""What passes tell the user: what they did, and why they declined."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

Form = Literal["fused", "loop", "split", "shared", "unrolled"]
Severity = Literal["remark", "warning"]


@dataclass(frozen=True)
class Remark:
    severity: Severity
    source: str
    message: str
    where: str = ""

    def __str__(self) -> str:
        place = f"{self.where}: " if self.where else ""
        return f"{place}{self.severity}: {self.message}"


@dataclass(frozen=True)
class Layer:
    """The form in which a recurrent layer was written, and why a better one was not possible."""

    name: str
    cell: str
    form: Form
    units: int | None = None
    steps: int | None = None
    reason: str = ""
    shared_with: tuple[str, ...] = ()
    """The other layers in its loop."""


@dataclass
class Remarks:
    entries: list[Remark] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    layers: list[Layer] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)
    """For each op that a rule declined to rewrite, the reason."""
    rewrites: Counter[str] = field(default_factory=Counter)
    """How often each rewrite for speed was applied."""
    source: str = ""
    """The pass that is running."""
    _seen: set[Remark] = field(default_factory=set, repr=False)

    def remark(self, message: str, where: str = "") -> None:
        self._add(Remark("remark", self.source, message, where))

    def warn(self, message: str, where: str = "") -> None:
        self._add(Remark("warning", self.source, message, where))

    def count(self, what: str, amount: int = 1) -> None:
        if amount:
            self.counts[what] += amount

    def _add(self, remark: Remark) -> None:
        if remark not in self._seen:
            self._seen.add(remark)
            self.entries.append(remark)
