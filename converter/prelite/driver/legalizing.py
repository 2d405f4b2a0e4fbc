"""The legalize stage, which runs on the float file and again on the quantized one."""

from prelite.driver.options import Options
from prelite.quantization.layers import layers_of
from prelite_passes.errors import PreliteError, first_few
from prelite_passes.ir import Module
from prelite_passes.ir.tfl import opcodes
from prelite_passes.pipeline import Context
from prelite_passes.quantization.older_release import fit_to_release
from prelite_passes.targets import RuntimeTable
from prelite_passes.tflite.legalize import Legalize

_MOST_LAYERS_NAMED = 3


def legalize_floats(module: Module, options: Options, context: Context) -> None:
    """Legalize before quantizing, because new tensors are easier to add before they need scales.

    An op that is left is not an error yet, since `legalize` may still rewrite it.
    """
    Legalize(options.runtime).apply(module, context)
    if release := options.oldest_release:
        fit_to_release(module, context, release, options.quantize)


def legalize(module: Module, options: Options, context: Context) -> None:
    """Make the file one that the chosen runtime takes, or raise an error that says why not."""
    if release := options.oldest_release:
        Legalize(options.runtime).apply(module, context)
        fit_to_release(module, context, release)
    Legalize(options.runtime).rewrite(module, context)


def check_release(module: Module, options: Options) -> None:
    """Raise if the finished file has an op that the oldest runtime lacks."""
    if (release := options.oldest_release) and (found := _objections(module, release)):
        raise PreliteError("; ".join(found), hint="raise --oldest-runtime, or change those layers")


def _objections(module: Module, release: RuntimeTable) -> list[str]:
    layers: dict[str, dict[str, None]] = {}
    for name, nodes in layers_of(module).items():
        for objection in release.objections(node for node in nodes if node.op != opcodes.CUSTOM):
            layers.setdefault(objection, {})[f"'{name}'"] = None
    return [
        f"{objection}, in {first_few(list(names), _MOST_LAYERS_NAMED)}"
        for objection, names in layers.items()
    ]
