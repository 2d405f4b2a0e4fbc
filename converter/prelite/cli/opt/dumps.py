"""`--mlir-print-ir-*`: the module around each pass."""

import argparse
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prelite.cli.common import plain
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.pipeline import Pass


class Dumps:
    """Prints the module around passes. `render` returns its text and that format's comment mark."""

    def __init__(
        self, arguments: argparse.Namespace, render: Callable[[Module], tuple[str, str]]
    ) -> None:
        self._render = render
        self._before = set(arguments.mlir_print_ir_before)
        self._after = set(arguments.mlir_print_ir_after)
        self._only_changes = arguments.mlir_print_ir_after_change
        self._only_failures = arguments.mlir_print_ir_after_failure
        self._before_all = arguments.mlir_print_ir_before_all
        self._after_all = (
            arguments.mlir_print_ir_after_all
            or self._only_failures
            or (self._only_changes and not self._after)
        )

    @property
    def is_on(self) -> bool:
        return bool(self._before or self._after or self._before_all or self._after_all)

    @contextmanager
    def __call__(self, step: Pass, module: Module) -> Iterator[None]:
        names = set(re.findall(r"[\w.-]+", str(step)))  # It may be nested, and have options.
        after = self._after_all or bool(names & self._after)
        kind = type(step).__name__
        if self._before_all or names & self._before:
            _show(f"Before {kind} ({step})", *self._text(module))
        old = self._text(module) if after and self._only_changes else None
        try:
            yield
        except Exception:
            if after:
                _show(f"After {kind} Failed ({step})", *self._text(module))
            raise
        if after and not self._only_failures and (new := self._text(module)) != old:
            _show(f"After {kind} ({step})", *new)

    def _text(self, module: Module) -> tuple[str, str]:
        try:
            return self._render(module)
        except PreliteError as error:  # It must not hide the error of the pass that broke it.
            return f"// cannot be printed: {error}\n", "//"


def _show(title: str, text: str, comment: str) -> None:
    # The banner starts with the split marker, so --split-input-file reads a log of dumps.
    lines = [f"{comment} -----// IR Dump {title} //----- //", *text.split("\n")]
    print("\n".join(line if line.isprintable() else plain(line) for line in lines), file=sys.stderr)
