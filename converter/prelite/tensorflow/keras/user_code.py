"""The user's own layers and functions, and the Lambda layers of a file that they trust."""

import base64
import dis
import importlib
import inspect
import marshal
import math
import runpy
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from prelite.tensorflow.export import summary
from prelite.tensorflow.keras.config import MODELS, Entry, layers_in, settings
from prelite_passes.errors import PreliteError

_FUNCTION = "PreliteFunction"
_NAMES = {"keras": "Keras 3", "tf_keras": "Keras 2"}
_HINT = "name a Python file or module that defines {} with --custom-objects"


def import_objects(source: str, keras: Any) -> dict[str, Any]:
    """The classes and functions of a Python file, or of a module."""
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise PreliteError("no such file", source)
    # As when Python runs a script, what lies beside it can be imported.
    sys.path.insert(0, folder := str(Path(source).absolute().parent if is_file else Path.cwd()))
    try:
        names = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {summary(error)}"
        hint = f"the code is given {_NAMES[keras.__name__]}, which wrote the model"
        message = f"cannot import the custom objects: {cause}"
        raise PreliteError(message, source, hint * ("keras" in cause.lower())) from None
    finally:
        sys.path.remove(folder)
    return {name: value for name, value in names.items() if callable(value)}


class UserCode:
    def __init__(self, keras: Any, objects: Mapping[str, Any], *, trust: bool) -> None:
        self.objects = dict(objects)
        self._keras = keras
        self._trust = trust

    def defines(self, entry: Entry) -> bool:
        """Whether the user's code defines the entry's class or function.

        It is also sought by the name that it was registered under, without its package.
        """
        kind = entry["config"] if entry["class_name"] == "function" else entry["class_name"]
        names = [each for each in (entry.get("registered_name"), kind) if isinstance(each, str)]
        found = (self.objects.get(n) or self.objects.get(n.rpartition(">")[2]) for n in names)
        if own := next(filter(None, found), None):
            self.objects |= (
                dict.fromkeys(names, own) if entry["class_name"] != "function" else {kind: own}
            )
        return own is not None

    def check_complete(self, config: Entry) -> None:
        """Refuse a model whose layers or activations neither Keras nor the user defines.

        The error names all that are missing.
        """
        missing = []
        for layer in (config, *layers_in(config)):
            if not self.defines(layer) and not self._is_built_in(layer):
                missing.append(layer["class_name"].rpartition(">")[2])
            for value in (v for k, v in settings(layer).items() if k.endswith("activation")):
                missing += self._missing_activation(value)
            self._check_same_keras(layer["class_name"])
        if names := list(dict.fromkeys(missing)):
            message = f"the model needs code of its author's: {', '.join(names)}"
            raise PreliteError(message, hint=_HINT.format("it" if len(names) == 1 else "them"))

    def replace_lambdas(self, config: Entry) -> None:
        """Replace each Lambda by a layer that gets its function from here.

        Keras can then stay in its safe mode.
        """
        functions: dict[str, Callable[..., Any]] = {}
        for layer in (each for each in layers_in(config) if each["class_name"] == "Lambda"):
            own = settings(layer)
            functions[own.get("name", "")] = self._function(own)
            kept = ("name", "dtype", "batch_input_shape", "batch_shape", "arguments")
            layer["config"] = {key: own[key] for key in kept if key in own}
            layer |= {"class_name": _FUNCTION, "registered_name": _FUNCTION}
            layer |= {"module": None} if "module" in layer else {}

        class Lambda(self._keras.layers.Lambda):  # type: ignore[misc, name-defined]
            @classmethod
            def from_config(cls, config: Any, *_: Any, **__: Any) -> Any:
                return cls(functions[config["name"]], **config)

        self.objects |= {_FUNCTION: Lambda} if functions else {}

    def _check_same_keras(self, name: str) -> None:
        """Refuse a user's class that derives from the other Keras, as one already imported may."""
        other = sys.modules.get("tf_keras" if self._keras.__name__ == "keras" else "keras")
        own = self.objects.get(name)
        if other and inspect.isclass(own) and issubclass(own, other.layers.Layer):
            wanted = self._keras.__name__
            message = f"the file is of {_NAMES[wanted]}, and {name} of {_NAMES[other.__name__]}"
            raise PreliteError(message, hint=f"derive the class from {wanted}.layers.Layer")

    def _is_built_in(self, layer: Entry) -> bool:
        kind, module = layer["class_name"], layer.get("module")
        if kind in MODELS or kind == "Lambda" or str(module).split(".")[0] in ("keras", "tf_keras"):
            return True
        if self._keras.__name__ == "keras":
            known = vars(importlib.import_module("keras.src.layers"))
        else:
            registry = importlib.import_module("tf_keras.src.layers.serialization")
            registry.populate_deserializable_objects()
            known = registry.LOCAL.ALL_OBJECTS
        return kind in known or self._keras.utils.get_registered_object(kind) is not None

    def _missing_activation(self, value: Any) -> list[str]:
        if isinstance(value, dict) and value.get("class_name") == "function":
            is_known = self.defines(value) or str(value.get("module")).startswith(
                ("keras", "tensorflow")
            )
            value = None if is_known else value.get("config")
        if not isinstance(value, str) or value in self.objects:
            return []
        try:
            self._keras.activations.get(value)
        except (ValueError, TypeError):
            return [value]
        return []

    def _function(self, own: dict[str, Any]) -> Any:
        name, saved = own.get("name", ""), own.get("function")
        instead = f"{_HINT.format(f'a function `{name}`')}, which replaces it"
        if own.get("mask") is not None:
            raise PreliteError(f"the Lambda '{name}' computes a mask, which is not supported")
        if inspect.isfunction(self.objects.get(name)):
            return self.objects[name]
        if isinstance(saved, dict) and saved.get("class_name") == "function":
            saved = saved.get("config")
        if isinstance(saved, str) and own.get("function_type") != "lambda":
            if saved not in self.objects:
                message = f"the Lambda '{name}' calls {saved}, which the file does not hold"
                raise PreliteError(message, hint=_HINT.format("it"))
            return self.objects[saved]
        if not self._trust:
            raise PreliteError(
                f"the model holds code (Lambda '{name}'), and nothing from a file is run",
                hint=f"pass --trust if you know where the model came from, or {instead}",
            )
        code, defaults, closure = _parts(saved)
        if (compiled := _unmarshalled(code)) is None:
            version = "{}.{}".format(*sys.version_info)
            message = f"the Lambda '{name}' was compiled by another Python than this one, {version}"
            raise PreliteError(message, hint=instead)
        keras = self._keras
        scope = {"tf": tf, "np": np, "math": math, "keras": keras, "K": keras.backend}
        scope |= {"tensorflow": tf, "backend": keras.backend, "ops": getattr(keras, "ops", None)}
        cells = tuple(map(types.CellType, closure or ()))
        return types.FunctionType(
            compiled, scope | self.objects, name, tuple(defaults or ()), cells
        )


