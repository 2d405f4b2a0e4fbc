"""The examples at the end of a command's `--help`."""

from collections.abc import Mapping


def examples_text(command: str, examples: Mapping[str, str]) -> str:
    """Format `examples`, which maps each purpose to the arguments that follow `command`."""
    lines = ["examples:"]
    for purpose, arguments in examples.items():
        lines += [f"  # {purpose}", f"  {command} {arguments}".replace("\n", "\n      ")]
    return "\n".join(lines)
