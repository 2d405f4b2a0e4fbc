"""The `prelite` command."""

import argparse
from collections.abc import Sequence

from prelite.cli import convert, finish, inspect, prepare, verify
from prelite.cli.common import run_command
from prelite.cli.examples import examples_text
from prelite.cli.version import add_version

_COMMANDS = {
    "convert": convert,
    "inspect": inspect,
    "verify": verify,
    "prepare": prepare,
    "finish": finish,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prelite",
        description="Convert TensorFlow models to TFLite, and check the result.",
        epilog="`prelite COMMAND --help` shows a command's flags and examples. "
        "`prelite-opt` runs single passes.",
    )
    add_version(parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            usage=f"%(prog)s {module.USAGE}",
            description=module.__doc__,
            epilog=examples_text(f"prelite {name}", module.EXAMPLES),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.add_argument(
            "-v", "--verbose", action="store_true", help="show every remark and TensorFlow's log"
        )
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = build_parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    return run_command(lambda: arguments.run(arguments), verbose=arguments.verbose)
