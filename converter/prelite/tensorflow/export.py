"""Saving a live Keras model, `tf.Module` or function as a SavedModel.

This runs wherever the object lives: in the worker for a file, else in the caller's process.
"""

import importlib
import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from prelite.common.calls import Ports
from prelite.tensorflow.folders import in_empty_folder, readable
from prelite.tensorflow.keras.open_shapes import traced_as_called
from prelite_passes.cleanup.input_shapes import NO_SHAPES, InputShapes
from prelite_passes.errors import PreliteError, UsageError

_DEFAULT = "serving_default"
_CONCRETE = tf.types.experimental.ConcreteFunction
_POLYMORPHIC = tf.types.experimental.PolymorphicFunction
_SIGNATURE_HINT = "give a tf.function an input_signature, or pass its get_concrete_function(...)"


def export(model: Any, folder: Path, shapes: InputShapes = NO_SHAPES) -> Ports | None:
    """Save the model in `folder`.

    Return the order of the default signature's ports, if the SavedModel loses it.

    A Keras model is traced with `shapes`, since some layers need to know their sizes.
    """
    try:
        if _is_model_of("tf_keras", model):
            return _export_keras2(model, folder, shapes)
        if _is_model_of("keras", model):
            _export_keras3(model, folder, shapes)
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
    return None


def add_signatures(source: Path, tags: Sequence[str], folder: Path) -> None:
    """Worker job: save again a model that has no signature, with one for each known function."""
    with in_empty_folder():
        export(tf.saved_model.load(str(readable(source)), tags), folder)


def summary(error: BaseException) -> str:
    """Return an error's message as one short line.

    Keras puts whole configurations, and codes for bold type, into its messages.
    """
    plain = re.sub(r"\x1b\[\d+m", "", str(error))
    return " ".join(plain.split())[:300] or type(error).__name__


def input_specs(model: Any, shapes: InputShapes) -> Any:
    """Return the input specs of a Keras 3 model, in the structure that a call takes."""
    keras = sys.modules["keras"]
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    return _pinned(keras.tree.map_structure(lambda each: _spec(each, each.name), inputs), shapes)


def _is_model_of(package: str, model: Any) -> bool:
    return package in sys.modules and isinstance(model, sys.modules[package].Model)


def _spec(tensor: Any, name: str) -> Any:
    return tf.TensorSpec(tensor.shape, tensor.dtype, _port_name(name))


def _pinned(specs: Any, shapes: InputShapes) -> Any:
    """Apply the given shapes to the specs.

    A name or a shape that fits no input is left for `pin-shapes` to refuse.
    """
    given = dict(shapes.entries)

    def pin(spec: Any) -> Any:
        is_named = isinstance(spec, tf.TensorSpec) and spec.name in given
        if not is_named or not spec.shape.is_compatible_with(given[spec.name]):
            return spec
        return tf.TensorSpec(spec.shape.merge_with(given[spec.name]), spec.dtype, spec.name)

    return tf.nest.map_structure(pin, specs)


def _port_name(name: str) -> str:
    """Replace the characters, such as spaces, that Keras allows in a name and signatures do not."""
    return re.sub(r"[^A-Za-z0-9_./>-]", "_", name)


def _export_keras3(model: Any, folder: Path, shapes: InputShapes) -> None:
    keras = sys.modules["keras"]
    if (backend := keras.backend.backend()) != "tensorflow":
        raise PreliteError(
            f"the model runs on Keras's {backend} backend",
            hint="save it as a .keras file, and give that",
        )
    if getattr(model, "inputs", None):  # Left to itself, Keras would open a fixed batch size.
        signature = [input_specs(model, shapes)]
    else:
        utilities = importlib.import_module("keras.src.export.export_utils")
        signature = _pinned(utilities.get_input_signature(model), shapes)
    # `model.export` leaves `training` open, and augmentation layers then take it to be true.
    mode = {"training": False} if "training" in inspect.signature(model.call).parameters else {}
    archive = keras.export.ExportArchive()
    archive.track(model)
    with traced_as_called(keras.layers):
        archive.add_endpoint("serve", lambda *inputs: model(*inputs, **mode), signature)
        archive.write_out(str(folder), verbose=False)


def _export_keras2(model: Any, folder: Path, shapes: InputShapes) -> Ports:
    if model.inputs:
        specs = list(map(_spec, model.inputs, model.input_names))
        arguments, keywords = [tf.nest.pack_sequence_as(model.input, specs)], {}
    elif called_with := model.save_spec():
        arguments, keywords = called_with
    else:
        raise PreliteError("the model's inputs are unknown", hint="call it once, then save it")

    arguments, keywords = _pinned((arguments, keywords), shapes)
    names: list[str] = []

    def serve(*arguments: Any, **keywords: Any) -> Any:
        outputs = model(*arguments, **keywords | {"training": False})
        if not isinstance(outputs, dict):
            flat = tf.nest.flatten(outputs)
            keys = model.output_names or [f"output_{n + 1}" for n in range(len(flat))]
            outputs = dict(zip(keys, flat, strict=True))
        names[:] = outputs
        return outputs

    function = tf.function(serve, autograph=False).get_concrete_function(*arguments, **keywords)
    # Saving the model itself would trace each layer again, and miss a stateful layer's states.
    owner, parts = tf.Module(), tf.train.TrackableView(model).descendants()
    tables = [
        each for each in parts if isinstance(each, tf.saved_model.experimental.TrackableResource)
    ]
    owner.captured = [*function.variables, *tables]
    tf.saved_model.save(owner, str(folder), function)
    return Ports(tuple(map(_port_name, model.input_names or ())), tuple(names))


def _export_function(function: Any, folder: Path) -> None:
    if (concrete := _concrete(function)) is None:
        raise PreliteError("the function's inputs are unknown", hint=_SIGNATURE_HINT)
    owner = tf.Module()
    owner.captured = list(concrete.variables)
    tf.saved_model.save(owner, str(folder), concrete)


def _signatures(module: Any) -> Any:
    """Return the signatures that a module was loaded with, or its functions with known inputs."""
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
    if function.input_signature is not None:
        return function.get_concrete_function()
    # A loaded function has the traces that it was saved with.
    traces = getattr(function, "concrete_functions", ())
    flags = [tf.nest.flatten(each.structured_input_signature) for each in traces]
    for_inference = [
        each for each, own in zip(traces, flags, strict=True) if not any(f is True for f in own)
    ]
    return for_inference[0] if for_inference else None
