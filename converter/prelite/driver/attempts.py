"""Retrying a conversion with other options."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from prelite.driver.attempt import Attempt
from prelite.driver.options import Options
from prelite.driver.restrictions import reason_against_fused_states
from prelite.driver.tensorflow_attempt import TensorFlowAttempt
from prelite.verification.result import Verification
from prelite_passes.recurrent.forms import AUTO, Forms

_Attempt = TypeVar("_Attempt", bound=Attempt)
Proposer = Callable[[_Attempt], Options | None]
"""A proposer returns the options for another attempt, or None if it accepts the given one."""


class Attempts(Generic[_Attempt]):
    def __init__(self, first: _Attempt) -> None:
        self.latest = first

    def first_accepted(self, proposers: Sequence[Proposer[_Attempt]]) -> _Attempt:
        """Return the first attempt that every proposer accepts. They are asked in order."""
        while options := next(filter(None, (each(self.latest) for each in proposers)), None):
            self.latest = self.latest.with_options(options)
        return self.latest


def unfuse_if_unsupported(attempt: TensorFlowAttempt) -> Options | None:
    """Propose to leave the LSTMs unfused, if the fused op cannot take their initial states."""
    reason = reason_against_fused_states(attempt.options, attempt.prepared.manifest)
    is_new = reason and not attempt.options.no_fusion
    return replace(attempt.options, no_fusion=reason) if is_new else None


class FallbackForms:
    """This proposes another exact form for the recurrent layers if verification fails."""

    def __init__(self) -> None:
        self._untried = ["loop", "unrolled"]
        self.first_failure: TensorFlowAttempt | None = None

    def propose(self, attempt: TensorFlowAttempt) -> Options | None:
        used = {layer.form for layer in attempt.remarks.layers if layer.units}
        may_change_form = attempt.workspace.options.forms == AUTO and not attempt.options.quantize
        if not (used and may_change_form) or isinstance(attempt.outcome, Verification):
            return None
        self.first_failure = self.first_failure or attempt
        self._untried = [form for form in self._untried if {form} != used]
        if not self._untried:
            return None
        return replace(attempt.options, forms=Forms(self._untried.pop(0)))
