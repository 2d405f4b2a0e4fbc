"""The ways in which Keras stores a model: HDF5, an archive, that archive as a folder, or parts."""

import json
import shutil
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
from numpy.typing import NDArray

from prelite.common.files import decode_text
from prelite.common.keras_parts import KerasParts
from prelite.tensorflow.keras.config import entries, settings
from prelite_passes.errors import PreliteError

_CONFIG, _METADATA, _WEIGHTS = "config.json", "metadata.json", "model.weights.h5"


@dataclass
class Stored:
    """A private copy of a stored model, which may be changed."""

    path: Path
    version: str
    config: Any
    is_theano: bool = False
    arrays: Mapping[str, NDArray[Any]] | None = None
    """The weights by name, if no file of Keras's holds them."""

    @property
    def is_hdf5(self) -> bool:
        return self.path.is_file()

    @property
    def is_archive(self) -> bool:
        return self.arrays is None and not self.is_hdf5

    def to_load(self, config: Any) -> str:
        """Write the stored model with this config, and return the path of the file to load."""
        if self.is_hdf5:
            with h5py.File(self.path, "r+") as file:
                file.attrs["model_config"] = json.dumps(config)
            return str(self.path)
        (self.path / _CONFIG).write_text(json.dumps(config))
        target = self.path.with_suffix(".keras")
        with zipfile.ZipFile(target, "w") as archive:
            for file in sorted(self.path.rglob("*")):
                archive.write(file, file.relative_to(self.path))
        return str(target)


def copy_of(source: Path, scratch: Path) -> Stored:
    if source.is_file() and h5py.is_hdf5(source):
        return _hdf5(shutil.copyfile(source, scratch / "model.h5"))
    folder = scratch / "archive"
    if source.is_dir():
        for file in (each for each in source.rglob("*") if each.is_file()):
            (target := folder / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
    elif zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as archive:
            for member in archive.infolist():
                member.filename = member.filename.replace("\\", "/")
                archive.extract(member, folder)
    else:
        raise PreliteError("not a Keras model: the file is cut off, or of another format")
    if any(folder.glob("*.npz")):
        raise PreliteError("the weights may be pickled, which can run code")
    if missing := [name for name in (_CONFIG, _METADATA) if not (folder / name).is_file()]:
        raise PreliteError(f"not a Keras model: {missing[0]} is missing")
    config, metadata = (
        json.loads(decode_text((folder / name).read_bytes(), name)) for name in (_CONFIG, _METADATA)
    )
    if (folder / _WEIGHTS).is_file() and h5py.is_hdf5(folder / _WEIGHTS):
        _mend_groups(folder / _WEIGHTS)
    return Stored(folder, metadata["keras_version"], config)


def joined(parts: KerasParts, scratch: Path) -> Stored:
    """The file that Keras would have written for the whole model."""
    if not isinstance(parts.weights, Path):
        version = parts.version or _version_by_keys(parts.config)
        return Stored(scratch, version, parts.config, parts.backend == "theano", parts.weights)
    with h5py.File(parts.weights) as source:
        _refuse_other_files(source)
        weights = source.get("model_weights", source)
        stated = {"keras_version": parts.version, "backend": parts.backend}
        facts = {key: value or _text(weights.attrs.get(key, "")) for key, value in stated.items()}
        facts["keras_version"] = facts["keras_version"] or _version_by_keys(parts.config)
        if is_legacy := any(key.startswith("layer_names") for key in weights.attrs):
            with h5py.File(scratch / "model.h5", "w") as file:
                source.copy(weights, file, "model_weights")
                file.attrs.update({key: value for key, value in facts.items() if value})
                file.attrs["model_config"] = json.dumps(parts.config)
    if is_legacy:
        return _hdf5(scratch / "model.h5")
    (folder := scratch / "archive").mkdir()
    (folder / _METADATA).write_text(json.dumps(facts))
    _mend_groups(shutil.copyfile(parts.weights, folder / _WEIGHTS))
    return Stored(folder, facts["keras_version"], parts.config)


def _version_by_keys(config: Any) -> str:
    """Guess the version of Keras from the config's keys.

    Keras 3 leaves its version out of `to_json`, and is the only one to write `batch_shape` or
    `DTypePolicy`.
    """
    for entry in entries(config):
        if "batch_shape" in settings(entry) or entry["class_name"] == "DTypePolicy":
            return "3.0"
    return "2.15"


def _hdf5(path: Path) -> Stored:
    with h5py.File(path, "r+") as file:
        _refuse_other_files(file)
        if "model_config" not in file.attrs:
            hint = (
                "name the JSON of its architecture instead, or build the model in Python, "
                "load these weights, and pass it to prelite.convert"
            )
            raise PreliteError("the file holds weights but no model", hint=hint)
        version = _text(file.attrs.get("keras_version", "1.0"))
        weights, names = file["model_weights"], list[str]()
        weights.visit(names.append)
        # Keras 1 names no backend, but only TensorFlow's variables end in `:0`.
        is_old = version.startswith("1.") and not any(name.endswith(":0") for name in names)
        backend = _text(file.attrs.get("backend", "theano" if is_old else ""))
        if version.startswith("1."):
            weights.attrs["keras_version"] = "1"  # Then Keras reorders the weights.
        config = json.loads(_text(file.attrs["model_config"]))
    return Stored(path, version, config, backend == "theano")


def _mend_groups(path: Path) -> None:
    """Move the groups of a weights file to the paths at which Keras now looks for them.

    On Windows, Keras joined the parts of a weight's path with backslashes.
    """
    with h5py.File(path, "r+") as file:
        _refuse_other_files(file)
        for name in sorted(name for name in file if "\\" in name):
            for child in list(file[name]):
                file.move(f"{name}/{child}", name.replace("\\", "/") + f"/{child}")
            del file[name]
        if "_layer_checkpoint_dependencies" in file and "layers" not in file:
            # Keras 2.13 used the longer name.
            file.move("_layer_checkpoint_dependencies", "layers")


def _refuse_other_files(file: Any) -> None:
    """Refuse an HDF5 file that takes a group or an array from another file.

    HDF5 can take them from any file on this machine. Keras never writes that.
    """
    members = [file]
    file.visititems(lambda _, member: members.append(member))
    for member in members:
        if isinstance(member, h5py.Group):
            links = (member.get(name, getlink=True) for name in member)
            is_outside = any(isinstance(link, h5py.ExternalLink) for link in links)
        else:
            is_outside = isinstance(member, h5py.Dataset) and (member.external or member.is_virtual)
        if is_outside:
            raise PreliteError(f"the weights take a part of '{member.name}' from another file")


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
