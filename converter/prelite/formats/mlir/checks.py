"""Faults in a module that MLIR's syntax lets through."""

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.calls import CallGraph, callee_name, check_call, references


def check_calls(module: Module) -> None:
    """Check each call against its callee, as TensorFlow's verifier accepts wrong results."""
    for function in module.all_functions():
        for node, name in references(function):
            if name == callee_name(node) and (callee := module.functions.get(name)):
                check_call(function, node, callee)


def check_safe_for_tensorflow(module: Module, action: str) -> None:
    """Refuse what TensorFlow's MLIR code would crash on."""
    recursive = CallGraph(module).recursive
    for function in module.all_functions():
        for node, name in references(function):
            callee = module.functions.get(name)
            if callee and (callee.is_declaration or {name, function.name} <= recursive):
                fault = "has no body" if callee.is_declaration else "is recursive"
                raise PreliteError(
                    f"TensorFlow cannot {action}: '{name}' {fault}", function.where(node)
                )
