"""`--recurrent fastest`: choosing each layer's form by measuring its latency."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce

from prelite.common.calls import Call
from prelite.driver.attempts import Attempts, unfuse_if_unsupported
from prelite.driver.options import Options
from prelite.driver.tensorflow_attempt import TensorFlowAttempt
from prelite.runtimes.litert import timing
from prelite.verification.deadlines import first_deadline
from prelite.verification.inputs import candidate_sizes, series
from prelite.workers.process import WorkerCrashError
from prelite_passes.errors import PreliteError
from prelite_passes.pipeline import Layer
from prelite_passes.recurrent.forms import EXACT_FORMS, FASTEST, SHARED, Forms

# Measured at batch 1: with at least this many units, a loop beats the fused op by half or more.
_MIN_UNITS_FOR_LOOP = 96


@dataclass(frozen=True)
class Timing:
    """The latency of one call of the whole model, with this layer in this form."""

    layer: str
    form: str
    microseconds: float


@dataclass
class FormBenchmark:
    timings: list[Timing] = field(default_factory=list)

    def propose(self, attempt: TensorFlowAttempt) -> Options | None:
        """Choose the form of each layer in turn, then of each group that could share a loop."""
        requested = attempt.options.forms
        if FASTEST not in requested:
            return None
        best = _trial(attempt, requested.replaced(FASTEST, "auto"))
        names = list(dict.fromkeys(each.name for each in best.remarks.layers if each.units))
        names = [name for name in names if requested.of(name) == FASTEST]
        if sharing := [n.name for n in best.remarks.layers if n.shared_with and n.name in names]:
            best = _trial(attempt, _with_layers(best.options.forms, sharing, "loop"))
        forms = best.options.forms
        for name in names:
            form, best = self._fastest_form(attempt, best, [name], EXACT_FORMS)
            forms = forms.with_layer(name, form)
        may_share = len(names) > 1 and not attempt.options.quantize
        all_shared = _with_layers(forms, names, SHARED)
        for group in _shared_loop_groups(attempt, all_shared) if may_share else ():
            form, best = self._fastest_form(attempt, best, group, [SHARED])
            forms = _with_layers(forms, group, form) if form == SHARED else forms
        self.timings.sort(key=lambda timing: names.index(timing.layer))
        return replace(attempt.options, forms=forms)

    def _fastest_form(
        self,
        attempt: TensorFlowAttempt,
        best: TensorFlowAttempt,
        names: Sequence[str],
        candidates: Sequence[str],
    ) -> tuple[str, TensorFlowAttempt]:
        """Time `best` against each candidate form of the named layers, and return the fastest."""
        current = {each.name: each.form for each in best.remarks.layers}[names[0]]
        trials: dict[str, TensorFlowAttempt] = {current: best}
        for form in (each for each in candidates if each != current):
            with _skip_if_refused():
                trials[form] = _trial(attempt, _with_layers(best.options.forms, names, form))
        calls = [
            Call(name, series(specs, candidate_sizes(specs)[0], count=1)[0])
            for name, specs in best.prepared.distinct_signatures.items()
        ]
        contents = [trial.content for trial in trials.values()]
        limit = first_deadline(best.content, may_not_end=False)
        seconds = timing.best_times(attempt.options.runtime, contents, calls, limit)
        times = {form: t for form, t in zip(trials, seconds, strict=True) if t is not None}
        self.timings += [
            Timing(name, form, round(time * 1e6, 1))
            for name in names
            for form, time in times.items()
            if form in candidates
        ]
        fastest = min(times, key=times.__getitem__, default=current)
        return fastest, trials[fastest]


def _with_layers(forms: Forms, names: Sequence[str], form: str) -> Forms:
    return reduce(lambda updated, name: updated.with_layer(name, form), names, forms)


def _shared_loop_groups(attempt: TensorFlowAttempt, forms: Forms) -> list[list[str]]:
    """Return, for each shared loop under these forms, the names of its layers."""
    trial = TensorFlowAttempt(attempt.workspace, replace(attempt.options, forms=forms))
    _ = trial.prepared
    layers = (each for each in trial.remarks.layers if each.form == SHARED)
    return list(map(list, dict.fromkeys(tuple(sorted({n.name, *n.shared_with})) for n in layers)))


@contextmanager
def _skip_if_refused() -> Iterator[None]:
    """Skip a form that the layer, the runtime or the converter refuses."""
    try:
        yield
    except WorkerCrashError:
        raise
    except PreliteError:
        pass


def _trial(attempt: TensorFlowAttempt, forms: Forms) -> TensorFlowAttempt:
    attempts = Attempts(attempt.with_options(replace(attempt.options, forms=forms)))
    trial = attempts.first_accepted([unfuse_if_unsupported])
    _ = trial.content
    return trial


def advice(layers: Sequence[Layer], forms: Forms) -> list[str]:
    return [
        f"{layer.name}: at {layer.units} units a loop is often faster; try --recurrent fastest"
        for layer in layers
        if layer.form == "fused"
        and forms.of(layer.name) == "auto"
        and (layer.units or 0) >= _MIN_UNITS_FOR_LOOP
    ]
