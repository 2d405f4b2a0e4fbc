"""This module names the float64 arithmetic whose narrowing the verifier's calls may not expose."""

from dataclasses import dataclass

from prelite_passes.analysis.inference import Analysis
from prelite_passes.analysis.narrowing import inexact_integer_steps, is_narrowed


@dataclass(frozen=True)
class Narrowing:
    """What the source computes in float64, and the file in float32."""

    inputs: tuple[str, ...] = ()
    """The inputs of which the source uses more digits than float32 holds."""
    steps: tuple[str, ...] = ()
    """The nodes that round or compare integer arithmetic, and that have no exact form."""

    @staticmethod
    def of(analysis: Analysis) -> "Narrowing":
        ports = [
            pair for each in analysis.module.signatures.values() for pair in each.inputs.items()
        ]
        inputs = dict.fromkeys(name for name, value in ports if is_narrowed(analysis, value))
        steps = (f"{node.op} '{node.name}'" for node in inexact_integer_steps(analysis))
        return Narrowing(tuple(inputs), tuple(steps))

    def notes(self, *, has_samples: bool) -> list[str]:
        """Return the reasons why the status can be no better than `partial`."""
        notes = [
            f"the model computes with the input '{name}' in float64 and the file in float32, which "
            "keeps 7 digits; give real samples with --inputs"
            for name in (() if has_samples else self.inputs)
        ]
        if self.steps:
            others = f" and {len(self.steps) - 1} more" if self.steps[1:] else ""
            notes.append(
                "integer arithmetic in float64 has no exact form here, and in float32 it may round "
                f"or compare the other way, at {self.steps[0]}{others}; write it with integer ops"
            )
        return notes
