"""The quantize stage."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prelite.common.calls import Call
from prelite.driver.options import Options
from prelite.driver.workspace import Progress
from prelite.formats.tflite.writer import write_tflite
from prelite.quantization.calibration import calibrate
from prelite.quantization.recipe import Recipe
from prelite.quantization.search import LayerError, Search
from prelite.verification.candidate import Candidate
from prelite.verification.dataflow import loops_among
from prelite.verification.deadlines import first_deadline
from prelite.verification.judge import Limits
from prelite.verification.streams import Chunker
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.tfl.opcodes import all_operators
from prelite_passes.pipeline import Context
from prelite_passes.pipeline.base import nearest
from prelite_passes.tflite.summary import count_float_ops

_ACTIVATION_TYPES = {"int8": "int8", "int16x8": "int16"}
_WITHOUT_ARITHMETIC = ("WHILE", "IF", "READ_VARIABLE", "ASSIGN_VARIABLE")
"""These ops pass floats through without computing on them, so `--keep-float none` allows them."""


@dataclass(frozen=True)
class Quantized:
    module: Module
    layers: Sequence[LayerError] = ()
    remedies: Sequence[str] = ()
    float_share: float = 0
    """The fraction of the weights that belong to layers which stay float."""


def quantize(
    module: Module,
    options: Options,
    samples: Iterable[Sequence[Call]] | None,
    trial: Sequence[Call],
    chunker: Chunker,
    context: Context,
    progress: Progress,
) -> Quantized:
    """`samples` set the ranges, and the calls in `trial` decide which layers stay float."""
    content, has_loop = write_tflite(module), bool(loops_among(all_operators(module)))
    file = Candidate(
        content, chunker=chunker, seconds=first_deadline(content, may_not_end=has_loop)
    )
    search = Search(file, trial, Limits(options.tolerance, options.quantize), progress)
    if (dtype := _ACTIVATION_TYPES.get(options.quantize or "")) and samples is not None:
        progress("calibrating")
        calibrate(module, samples, search.deadline)
    integers_only = options.keep_float == ("none",)
    recipe = Recipe(
        module,
        dtype,
        options.io_type,
        integers_only,
        options.table,
        weight_type="int4" if options.quantize == "int4" else "int8",
    )
    words = (word for word in options.keep_float if word not in ("auto", "none"))
    requested = {name for word in words for name in _layers_named(word, recipe)}
    found = search.run(recipe, requested, may_keep_more="auto" in options.keep_float)
    recipe, result = found.recipe, found.recipe.build(found.float_layers)
    float_ops = count_float_ops(result).keys() - _WITHOUT_ARITHMETIC
    if integers_only and dtype and float_ops:
        message = f"these ops have no {options.quantize} kernel: {', '.join(sorted(float_ops))}"
        raise PreliteError(message, hint="rewrite the model, or leave out --keep-float none")
    in_float = recipe.weight_bytes(found.float_layers & recipe.layers.keys())
    share = in_float / max(1, recipe.weight_bytes(recipe.layers))
    return Quantized(result, found.errors, found.remedies, share)


def _layers_named(word: str, recipe: Recipe) -> list[str]:
    """Return the layer of that name, or all the layers inside a block of that name."""
    for suffix in "", r"_\d+":  # Keras 3 appends a number to each scope's name.
        pattern = re.compile(f"/{re.escape(word)}{suffix}/")
        if found := [name for name in recipe.layers if pattern.search(f"/{name}/")]:
            return found
    hint = nearest(word, recipe.layers) or f"the layers are: {', '.join(list(recipe.layers)[:20])}"
    raise PreliteError(f"--keep-float names no quantized layer: '{word}'", hint=hint)
