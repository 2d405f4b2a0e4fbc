"""Worker job: turn a Keras file of any version into a SavedModel."""

import importlib
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf
from packaging.version import Version

from prelite.common.calls import Ports
from prelite.common.keras_parts import BROWSER, KerasParts
from prelite.tensorflow.export import export, input_specs, summary
from prelite.tensorflow.keras import migrations
from prelite.tensorflow.keras.config import drop_training_parts
from prelite.tensorflow.keras.files import Stored, copy_of, joined
from prelite.tensorflow.keras.imports import one_keras
from prelite.tensorflow.keras.named_weights import assign_weights
from prelite.tensorflow.keras.screening import refuse_code
from prelite.tensorflow.keras.user_code import UserCode, import_objects
from prelite_passes.cleanup.input_shapes import NO_SHAPES, InputShapes
from prelite_passes.errors import PreliteError

_CALLED = "PreliteCalledModel"


def to_saved_model(
    file: Path,
    folder: Path,
    objects: str | Mapping[str, Any] | None = None,
    *,
    trust: bool = False,
    shapes: InputShapes = NO_SHAPES,
    parts: KerasParts | None = None,
) -> Ports | None:
    """Load a Keras file, and save it as a SavedModel in `folder`.

    `objects` are the user's own, or the file or module that has them. Only a file or a module is
    sent to the worker. `parts` are what has been read from `file` and beside it, if that is not a
    Keras file.
    """
    with opened(file, folder.parent, objects, trust=trust, shapes=shapes, parts=parts) as model:
        return export(model, folder, shapes)


@contextmanager
def opened(
    file: Path,
    parent: Path,
    objects: str | Mapping[str, Any] | None,
    *,
    trust: bool = False,
    shapes: InputShapes = NO_SHAPES,
    parts: KerasParts | None = None,
) -> Iterator[Any]:
    """Load the model, and give it to the block.

    During the block, its author's code imports the right Keras. The file's temporary copy lies in
    `parent`.
    """
    try:
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
            stored = joined(parts, scratch) if parts else copy_of(file, scratch)
            version = _version(stored)
            keras = importlib.import_module("keras") if version.major >= 3 else _keras2()
            if not isinstance(objects, Mapping):
                # Otherwise default names count on from the last model.
                keras.backend.clear_session()
            if isinstance(objects, str):
                stack.enter_context(one_keras(keras, objects))
                objects = import_objects(objects, keras)
            own = {} if objects is None else {**keras.utils.get_custom_objects(), **objects}
            yield _load(stored, version, keras, own, shapes, trust=trust)
    except PreliteError as error:
        raise PreliteError(error.message, error.where or str(file), error.hint) from None
    except Exception as error:
        cause: BaseException = error
        # Keras wraps the cause in errors that quote the whole config.
        while inner := cause.__cause__ or cause.__context__:
            cause = inner
        raise PreliteError(f"cannot load the model: {summary(cause)}", str(file)) from None


def _version(stored: Stored) -> Version:
    if stored.version.startswith(BROWSER):
        return migrations.from_browser(stored.config)
    return Version(re.split(r"[^\d.]", stored.version)[0].strip("."))


def _load(
    stored: Stored,
    version: Version,
    keras: Any,
    objects: Mapping[str, Any],
    shapes: InputShapes,
    *,
    trust: bool,
) -> Any:
    config, is_third = stored.config, version.major >= 3
    retired = {} if is_third else migrations.retired_objects(keras)
    code = UserCode(keras, {**retired, **objects}, trust=trust)
    is_tf_keras = "tf" in stored.version.removeprefix(BROWSER)
    migrations.migrate(config, version, is_tf_keras=is_tf_keras)
    drop_training_parts(config, lambda entry: entry["class_name"] in objects)
    code.check_complete(config)
    code.replace_lambdas(config)
    if not trust:
        refuse_code(config, code.defines, has_safe_mode=stored.is_archive and is_third)

    class CalledModel:
        """Stands in the file for the model, so that it is called before its weights are loaded."""

        @classmethod
        def from_config(cls, *_: Any, **__: Any) -> Any:
            return _build_sublayers(
                _from_config(config, keras, code.objects, trust=trust), keras, shapes
            )

    with keras.utils.custom_object_scope({**code.objects, _CALLED: CalledModel}):
        if stored.arrays is not None:
            assign_weights(model := CalledModel.from_config(), stored.arrays)
        elif version < Version("2.2"):
            model = _load_by_name(stored, keras)
        else:
            stand_in = {"class_name": _CALLED, "registered_name": _CALLED, "config": {}}
            # Keras 2 writes the outermost class in another form in `to_json` than in an archive.
            is_indirect = (is_third and objects) or (stored.is_archive and "module" not in config)
            path = stored.to_load(stand_in if is_indirect else config)
            model = keras.models.load_model(path, compile=False, safe_mode=not trust)
    if version < Version("2.4") and not is_tf_keras:
        migrations.repeat_masked_outputs(model, keras)
    if stored.is_theano:
        migrations.flip_kernels(model, keras)
    return model


def _from_config(config: Any, keras: Any, objects: dict[str, Any], *, trust: bool) -> Any:
    if keras.__name__ != "keras":
        return keras.models.model_from_json(json.dumps(config))
    if "module" in config:
        return keras.saving.deserialize_keras_object(config, safe_mode=not trust)
    # Keras 3 has no public function for the older form, which it writes into HDF5.
    legacy = importlib.import_module("keras.src.legacy.saving.saving_utils")
    options = importlib.import_module("keras.src.legacy.saving.saving_options")
    decode = importlib.import_module("keras.src.legacy.saving.json_utils").decode
    with options.keras_option_scope(use_legacy_config=True):
        return legacy.model_from_config(decode(json.dumps(config)), objects)


def _build_sublayers(model: Any, keras: Any, shapes: InputShapes) -> Any:
    """Trace a Keras 3 model once if some of its layers are not built.

    Keras 3 does not call a layer that states its output's shape, so its parts stay unbuilt.
    """
    is_unbuilt = any(not layer.built for layer in model._flatten_layers())
    if keras.__name__ == "keras" and is_unbuilt and getattr(model, "inputs", None):
        call = tf.function(lambda inputs: model(inputs, training=False))
        call.get_concrete_function(input_specs(model, shapes))
    return model


def _load_by_name(stored: Stored, keras: Any) -> Any:
    """Build the model, and load its weights by the layers' names.

    A model whose Merge has been rewritten has its layers in another order.
    """
    model = keras.models.model_from_json(json.dumps(stored.config))
    with h5py.File(stored.path) as file:
        held = set(file["model_weights"])
    if missing := [each.name for each in model.layers if each.weights and each.name not in held]:
        raise PreliteError(f"the file has no weights for '{missing[0]}'")
    model.load_weights(str(stored.path), by_name=True)
    return model


def _keras2() -> Any:
    try:
        return importlib.import_module("tf_keras")
    except ModuleNotFoundError:
        raise PreliteError(
            "a Keras 2 file needs tf-keras", hint="pip install 'prelite[keras2]'"
        ) from None
