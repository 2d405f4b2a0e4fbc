"""How far passes that copy code may let a module grow."""

from prelite_passes.ir import Module, walk

MIN_GROWTH_LIMIT = 250_000
GROWTH_FACTOR = 20


def growth_limit(module: Module) -> int:
    """The number of nodes that one pass may add."""
    size = sum(len(walk(function)) for function in module.all_functions())
    return max(MIN_GROWTH_LIMIT, GROWTH_FACTOR * size)
