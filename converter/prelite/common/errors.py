"""Errors that carry more than a message from a worker to the driver."""

from collections.abc import Sequence
from typing import NamedTuple

from prelite_passes.errors import PreliteError


class MissingOp(NamedTuple):
    op: str
    node: str
    in_flex: bool


class MissingOpsError(PreliteError):
    ops: Sequence[MissingOp] = ()


class ConverterFailedError(PreliteError):
    """A failure of the converter. Its message is the converter's reason alone, in MLIR's terms."""

    op = ""
    node = ""
