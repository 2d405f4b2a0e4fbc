"""Dropping the functions that nothing reaches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prelite_passes.analysis.interfaces import (
    awaits_selection,
    implemented_api,
    is_implementation,
    kind_of,
)
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Function, Module
from prelite_passes.ir.calls import named_functions, references, runs_functions
from prelite_passes.pipeline import Context, Pass


@dataclass(frozen=True)
class TrimLibrary(Pass):
    """Drop the functions that nothing reaches.

    It starts from the graph, from public MLIR functions and from a SavedModel's object graph. It
    follows every attribute that names a function, the gradient table, forward and backward
    partners, and the twins of each call that has not been through `select-implementation`.
    """

    name = "trim-library"

    def run(self, module: Module, context: Context) -> None:
        roots = [module.graph, *(function for function in module.functions if function.public)]
        for function in module.functions.except_for(reachable_from(module, roots)):
            module.functions.remove(function)
            module.gradients.pop(function.name, None)
            context.remarks.count("functions dropped")


def reachable_from(module: Module, roots: Iterable[Function]) -> set[str]:
    """The names of the library's functions that the roots are or reach."""
    families = defaultdict(list)
    for function in module.functions:
        if is_implementation(function):
            families[implemented_api(function), kind_of(function)].append(function.name)

    def edges(function: Function) -> Iterator[str]:
        undecided = set()
        for node, name in references(function):
            yield name
            callee = module.functions.get(name)
            if callee is None and runs_functions(node):
                raise PreliteError(f"undefined function '{name}'", function.where(node))
            if callee and runs_functions(node) and awaits_selection(node, callee):
                undecided.add((implemented_api(callee), kind_of(callee)))
        for family in undecided:
            yield from families[family]
        yield from named_functions(function.attrs)
        yield module.gradients.get(function.name, "")
        for key in ("forward_function_name", "backward_function_name"):
            if isinstance(partner := function.attrs.get(key), str):
                yield partner

    pending = list(roots)
    found = {function.name for function in pending if function.name}
    while pending:
        for name in edges(pending.pop()):
            if name not in found and name in module.functions:
                found.add(name)
                pending.append(module.functions[name])
    return found
