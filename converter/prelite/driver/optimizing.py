"""The optimize stage, and leaving out a rewrite with which the file fails its check."""

from collections.abc import Generator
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
    """Apply the rewrites for speed. This runs before the quantize stage, and again after it."""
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


def differ_only_in_rewrites(first: Options, second: Options) -> bool:
    return second == replace(
        first, optimize=second.optimize, skipped_rewrites=second.skipped_rewrites
    )


class RewriteSearch:
    """If an optimized file fails its check, this proposes to leave out all rewrites, then each."""

    def __init__(self) -> None:
        self.note = ""
        """What was left out and why, if anything was."""
        self._proposals = self._search()
        next(self._proposals)

    def propose(self, attempt: "Attempt") -> Options | None:
        return self._proposals.send(attempt)

    def _search(self) -> Generator[Options | None, "Attempt", None]:
        """Each `yield` answers an attempt, and receives the next one."""
        first = yield None
        while not ((failure := _failure_of(first)) and first.remarks.rewrites):
            first = yield None
        plain = replace(first.options, optimize=False)
        if not _failure_of((yield plain)):
            for name in first.remarks.rewrites:
                if not _failure_of((yield replace(first.options, skipped_rewrites=(name,)))):
                    how = f"without the rewrite {name}"
                    break
            else:
                how = "with --no-optimize"
                yield plain
            self.note = f"converted {how}, since otherwise {failure.message}"
        while True:
            yield None


def _failure_of(attempt: "Attempt") -> MismatchError | None:
    outcome = attempt.outcome if attempt.options.verify else None
    return outcome if isinstance(outcome, MismatchError) else None
