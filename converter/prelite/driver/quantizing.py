"""The quantize stage."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from prelite.common.calls import Call, SampleKey
from prelite.driver.options import Options
from prelite.driver.workspace import Progress
from prelite.formats.tflite.writer import write_tflite
from prelite.quantization.calibration import calibrate
from prelite.quantization.error_meter import ErrorMeter
from prelite.quantization.recipe import Recipe
from prelite.quantization.refusals import refuse_float_conditions, refuse_float_ops
from prelite.quantization.search import LayerError, Search
from prelite.verification.candidate import Candidate
from prelite.verification.dataflow import loops_among
from prelite.verification.deadlines import first_deadline
from prelite.verification.judge import Limits
from prelite.verification.streams import Chunker
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.clone import clone_module
from prelite_passes.ir.tfl.opcodes import all_operators
from prelite_passes.pipeline import Context
from prelite_passes.pipeline.base import nearest
from prelite_passes.quantization.integers_only import LowerForIntegers, PlanIntegers
from prelite_passes.quantization.loop_conditions import keep_conditions_in_float
from prelite_passes.quantization.masks import soften_masks
from prelite_passes.quantization.modes import CALIBRATED_MODES
from prelite_passes.quantization.ranges import drop_ranges


@dataclass(frozen=True)
class Quantized:
    module: Module
    layers: Sequence[LayerError] = ()
    remedies: Sequence[str] = ()
    held_out: frozenset[SampleKey] | None = None
    float_file: Candidate | None = None


@dataclass(frozen=True)
class Tuning:
    """The calls by which the quantizer chooses remedies and the layers to spare."""

    calls: Mapping[str, Sequence[Call]]
    held_out: frozenset[SampleKey] | None = None
    sets_ranges: bool = False
    """Whether they are calibration data."""
    is_generated: bool = False


def quantize(
    module: Module,
    options: Options,
    tuning: Tuning,
    chunker: Chunker,
    context: Context,
    progress: Progress,
    optimize: Callable[[Module], object],
) -> Quantized:
    recipes = _Recipes(module, options, context)
    content, has_loop = write_tflite(module), bool(loops_among(all_operators(module)))
    seconds = first_deadline(content, may_not_end=has_loop)
    file = Candidate(content, chunker=chunker, seconds=seconds, held_out=tuning.held_out)
    meter = ErrorMeter(
        file.in_blocks(options.quantize),
        tuning.calls,
        Limits(options.tolerance, options.quantize),
        optimize,
        is_generated=tuning.is_generated,
    )
    is_calibrated = options.is_calibrated and tuning.sets_ranges
    if meter.refusal and (is_calibrated or not meter.refusal.lacks_kernel):
        hint = "--quantize dynamic needs no run" if meter.refusal.lacks_kernel else ""
        message = f"cannot quantize, as the float file does not run: {meter.refusal.reason}"
        raise PreliteError(message, hint=hint)

    def calibrated_on(calls: Iterable[Call]) -> Recipe:
        progress("calibrating")
        calibrate(module, (chunker.split([call]) for call in calls), meter.deadline)
        return recipes.current()

    if is_calibrated:
        drop_ranges(module)
        every = (call for calls in tuning.calls.values() for call in calls)
        recipe = calibrated_on(call for call in every if call.key not in (tuning.held_out or ()))
    else:
        recipe = recipes.current()
    found = Search(meter, progress, may_use_hybrids=_may_use_hybrids(options)).run(
        recipe,
        may_keep_more="auto" in options.keep_float,
        with_wider_ranges=calibrated_on if is_calibrated else None,
    )
    result = found.recipe.build(found.float_layers)
    if recipe.integers_only and recipe.activation_type:
        refuse_float_ops(result, options.quantize)
    held_out = None if tuning.held_out is None else found.held_out
    # Only a stream is compared with its float file again, and that of a large model fills memory.
    float_file = file if file.is_stream else None
    return Quantized(result, found.errors, found.remedies, held_out, float_file)


def _may_use_hybrids(options: Options) -> bool:
    """They are fast in XNNPACK alone, and an older release may lack their kernels."""
    return options.quantize == "int8" and options.table.has_xnnpack and not options.oldest_release


class _Recipes:
    """Prepares the float module for its mode, and makes a recipe whenever its ranges change."""

    def __init__(self, module: Module, options: Options, context: Context) -> None:
        self._module = module
        self._options = options
        self._context = context
        self._dtype = CALIBRATED_MODES.get(options.quantize or "")
        self._integers_only = options.keep_float == ("none",)
        if not self._dtype:
            keep_conditions_in_float(module)
        elif self._integers_only:
            refuse_float_conditions(module)
            LowerForIntegers(self._dtype, options.runtime).rewrite(module, context)

    def current(self) -> Recipe:
        module, options = self._module, self._options
        if self._dtype:
            module, _ = clone_module(module)  # Both steps depend on the ranges, and change them.
            if self._integers_only:
                PlanIntegers(self._dtype, options.runtime).rewrite(module, self._context)
            else:
                soften_masks(module, self._dtype)
        weight_type = "int4" if options.quantize == "int4" else "int8"
        recipe = Recipe(
            module,
            self._dtype,
            options.io_type,
            self._integers_only,
            options.table,
            weight_type=weight_type,
        )
        words = (word for word in options.keep_float if word not in ("auto", "none"))
        named = frozenset(name for word in words for name in _layers_named(word, recipe))
        return replace(recipe, kept_float=named) if named else recipe


def _layers_named(word: str, recipe: Recipe) -> list[str]:
    """Return the layer of that name, or all the layers inside a block of that name."""
    for suffix in "", r"_\d+":  # Keras 3 appends a number to each scope's name.
        pattern = re.compile(f"/{re.escape(word)}{suffix}/")
        if found := [name for name in recipe.layers if pattern.search(f"/{name}/")]:
            return found
    hint = nearest(word, recipe.layers) or f"the layers are: {', '.join(list(recipe.layers)[:20])}"
    raise PreliteError(f"--keep-float names no quantized layer: '{word}'", hint=hint)
