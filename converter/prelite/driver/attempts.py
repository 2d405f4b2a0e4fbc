"""The loop of attempts. A proposer looks at one attempt, and may ask for another."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from prelite.driver.attempt import Attempt
from prelite.driver.options import Options
from prelite.driver.restrictions import fusion_objection
from prelite.driver.workspace import Workspace

Proposer = Callable[[Attempt], Options | None]


class Attempts:
    def __init__(self, workspace: Workspace, options: Options) -> None:
        self.latest = Attempt(workspace, options)

    def settle(self, proposers: Sequence[Proposer]) -> Attempt:
        """The first attempt that every proposer accepts. They are asked in order."""
        while options := next(filter(None, (each(self.latest) for each in proposers)), None):
            self.latest = Attempt(self.latest.workspace, options)
        return self.latest


def unfuse_if_objected(attempt: Attempt) -> Options | None:
    reason = fusion_objection(attempt.options, attempt.prepared.manifest)
    is_new = reason and not attempt.options.no_fusion
    return replace(attempt.options, no_fusion=reason) if is_new else None
