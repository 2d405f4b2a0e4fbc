"""Giving each node its own copy of the functions that it runs, so that a pass can adapt them."""

from collections import Counter

from prelite_passes.analysis.flow import entry_functions, invocations, live_nodes
from prelite_passes.analysis.interfaces import awaits_selection
from prelite_passes.ir import FunctionRef, Module
from prelite_passes.ir.calls import CallGraph, references
from prelite_passes.ir.clone import clone_function
from prelite_passes.rewrite.growth import FUNCTION_WEIGHT, Growth


def unshare_functions(module: Module) -> None:
    """Copy the shared functions. Recursive ones stay shared, as do all past the growth limit."""
    graph = CallGraph(module)
    counts = Counter(name for callees in graph.callees.values() for name in callees)
    growth = Growth(module)
    pending = entry_functions(module)
    seen = set(pending)
    for function in pending:
        for node in live_nodes(module, function):
            for key in node.attrs.function_keys() if invocations(module, node) else ():
                value = node.attrs[key]
                targets = list(value) if isinstance(value, tuple) else [value]
                for position, target in enumerate(targets):
                    if not isinstance(target, FunctionRef) or target.name not in module.functions:
                        continue
                    callee = module.functions[target.name]
                    is_signature = function is module.graph and bool(module.signatures)
                    shared = counts[callee.name] > 1 or (callee.public and not is_signature)
                    fixed = callee.name in graph.recursive or awaits_selection(node, callee)
                    if (
                        shared
                        and not fixed
                        and growth.allows(len(callee.body.nodes) + FUNCTION_WEIGHT)
                    ):
                        counts[callee.name] -= 1
                        name = module.functions.fresh_name(callee.name)
                        callee = module.functions.add(clone_function(callee, name))
                        counts.update([name, *(inner for _, inner in references(callee))])
                        targets[position] = FunctionRef(name, target.attrs)
                        node.attrs[key] = tuple(targets) if isinstance(value, tuple) else targets[0]
                    if callee not in seen:
                        seen.add(callee)
                        pending.append(callee)
