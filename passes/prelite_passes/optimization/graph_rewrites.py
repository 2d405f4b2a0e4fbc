"""A rewrite that looks at more of a function than a rule's pattern can."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType

from prelite_passes.ir import Module
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.pipeline import Context
from prelite_passes.targets import Target

Rewrite = Callable[[Module, Context, Target, SizeBudget], int]
"""It changes the module in place, and returns in how many places."""


@dataclass(frozen=True)
class GraphRewrite:
    function: Rewrite
    because: str

    @property
    def name(self) -> str:
        return self.function.__name__


def rewrites_graph(*, because: str) -> Callable[[Rewrite], GraphRewrite]:
    return lambda function: GraphRewrite(function, because)


@cache
def graph_rewrites_in(package: ModuleType) -> list[GraphRewrite]:
    names = sorted(each.name for each in pkgutil.iter_modules(package.__path__))
    modules = (importlib.import_module(f"{package.__name__}.{name}") for name in names)
    found = (each for module in modules for each in vars(module).values())
    return list(dict.fromkeys(each for each in found if isinstance(each, GraphRewrite)))
