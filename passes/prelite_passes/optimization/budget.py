"""How much larger a file may become for the sake of speed."""

from collections.abc import Sequence

from prelite_passes.ir import Module, Node
from prelite_passes.ir.tfl import opcodes
from prelite_passes.tflite.summary import stored_bytes

_FRACTION, _LEAST_BYTES = 0.1, 128_000
_BYTES_OF_A_NODE = 150
"""About what an operator or a constant takes in the file's tables, with its tensor's name."""


class SizeBudget:
    """Tracks the file's growth, and limits it to a tenth or 128 kB, whichever is more."""

    def __init__(self, module: Module) -> None:
        size = _size([node for function in module.functions for node in function.body.nodes])
        self._left = max(_LEAST_BYTES, _FRACTION * size)

    def allows(self, removed: Sequence[Node], added: Sequence[Node]) -> bool:
        """Whether the file has room for this replacement. If so, its growth is charged."""
        if (growth := _size(added) - _size(removed)) > self._left:
            return False
        self._left -= growth
        return True


def _size(nodes: Sequence[Node]) -> int:
    listed = [node for node in nodes if node.op != opcodes.NO_VALUE]
    return sum(_BYTES_OF_A_NODE + sum(map(stored_bytes, node.outputs)) for node in listed)
