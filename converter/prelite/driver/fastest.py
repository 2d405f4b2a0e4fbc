"""`--recurrent fastest`: choosing each layer's form by the clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from prelite.common.calls import Call
from prelite.driver.attempt import Attempt
from prelite.driver.attempts import Attempts, unfuse_if_objected
from prelite.driver.options import Options
from prelite.runtimes.litert import timing
from prelite.verification.inputs import candidate_sizes, series
from prelite.workers.process import WorkerCrashError
from prelite_passes.errors import PreliteError
from prelite_passes.pipeline import Layer
from prelite_passes.recurrent.forms import EXACT_FORMS, FASTEST, Forms

# Measured at batch 1: from here on the loop beats the fused op by half or more.
_UNITS_FOR_A_LOOP = 96


@dataclass(frozen=True)
class Timing:
    """One call of the whole model, with this layer in this form."""

    layer: str
    form: str
    microseconds: float


@dataclass
class Race:
    timings: list[Timing] = field(default_factory=list)

    def propose(self, attempt: Attempt) -> Options | None:
        """Settle one layer after another."""
        asked = attempt.options.forms
        if FASTEST not in asked:
            return None
        forms = asked.replaced(FASTEST, "auto")
        best = _trial(attempt, forms)
        calls = [
            Call(name, series(specs, candidate_sizes(specs)[0], count=1)[0])
            for name, specs in best.prepared.own_signatures.items()
        ]
        for name, layer in {each.name: each for each in best.remarks.layers}.items():
            if not layer.units or asked.of(name) != FASTEST:
                continue
            trials: dict[str, Attempt] = {layer.form: best}
            for form in (each for each in EXACT_FORMS if each != layer.form):
                try:
                    trials[form] = _trial(attempt, forms.with_layer(name, form))
                except WorkerCrashError:
                    raise
                except PreliteError:  # The layer, the runtime or the converter refuses this form.
                    continue
            contents = [trial.content for trial in trials.values()]
            seconds = timing.best_times(attempt.options.runtime, contents, calls)
            times = {form: t for form, t in zip(trials, seconds, strict=True) if t is not None}
            self.timings += [Timing(name, form, round(t * 1e6, 1)) for form, t in times.items()]
            winner = min(times, key=times.__getitem__, default=layer.form)
            forms, best = forms.with_layer(name, winner), trials[winner]
        return replace(attempt.options, forms=forms)


def _trial(attempt: Attempt, forms: Forms) -> Attempt:
    attempts = Attempts(attempt.workspace, replace(attempt.options, forms=forms))
    trial = attempts.settle([unfuse_if_objected])
    _ = trial.content
    return trial


def advice(layers: Sequence[Layer], forms: Forms) -> list[str]:
    return [
        f"{layer.name}: at {layer.units} units a loop is often faster; try --recurrent fastest"
        for layer in layers
        if layer.form == "fused"
        and forms.of(layer.name) == "auto"
        and (layer.units or 0) >= _UNITS_FOR_A_LOOP
    ]
