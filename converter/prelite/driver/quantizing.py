"""The quantize stage."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ai_edge_litert import schema_py_generated as schema

from prelite.common.calls import Call
from prelite.driver.options import Options
from prelite.driver.workspace import Progress
from prelite.quantization.calibration import calibrate
from prelite.quantization.integer import Calibrated
from prelite.quantization.kernels import NO_INT16_ON_MICRO
from prelite.quantization.recipe import Recipe
from prelite.quantization.search import LayerError, Search
from prelite.tflite import flatbuffer
from prelite.verification.candidate import Candidate
from prelite.verification.judge import Limits
from prelite.verification.streams import Chunker
from prelite_passes.errors import PreliteError
from prelite_passes.pipeline.base import nearest

_MOVERS = ("WHILE", "IF", "READ_VARIABLE", "ASSIGN_VARIABLE")


@dataclass(frozen=True)
class Quantized:
    model: schema.ModelT
    layers: Sequence[LayerError] = ()
    remedies: Sequence[str] = field(default_factory=tuple)
    float_share: float = 0
    """Of the weights."""


def quantize(
    model: schema.ModelT,
    options: Options,
    samples: Iterable[Sequence[Call]],
    trial: Sequence[Call],
    chunker: Chunker,
    progress: Progress,
) -> Quantized:
    """`samples` calibrate, and the calls of `trial` tell which layers to spare."""
    calibrated = None
    if options.is_calibrated:
        progress("calibrating")
        dtype = "int8" if options.quantize == "int8" else "int16"
        without = NO_INT16_ON_MICRO if (dtype, options.runtime) == ("int16", "micro") else ()
        calibrated = Calibrated(dtype, calibrate(model, samples), without=without)
    integers_only = options.keep_float == ("none",)
    recipe = Recipe(model, calibrated, options.io_type, integers_only)
    asked = {
        name
        for word in options.keep_float
        if word not in ("auto", "none")
        for name in _named(word, recipe)
    }
    file = Candidate(flatbuffer.serialize(model), chunker=chunker)
    search = Search(recipe, file, trial, Limits(options.tolerance, options.quantize), progress)
    spared, table = search.run(asked, may_spare="auto" in options.keep_float)
    recipe, result = search.recipe, search.recipe.build(spared)
    left = flatbuffer.count_float_ops(result).keys() - _MOVERS
    if integers_only and calibrated and left:
        message = f"these ops have no {options.quantize} kernel: {', '.join(sorted(left))}"
        raise PreliteError(message, hint="rewrite the model, or leave out --keep-float none")
    share = recipe.weights_in(spared & recipe.layers.keys()) / max(
        1, recipe.weights_in(recipe.layers)
    )
    return Quantized(result, table, search.remedies, share)


def _named(word: str, recipe: Recipe) -> list[str]:
    """A layer, or all that are inside a block of that name."""
    for suffix in "", r"_\d+":  # Keras 3 numbers each scope once more.
        pattern = re.compile(f"/{re.escape(word)}{suffix}/")
        if found := [name for name in recipe.layers if pattern.search(f"/{name}/")]:
            return found
    hint = nearest(word, recipe.layers) or f"the layers are: {', '.join(list(recipe.layers)[:20])}"
    raise PreliteError(f"--keep-float names no quantized layer: '{word}'", hint=hint)
