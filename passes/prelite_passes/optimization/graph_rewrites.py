"""A rewrite that looks at more of a function than a rule's pattern can."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType

from prelite_passes.ir import Module
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.rule import modules_in
from prelite_passes.targets import Target

Rewrite = Callable[[Module, Context, Target, SizeBudget], int]
"""A function that changes the module in place, and returns the number of places that it changed."""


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
    found = (each for module in modules_in(package).values() for each in vars(module).values())
    return list(dict.fromkeys(each for each in found if isinstance(each, GraphRewrite)))
