"""The optimize stage, and leaving out a rewrite with which the file fails its check."""

from dataclasses import replace
from typing import TYPE_CHECKING

from prelite.driver.options import Options
from prelite.verification.result import MismatchError
from prelite_passes.ir import Module
from prelite_passes.optimization import arithmetic
from prelite_passes.optimization.optimize import PACKAGES, Optimize
from prelite_passes.pipeline import Context
from prelite_passes.tflite.summary import quantization_mode

if TYPE_CHECKING:
    from prelite.driver.attempt import Attempt


def optimize(
    module: Module, options: Options, context: Context, *, only_arithmetic: bool = False
) -> None:
    """It runs before the quantize stage, and again after it."""
    if not options.optimize:
        return
    mode = options.quantize or quantization_mode(module)
    ports = (
        value
        for each in module.functions
        if each.public
        for value in (*each.arguments, *each.body.results)
    )
    has_integer_ports = options.io_type != "float32" or any(v.type.quantization for v in ports)
    is_asked = options.keep_float == ("none",) or (mode == "int8" and has_integer_ports)
    skip = ";".join(options.skipped_rewrites)
    stage = Optimize(options.runtime, options.is_calibrated, is_asked or mode == "int16x8", skip)
    stage.apply(
        module, context, options.oldest_release, (arithmetic,) if only_arithmetic else PACKAGES
    )


class RewriteSearch:
    """If an optimized file fails its check, this proposes to leave out all rewrites, then each."""

    def __init__(self) -> None:
        self._failed: Attempt | None = None
        self._suspects: list[str] | None = None
        self._is_to_blame = False

    def propose(self, attempt: "Attempt") -> Options | None:
        has_failed = attempt.options.verify and isinstance(attempt.outcome, MismatchError)
        if self._failed is None:
            if not (has_failed and attempt.remarks.rewrites):
                return None
            self._failed = attempt
            return replace(attempt.options, optimize=False)
        options = self._failed.options
        if self._suspects is None:  # This is the attempt with no rewrites.
            self._is_to_blame = not has_failed
            self._suspects = [] if has_failed else list(self._failed.remarks.rewrites)
        elif not (has_failed and attempt.options.skipped_rewrites):
            return None
        if self._suspects:
            return replace(options, skipped_rewrites=(self._suspects.pop(0),))
        return replace(options, optimize=False) if attempt.options.skipped_rewrites else None

    def note_on(self, accepted: "Attempt") -> str:
        """Say what was left out and why, if anything was."""
        failure = self._failed.outcome if self._failed and self._is_to_blame else None
        if not isinstance(failure, MismatchError):
            return ""
        skipped = accepted.options.skipped_rewrites
        what = f"without the rewrite {skipped[0]}" if skipped else "with --no-optimize"
        return f"converted {what}, since otherwise {failure.message}"
