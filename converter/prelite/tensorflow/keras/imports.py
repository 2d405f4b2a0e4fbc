"""Giving the author's code the Keras that wrote the file, under whichever name it imports."""

import builtins
import importlib
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import tensorflow as tf

_KERAS = re.compile(r"(keras|tf_keras|tensorflow(?:\.python|\.compat\.v[12])?\.keras)(\..+)?")
_MOVED = re.compile(r"^\.(engine(\.topology|\.base_layer)?|layers\.[a-z_]+)$")
"""Modules of early versions whose classes are all in `layers` too."""


@contextmanager
def one_keras(keras: Any, source: str) -> Iterator[None]:
    """Make the author's code get this Keras, under whichever name it imports one.

    This lasts while the model is loaded and traced, since a layer may import in its methods. The
    author's modules are forgotten afterwards: the next file may be of the other Keras.
    """
    is_third = keras.__name__ == "keras"
    # Keras 3 keeps the old backend functions for those who import it through TensorFlow.
    bundled = importlib.import_module("keras._tf_keras.keras") if is_third else keras
    plain_import, before = builtins.__import__, set(sys.modules)
    is_authors = _Authorship(source)

    def redirected(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        match = None if level else _KERAS.fullmatch(name)
        if not match or not is_authors(globals or {}):
            return plain_import(name, globals, locals, fromlist, level)
        top = keras if match[1] == "keras" else bundled
        module = _submodule(top, keras, match[2] or "", fromlist or ())
        if fromlist:
            return module or plain_import(name, globals, locals, fromlist, level)
        return tf if name.startswith("tensorflow") else _with_rest_of(match[1], top)

    with ExitStack() as stack:
        stack.enter_context(_replaced(builtins, "__import__", redirected))
        for owner in (tf, tf.compat.v1, tf.compat.v2, importlib.import_module("tensorflow.python")):
            stack.enter_context(_replaced(owner, "keras", bundled))
        try:
            yield
        finally:
            _forget(keras, is_authors, sys.modules.keys() - before)


@contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    """Replace a module's attribute for the length of the block.

    `mock.patch` would look into the old value, and so trigger TensorFlow's lazy loader.
    """
    before = vars(module).get(name)
    setattr(module, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(module, name)
        else:
            setattr(module, name, before)


class _Authorship:
    """Tells the author's modules from installed ones, which keep the Keras that they ask for."""

    def __init__(self, source: str) -> None:
        self._package = "" if source.endswith(".py") else source.partition(".")[0]
        folders = (sysconfig.get_path("stdlib"), *site.getsitepackages())
        self._installed = [Path(each) for each in (*folders, site.getusersitepackages())]

    def __call__(self, names: dict[str, Any]) -> bool:
        package, file = str(names.get("__name__")).partition(".")[0], names.get("__file__")
        if package in ("keras", "tf_keras", "tensorflow", "prelite", "prelite_passes") or not file:
            return False
        is_installed = any(Path(file).is_relative_to(each) for each in self._installed)
        return package in (self._package, "<run_path>") or not is_installed


def _submodule(top: Any, keras: Any, path: str, wanted: Sequence[str]) -> Any:
    """The public module that has all the wanted names, or else the private one."""
    private = f"{keras.__name__}.src{path.removeprefix('.src')}"
    for name in (top.__name__ + path, private, top.__name__ + _MOVED.sub(".layers", path)):
        with suppress(ModuleNotFoundError):
            module = __import__(name, fromlist=wanted or ["__name__"])
            if all(each == "*" or hasattr(module, each) for each in wanted):
                return module
    return None


def _with_rest_of(package: str, keras: Any) -> Any:
    """Return a view of this Keras that takes what it lacks from `package`.

    An example is `keras.ops`, which Keras 2 lacks.
    """

    def attribute(name: str) -> Any:
        return getattr(keras if hasattr(keras, name) else importlib.import_module(package), name)

    if package == keras.__name__:
        return keras
    vars(view := types.ModuleType(package))["__getattr__"] = attribute
    return view


def _forget(keras: Any, is_authors: _Authorship, imported: set[str]) -> None:
    own = {name for name in imported if is_authors(getattr(sys.modules[name], "__dict__", {}))}
    for name in own:
        del sys.modules[name]
    registered = keras.utils.get_custom_objects()
    for name, value in list(registered.items()):
        if getattr(value, "__module__", None) in (*own, "<run_path>"):
            del registered[name]
