"""Saving a live Keras model, `tf.Module` or function as a SavedModel.

This runs wherever the object lives: in the worker for a file, else in the caller's process.
"""

import sys
from pathlib import Path
from typing import Any

import tensorflow as tf

from prelite_passes.errors import PreliteError, UsageError

_DEFAULT = "serving_default"
_CONCRETE = tf.types.experimental.ConcreteFunction
_POLYMORPHIC = tf.types.experimental.PolymorphicFunction
_SIGNATURE_HINT = "give a tf.function an input_signature, or pass its get_concrete_function(...)"


def export(model: Any, folder: Path) -> None:
    try:
        if _is_model_of("keras", model):
            _export_keras3(model, folder)
        elif _is_model_of("tf_keras", model):
            _export_keras2(model, folder)
        elif isinstance(model, _CONCRETE | _POLYMORPHIC):
            _export_function(model, folder)
        elif isinstance(model, tf.__internal__.tracking.Trackable):
            tf.saved_model.save(model, str(folder), _signatures(model))
        else:
            raise UsageError(
                f"an object of type {type(model).__name__} is not a model",
                hint="give a path, a Keras model, a tf.Module or a tf.function",
            )
    except (PreliteError, OSError):
        raise
    except Exception as error:  # Tracing runs the model's own code, which may raise anything.
        raise PreliteError(f"cannot export the model: {summary(error)}") from error


def summary(error: Exception) -> str:
    """Keras puts whole configurations into its messages."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def _is_model_of(package: str, model: Any) -> bool:
    return package in sys.modules and isinstance(model, sys.modules[package].Model)


def _spec(tensor: Any, name: str) -> Any:
    return tf.TensorSpec(tensor.shape, tensor.dtype, name)


def _export_keras3(model: Any, folder: Path) -> None:
    keras = sys.modules["keras"]
    if (backend := keras.backend.backend()) != "tensorflow":
        raise PreliteError(
            f"the model runs on Keras's {backend} backend",
            hint="save it as a .keras file, and give that",
        )
    signature = None
    # Left to itself, Keras would open a batch size that the model fixes.
    if getattr(model, "inputs", None):
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        signature = [keras.tree.map_structure(lambda each: _spec(each, each.name), inputs)]
    model.export(str(folder), verbose=False, input_signature=signature)


def _export_keras2(model: Any, folder: Path) -> None:
    if model.inputs:
        specs = list(map(_spec, model.inputs, model.input_names))
        arguments, keywords = [tf.nest.pack_sequence_as(model.input, specs)], {}
    elif called_with := model.save_spec():
        arguments, keywords = called_with
    else:
        raise PreliteError("the model's inputs are unknown", hint="call it once first")

    def serve(*arguments: Any, **keywords: Any) -> Any:
        outputs = model(*arguments, **keywords | {"training": False})
        if isinstance(outputs, dict):
            return outputs
        flat = tf.nest.flatten(outputs)
        names = model.output_names or [f"output_{n + 1}" for n in range(len(flat))]
        return dict(zip(names, flat, strict=True))

    function = tf.function(serve).get_concrete_function(*arguments, **keywords)
    # A trace of each layer would take most of the time, and nothing here calls one.
    model.save(
        str(folder),
        save_format="tf",
        signatures=function,
        save_traces=False,
        include_optimizer=False,
    )


def _export_function(function: Any, folder: Path) -> None:
    if (concrete := _concrete(function)) is None:
        raise PreliteError("the function's inputs are unknown", hint=_SIGNATURE_HINT)
    owner = tf.Module()
    owner.captured = list(concrete.variables)
    tf.saved_model.save(owner, str(folder), concrete)


def _signatures(module: Any) -> Any:
    """Those that it was loaded with, or else each of its functions whose inputs are known."""
    if loaded := getattr(module, "signatures", None):
        return loaded
    children = tf.train.TrackableView.children(module, save_type="savedmodel", cache={})
    found = {
        name: concrete
        for name, child in sorted(children.items())
        if isinstance(child, _CONCRETE | _POLYMORPHIC)
        and (concrete := _concrete(child)) is not None
    }
    if not found:
        raise PreliteError("the module has no function with known inputs", hint=_SIGNATURE_HINT)
    default = next(iter(found)) if len(found) == 1 else "__call__"
    return {_DEFAULT if name == default else name: each for name, each in found.items()}


def _concrete(function: Any) -> Any:
    if isinstance(function, _CONCRETE):
        return function
    return None if function.input_signature is None else function.get_concrete_function()
