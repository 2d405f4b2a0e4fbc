"""Worker job: turn a `.keras` or `.h5` file, of Keras 2 or 3, into a SavedModel."""

import importlib
import json
import zipfile
from pathlib import Path
from typing import Any

import h5py

from prelite.tensorflow.export import export, summary
from prelite.tensorflow.keras_screening import EXPORT_HINT, refuse_code
from prelite_passes.errors import PreliteError


def to_saved_model(file: Path, folder: Path) -> None:
    try:
        export(_load(file, folder.parent), folder)
    except PreliteError as error:
        raise PreliteError(error.message, str(file), error.hint) from None
    except Exception as error:
        message = f"cannot load the model: {summary(error)}"
        raise PreliteError(message, str(file), EXPORT_HINT) from None


def _load(file: Path, scratch: Path) -> Any:
    is_hdf5, is_archive = h5py.is_hdf5(file), zipfile.is_zipfile(file)
    if is_hdf5 == is_archive:  # Of a file that is both, Keras might load the part not screened.
        raise PreliteError("not a Keras model: the file is damaged, or of another format")
    version, config = _read_hdf5(file) if is_hdf5 else _read_archive(file)
    is_keras2 = version.startswith(("1.", "2."))
    refuse_code(config, has_safe_mode=is_archive and not is_keras2)
    keras = _keras2() if is_keras2 else importlib.import_module("keras")
    # Keras goes by the extension, and older versions wrote HDF5 under either.
    link = scratch / ("model.h5" if is_hdf5 else "model.keras")
    link.symlink_to(file.resolve())
    keras.backend.clear_session()  # Or default names would count on from the model before.
    return keras.models.load_model(str(link), compile=False, safe_mode=True)


def _read_hdf5(file: Path) -> tuple[str, Any]:
    with h5py.File(file, "r") as content:
        if "model_config" not in content.attrs:
            raise PreliteError(
                "the file holds weights but no model", hint="save it with model.save(...)"
            )
        version = content.attrs.get("keras_version", "2.")
        version = version.decode() if isinstance(version, bytes) else str(version)
        return version, json.loads(content.attrs["model_config"])


def _read_archive(file: Path) -> tuple[str, Any]:
    with zipfile.ZipFile(file) as archive:
        if any(name.endswith(".npz") for name in archive.namelist()):
            raise PreliteError("the weights may be pickled, which can run code", hint=EXPORT_HINT)
        version = json.loads(archive.read("metadata.json"))["keras_version"]
        return version, json.loads(archive.read("config.json"))


def _keras2() -> Any:
    try:
        return importlib.import_module("tf_keras")
    except ModuleNotFoundError:
        raise PreliteError(
            "a Keras 2 file needs tf-keras", hint="pip install 'prelite[keras2]'"
        ) from None
