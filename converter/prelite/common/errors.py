"""Errors that carry more than a message from a worker to the driver."""

from collections.abc import Sequence
from typing import NamedTuple

from prelite_passes.errors import PreliteError


class MissingOp(NamedTuple):
    op: str
    where: str
    in_flex: bool


class MissingOpsError(PreliteError):
    ops: Sequence[MissingOp] = ()
