"""This module excuses the differences that the source also shows between its own runs."""

from collections.abc import Mapping, Sequence
from itertools import product

from prelite.common.calls import tensors_of
from prelite.verification import replays
from prelite.verification.dataflow import Port
from prelite.verification.file_source import Reference
from prelite.verification.judge import Judge
from prelite.verification.plan import is_free_of_nan
from prelite.verification.running import Run


class Excuses:
    """Runs the source again with other seeds, with its last bits changed, and in float64."""

    def __init__(
        self, source: Reference, runs: Sequence[Run], judges: Mapping[Port, Judge]
    ) -> None:
        self._source = source
        self._runs = runs
        self._calls = [run.call for run in runs]
        self._judges = judges
        self.notes: list[str] = []
        """They say what was excused, and why."""
        self.is_partial = False
        """Whether calls were left out on which a wrong file might have differed."""

    def apply(self, *, is_generated: bool, is_quantized: bool) -> None:
        """Widen the failing judges' limits, or leave calls out, as far as replays justify."""
        if not (failing := [each for each in self._judges.values() if each.fails]):
            return
        for outcomes in replays.reseeded(self._source, self._calls):
            for judge in failing:
                judge.mark_random_calls([tensors_of(each) for each in outcomes])
            if not any(judge.fails for judge in failing):
                return
        if is_generated:
            self._leave_out_nan()
        if not is_quantized:
            self._excuse_rounding(self._failing())
            self._excuse_source_error(self._failing())

    def _failing(self) -> dict[Port, Judge]:
        return {key: judge for key, judge in self._judges.items() if judge.fails}

    def _excuse_rounding(self, judges: Mapping[Port, Judge]) -> None:
        """Excuse what changes in the last bits of the source's inputs and weights explain."""
        for pair in replays.perturbed(self._source, self._calls) if judges else ():
            for judge, (factor, outcomes) in product(judges.values(), pair):
                judge.allow_for_rounding(factor, list(map(tensors_of, outcomes)))
            failing = [judge for judge in judges.values() if judge.fails]
            if not failing or any(judge.mostly_mismatched for judge in failing):
                break
        rankings = self._source.properties.dataflow.rankings
        self._leave_out_ties([judge for key, judge in judges.items() if key in rankings])
        self._note_excused(
            judges,
            "differs by no more than rounding explains: the source changes as much when its "
            "inputs and weights change in their last bits",
        )

    def _leave_out_ties(self, judges: Sequence[Judge]) -> None:
        """Excuse ranked outputs on the calls where scores tie. A few replays miss most orders."""
        tied = {
            number
            for judge in judges
            for number in judge.reordered_calls()
            if is_free_of_nan(self._runs[number].actual or {})
        }
        for judge in judges:
            judge.leave_out(tied & judge.failing_calls())

    def _excuse_source_error(self, judges: Mapping[Port, Judge]) -> None:
        """Excuse a file that is as close to a float64 run as the source is."""
        if judges and (outcomes := replays.in_float64(self._source, self._calls)):
            for judge in judges.values():
                judge.allow_for_source_error(list(map(tensors_of, outcomes)))
            why = "differs by the source's own rounding: the file is as close to a float64 run"
            self._note_excused(judges, why)

    def _note_excused(self, judges: Mapping[Port, Judge], why: str) -> None:
        excused = (key for key, judge in judges.items() if not judge.fails)
        self.notes += [f"{signature}: {output} {why}" for signature, output in excused]

    def _leave_out_nan(self) -> None:
        """Excuse an output that differs only on calls where the source gives NaN.

        An op's result is undefined outside its domain, and kernels differ there.
        """
        numbers = {n for n, run in enumerate(self._runs) if not is_free_of_nan(run.expected)}
        for (signature, output), judge in self._judges.items():
            if judge.fails and judge.failing_calls() <= numbers:
                judge.leave_out(numbers)
                self.is_partial = True
                note = f"{signature}: {output} differs on calls where the source gives NaN"
                self.notes.append(f"{note}; give real samples with --inputs")
