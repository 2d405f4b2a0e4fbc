"""The loop of attempts. A proposer looks at one attempt, and may ask for another."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from prelite.driver.options import Options
from prelite.driver.restrictions import fusion_objection
from prelite.driver.tensorflow_attempt import TensorFlowAttempt
from prelite.driver.workspace import Workspace
from prelite.verification.result import Verification
from prelite_passes.recurrent.forms import AUTO, Forms

Proposer = Callable[[TensorFlowAttempt], Options | None]


class Attempts:
    def __init__(self, workspace: Workspace, options: Options) -> None:
        self.latest = TensorFlowAttempt(workspace, options)

    def settle(self, proposers: Sequence[Proposer]) -> TensorFlowAttempt:
        """The first attempt that every proposer accepts. They are asked in order."""
        while options := next(filter(None, (each(self.latest) for each in proposers)), None):
            self.latest = TensorFlowAttempt(self.latest.workspace, options)
        return self.latest


def unfuse_if_objected(attempt: TensorFlowAttempt) -> Options | None:
    reason = fusion_objection(attempt.options, attempt.prepared.manifest)
    is_new = reason and not attempt.options.no_fusion
    return replace(attempt.options, no_fusion=reason) if is_new else None


class OtherForms:
    """Proposes another exact form for the recurrent layers of a file that fails its check."""

    def __init__(self) -> None:
        self._untried = ["loop", "unrolled"]
        self.first: TensorFlowAttempt | None = None
        """The attempt that failed first."""

    def propose(self, attempt: TensorFlowAttempt) -> Options | None:
        used = {layer.form for layer in attempt.remarks.layers if layer.units}
        is_free = attempt.workspace.options.forms == AUTO and not attempt.options.quantize
        if not (used and is_free) or isinstance(attempt.outcome, Verification):
            return None
        self.first = self.first or attempt
        self._untried = [form for form in self._untried if {form} != used]
        if not self._untried:
            return None
        return replace(attempt.options, forms=Forms(self._untried.pop(0)))
