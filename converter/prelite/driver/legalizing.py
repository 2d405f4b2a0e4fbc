"""The legalize stage, which runs on the float file and again on the quantized one."""

from prelite.driver.options import Options
from prelite_passes.ir import Module
from prelite_passes.pipeline import Context
from prelite_passes.tflite.legalize import Legalize


def legalize_floats(module: Module, options: Options, context: Context) -> None:
    """New tensors are easier to add before they need scales. What is left may still get a form."""
    Legalize(options.runtime).apply(module, context)


def legalize(module: Module, options: Options, context: Context) -> None:
    """Make the file one that the chosen runtime takes, or raise an error that says why not."""
    Legalize(options.runtime).rewrite(module, context)
