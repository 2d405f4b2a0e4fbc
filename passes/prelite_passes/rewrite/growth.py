"""How far passes that copy code may let a module grow."""

from prelite_passes.ir import Module, walk

MIN_GROWTH_LIMIT = 250_000
GROWTH_FACTOR = 20
FUNCTION_WEIGHT = 50
"""What a new function costs beyond its nodes, counted in nodes."""


class Growth:
    """The nodes that one pass may still add."""

    def __init__(self, module: Module) -> None:
        size = sum(len(walk(function)) for function in module.all_functions())
        self._left = limit = max(MIN_GROWTH_LIMIT, GROWTH_FACTOR * size)
        self.refusal = f"the module would grow by more than {limit:,} nodes"

    def allows(self, nodes: int) -> bool:
        """Count the nodes as added, if there is room for them."""
        if nodes > self._left:
            return False
        self._left -= nodes
        return True
