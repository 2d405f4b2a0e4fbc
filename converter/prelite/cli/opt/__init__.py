"""`prelite-opt`: read a module, run passes on it, write it."""

import gc
import sys
from collections.abc import Sequence

from prelite.cli.common import run_command
from prelite.cli.opt.arguments import parse_arguments, pass_listing

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        gc.disable()  # The IR is many small objects that all live to the end.
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)

    def command() -> int:
        if arguments.list_passes:
            print(pass_listing())
            return 0
        from prelite.cli.opt.driver import run  # Here, so that --help loads no format.

        return run(arguments)

    return run_command(command, verbose=arguments.verbose)
