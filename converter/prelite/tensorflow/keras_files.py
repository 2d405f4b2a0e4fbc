"""Worker job: turn a Keras file of any version into a SavedModel."""

import importlib
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
from packaging.version import Version

from prelite.common.calls import Ports
from prelite.tensorflow.export import export, summary
from prelite.tensorflow.keras import migrations
from prelite.tensorflow.keras.config import drop_training_parts
from prelite.tensorflow.keras.files import Stored, copy_of
from prelite.tensorflow.keras.screening import refuse_code
from prelite.tensorflow.keras.user_code import UserCode, import_objects
from prelite_passes.errors import PreliteError


def to_saved_model(
    file: Path, folder: Path, objects: str | Mapping[str, Any] | None = None, *, trust: bool = False
) -> Ports | None:
    """`objects` are the user's own, or the file or module that has them. Only that is sent here."""
    is_worker = not isinstance(objects, Mapping)
    own = import_objects(objects) if isinstance(objects, str) else objects or {}
    try:
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            model = _load(copy_of(file, Path(scratch)), own, trust=trust, afresh=is_worker)
        return export(model, folder)
    except PreliteError as error:
        raise PreliteError(error.message, str(file), error.hint) from None
    except Exception as error:
        cause: BaseException = error
        while inner := cause.__cause__ or cause.__context__:  # Keras wraps it in the whole config.
            cause = inner
        raise PreliteError(f"cannot load the model: {summary(cause)}", str(file)) from None


def _load(stored: Stored, objects: Mapping[str, Any], *, trust: bool, afresh: bool) -> Any:
    version, config = Version(re.split(r"[^\d.]", stored.version)[0].strip(".")), stored.config
    keras = importlib.import_module("keras") if version.major >= 3 else _keras2()
    retired = migrations.retired_objects(keras) if version.major < 3 else {}
    code = UserCode(keras, {**retired, **objects}, trust=trust)
    is_tf_keras = "tf" in stored.version
    migrations.migrate(config, version, is_tf_keras=is_tf_keras)
    drop_training_parts(config, lambda entry: entry["class_name"] in objects)
    code.check_complete(config)
    code.replace_lambdas(config)
    if not trust:
        refuse_code(config, code.defines, has_safe_mode=not stored.is_hdf5 and version.major >= 3)
    if afresh:
        keras.backend.clear_session()  # Or default names would count on from the model before.
    with keras.utils.custom_object_scope(code.objects):
        if version < Version("2.2"):
            model = _load_by_name(stored, keras)
        else:
            model = keras.models.load_model(stored.to_load(), compile=False, safe_mode=not trust)
    if version < Version("2.4") and not is_tf_keras:
        migrations.repeat_masked_outputs(model, keras)
    if stored.is_theano:
        migrations.flip_kernels(model, keras)
    return model


def _load_by_name(stored: Stored, keras: Any) -> Any:
    """A model whose Merge has been rewritten has its layers in another order."""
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
