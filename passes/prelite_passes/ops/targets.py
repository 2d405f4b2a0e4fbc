"""What a file is made for."""

from dataclasses import dataclass
from typing import Literal

Runtime = Literal["interpreter", "compiled", "micro"]


@dataclass(frozen=True)
class Target:
    runtime: str = "interpreter"
    integers: bool = False
    """Activations will be quantized, so a rule should not spend ops on a float's last bits."""


DEFAULT_TARGET = Target()
