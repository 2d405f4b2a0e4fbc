"""The SavedModel that a file is compared with, and the search for inputs that it accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from prelite.common.calls import Call, Outcome, Refusal
from prelite.verification.inputs import input_series
from prelite.verification.specs import InputSpec
from prelite.workers.tensorflow import reference
from prelite_passes.errors import PreliteError


@dataclass(frozen=True)
class Source:
    folder: Path
    tags: tuple[str, ...]
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For a signature that is not in `folder`, the equal one that is."""

    def run(self, calls: Sequence[Call], *, fresh: bool = True) -> list[Outcome]:
        """Unless `fresh`, carry on with the model, and the state, of the run before."""
        calls = [Call(self.aliases.get(c.signature, c.signature), c.inputs) for c in calls]
        return reference.run(self.folder, self.tags, calls, fresh=fresh)

    def search(self, signature: str, specs: Mapping[str, InputSpec]) -> tuple[list[Call], int]:
        """The series of calls that this model answers best, and how many more it rejected."""
        trials: list[list[tuple[Call, Outcome]]] = []
        patience = 3
        for pair in zip(input_series(specs), input_series(specs, gentle=True), strict=True):
            for series in pair:
                calls = [Call(signature, inputs) for inputs in series]
                trials.append(list(zip(calls, self.run(calls, fresh=False), strict=True)))
            trials = [best := max(trials, key=_merit)]
            # Other sizes can help with a refusal or an empty output, but not with an infinity.
            answered = [_has_values(outcome) for _, outcome in best]
            patience -= any(answered)  # Sizes grow fast, and a model that answers pays for them.
            if all(answered) or not patience:
                break
        accepted = [call for call, outcome in best if not isinstance(outcome, Refusal)]
        if not accepted and isinstance(refusal := best[0][1], Refusal):
            raise PreliteError(
                f"cannot verify: the source model rejects every generated input: {refusal.reason}",
                f"signature {signature}",
                hint="give shapes that it takes with --input-shape, or pass --no-verify",
            )
        return accepted, len(best) - len(accepted)


def is_telling(outcome: Outcome) -> bool:
    """Whether an answer is as good as any to compare with: not empty, and finite throughout."""
    if isinstance(outcome, Refusal) or not _has_values(outcome):
        return False
    return all(np.isfinite(out).all() for out in outcome.values() if out.dtype.kind in "fc")


def _has_values(outcome: Outcome) -> bool:
    return not isinstance(outcome, Refusal) and any(out.size for out in outcome.values())


def _merit(trial: Sequence[tuple[Call, Outcome]]) -> tuple[int, ...]:
    outcomes = [outcome for _, outcome in trial]
    refusals = sum(isinstance(outcome, Refusal) for outcome in outcomes)
    return -refusals, sum(map(_has_values, outcomes)), sum(map(is_telling, outcomes))
