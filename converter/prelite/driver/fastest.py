"""`--recurrent fastest`: choosing each layer's form by the clock."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prelite.common.calls import Call
from prelite.runtimes.litert import LITERT
from prelite.workers.process import WorkerCrashError
from prelite_passes.errors import PreliteError
from prelite_passes.pipeline import Layer
from prelite_passes.recurrent.forms import EXACT_FORMS, Forms

FASTEST = "fastest"

# Measured at batch 1: from here on the loop beats the fused op by half or more.
_UNITS_FOR_A_LOOP = 96


@dataclass(frozen=True)
class Trial:
    content: bytes
    layers: Sequence[Layer]
    calls: Sequence[Call]
    """One for each signature."""


@dataclass(frozen=True)
class Timing:
    """One call of the whole model, with this layer in this form."""

    layer: str
    form: str
    microseconds: float


@dataclass(frozen=True)
class Choice:
    forms: dict[str, str]
    timings: Sequence[Timing]

    @property
    def recurrent(self) -> str:
        """The value of `recurrent` that makes this choice again."""
        return ";".join(f"{layer}={form}" if layer else form for layer, form in self.forms.items())

    @property
    def flags(self) -> list[str]:
        return [word for each in self.recurrent.split(";") for word in ("--recurrent", each)]


def asks_for_fastest(recurrent: str) -> bool:
    return any(entry.rpartition("=")[2] == FASTEST for entry in recurrent.split(";"))


def choose(recurrent: str, runtime: str, attempt: Callable[[str], Trial]) -> Choice:
    """Settle one layer after another. `attempt` converts the model with the given forms."""
    asked = Forms.parse(recurrent, also=(FASTEST,))
    entries = {"": asked.default, **asked.by_layer}
    forms = {name: "auto" if form == FASTEST else form for name, form in entries.items()}
    best = attempt(Choice(forms, ()).recurrent)
    timings = []
    layers = {
        each.name: each for each in best.layers if each.units and asked.of(each.name) == FASTEST
    }
    for name, layer in layers.items():
        trials: dict[str, Trial] = {layer.form: best}
        for form in (each for each in EXACT_FORMS if each != layer.form):
            try:
                trials[form] = attempt(Choice(forms | {name: form}, ()).recurrent)
            except WorkerCrashError:
                raise
            except PreliteError:  # The layer, the runtime or the converter cannot take this form.
                continue
        contents = [trial.content for trial in trials.values()]
        seconds = LITERT.call("timing.best_times", runtime, contents, best.calls)
        times = {form: time for form, time in zip(trials, seconds, strict=True) if time is not None}
        timings += [Timing(name, form, round(time * 1e6, 1)) for form, time in times.items()]
        forms[name] = min(times, key=times.__getitem__, default=layer.form)
        best = trials[forms[name]]
    return Choice(forms, timings)


def advice(layers: Sequence[Layer], recurrent: str) -> list[str]:
    forms = Forms.parse(recurrent)
    return [
        f"{layer.name}: at {layer.units} units a loop is often faster; try --recurrent fastest"
        for layer in layers
        if layer.form == "fused"
        and forms.of(layer.name) == "auto"
        and (layer.units or 0) >= _UNITS_FOR_A_LOOP
    ]
