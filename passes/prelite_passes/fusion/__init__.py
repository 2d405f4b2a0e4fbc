"""Joining two functions into one, and the tf.data passes that are built on that."""

from prelite_passes.fusion.fuse import Fusion, Side, Strategy
from prelite_passes.fusion.signatures import can_compose, has_same_signature
from prelite_passes.fusion.strategies import (
    combine,
    compose,
    fuse_functions,
    lazy_conjunction,
    same_input,
)

__all__ = [
    "Fusion",
    "Side",
    "Strategy",
    "can_compose",
    "combine",
    "compose",
    "fuse_functions",
    "has_same_signature",
    "lazy_conjunction",
    "same_input",
]
