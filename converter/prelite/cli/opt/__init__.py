"""`prelite-opt`: read a module, run passes on it, write it."""

import gc
import sys
from collections.abc import Sequence

from prelite.cli.opt.arguments import parse_arguments

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        gc.disable()  # The IR is many small objects that all live to the end.
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    # Imported late, so that --help does not load logging.
    from prelite.cli.common import run_command

    def command() -> int:
        if arguments.list_passes:
            from prelite.cli.opt.listing import pass_listing

            print(pass_listing())
            return 0
        from prelite.cli.opt.driver import run  # Imported late, so that --help loads no format.

        return run(arguments)

    status = run_command(command, verbose=arguments.verbose)
    if argv is None:
        gc.freeze()  # Otherwise Python would walk and free those objects one by one as it exits.
    return status
