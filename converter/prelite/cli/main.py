"""The `prelite` command."""

import argparse
from collections.abc import Sequence

from prelite.cli import convert, finish, inspect, prepare, verify
from prelite.cli.common import run_command
from prelite.cli.version import add_version

_COMMANDS = {
    "convert": convert,
    "prepare": prepare,
    "finish": finish,
    "verify": verify,
    "inspect": inspect,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="prelite", description="Convert TensorFlow models to TFLite, and check the result."
    )
    add_version(parser)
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
