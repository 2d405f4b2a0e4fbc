"""The `--version` flag of both commands."""

import argparse
from typing import Any


def add_version(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # This import takes longer than all of --help.

        print(f"{parser.prog} {version('prelite')}")
        parser.exit()
