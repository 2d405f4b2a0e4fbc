"""Renaming functions, wherever they are named."""

from collections.abc import Mapping
from typing import Any

from prelite_passes.ir.attributes import FunctionRef
from prelite_passes.ir.module import Library, Module
from prelite_passes.ir.traversal import walk


def rename_functions(module: Module, names: Mapping[str, str]) -> None:
    def renamed(value: Any) -> Any:
        if isinstance(value, FunctionRef):
            return FunctionRef(names.get(value.name, value.name), renamed(dict(value.attrs)))
        if isinstance(value, dict):
            return {key: renamed(inner) for key, inner in value.items()}
        return tuple(map(renamed, value)) if isinstance(value, tuple) else value

    for function in module.all_functions():
        for attrs in (function.attrs, *(node.attrs for node in walk(function))):
            for key in attrs.function_keys():
                if (new := renamed(old := attrs[key])) != old:
                    attrs[key] = new
    for function in module.functions:
        function.name = names.get(function.name, function.name)
    module.functions = Library(module.functions)
    module.gradients = {
        names.get(name, name): names.get(gradient, gradient)
        for name, gradient in module.gradients.items()
    }
