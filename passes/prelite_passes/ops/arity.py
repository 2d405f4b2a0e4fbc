"""Whether a function that spells out an op's operands fits a node from a file."""

import inspect
from collections.abc import Callable
from functools import cache


@cache
def takes(function: Callable[..., object], count: int) -> bool:
    """Whether the function can be called with this many positional arguments."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    is_variadic = any(each.kind == each.VAR_POSITIONAL for each in parameters)
    least = sum(each.default is each.empty for each in plain)
    return least <= count and (is_variadic or count <= len(plain))
