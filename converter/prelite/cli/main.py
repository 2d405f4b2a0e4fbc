"""The `prelite` command."""

import argparse
from collections.abc import Sequence
from typing import Any

from prelite.cli import convert, finish, inspect, prepare, verify
from prelite.cli.common import run_command

_COMMANDS = {
    "convert": convert,
    "prepare": prepare,
    "finish": finish,
    "verify": verify,
    "inspect": inspect,
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # It takes longer than all the rest of --help.

        print(f"prelite {version('prelite')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="prelite", description="Convert TensorFlow models to TFLite, and check the result."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument(
            "-v", "--verbose", action="store_true", help="show every remark and TensorFlow's log"
        )
        command.set_defaults(run=module.run)
    try:
        arguments = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    return run_command(lambda: arguments.run(arguments), verbose=arguments.verbose)