def _parts(saved: Any) -> list[Any]:
    """The code, the defaults and the closure, which each version of Keras wraps in its own way."""
    while isinstance(saved, dict) and "code" not in saved:
        saved = next((saved[key] for key in ("items", "value", "config") if key in saved), None)
    if isinstance(saved, dict):
        saved = [saved["code"], saved.get("defaults"), saved.get("closure")]
    parts = saved if isinstance(saved, list) else [saved, None, None]
    return [parts[0], *(_untupled(each) for each in parts[1:])]


def _untupled(value: Any) -> Any:
    if isinstance(value, dict) and value.get("class_name") == "__tuple__":
        return value.get("items", settings(value).get("value"))
    return value


def _unmarshalled(text: Any) -> types.CodeType | None:
    """Decode a Lambda's bytecode, or return None if it seems to be another Python's.

    Bytecode has no version in it, and another Python's may crash this one, or mislead it.
    """
    try:
        code = marshal.loads(base64.b64decode(text))
        instructions = list(dis.get_instructions(code))
    except Exception:
        return None
    is_odd = any(each.opname == "CACHE" or each.opname.startswith("<") for each in instructions)
    has_start = any(each.opname == "RESUME" for each in instructions[:8])
    has_end = any(each.opname.startswith("RETURN") for each in instructions)
    return code if has_start and has_end and not is_odd else None
