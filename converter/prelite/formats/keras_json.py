"""Keras models that JSON describes: TensorFlow.js layers models, and what `to_json` writes."""

from pathlib import Path
from typing import Any

from prelite.common.keras_parts import KerasParts
from prelite.formats.json_files import located_in, member
from prelite.formats.recognition import check_downloaded, is_hdf5
from prelite.formats.tfjs.weights import read_weights
from prelite_passes.errors import PreliteError

_EXTENSIONS = (".h5", ".hdf5")


def layers_model(document: dict[str, Any], file: Path, *, follow_links: bool) -> KerasParts:
    with located_in(file):
        weights = read_weights(document, file.parent, follow_links=follow_links)
        return _parts(document["modelTopology"], weights)


def with_weights_beside(document: dict[str, Any], file: Path) -> KerasParts:
    with located_in(file):
        return _parts(document, _weights_file(file))


def _parts(topology: dict[str, Any], weights: Any) -> KerasParts:
    """Split a model's JSON into its configuration, its Keras version and its backend.

    Python's converter wraps the model in `model_config`, as HDF5 does. The browser and `to_json` do
    not.
    """
    model = member(topology, "model_config", dict, topology)
    member(model, "class_name", str)
    version, backend = (member(topology, key, str, "") for key in ("keras_version", "backend"))
    config = {key: value for key, value in model.items() if key not in ("keras_version", "backend")}
    return KerasParts(config, version, backend, weights)


def _weights_file(architecture: Path) -> Path:
    """The HDF5 file that is named after the architecture, or else the only one in its folder."""
    files = sorted(architecture.parent.iterdir())
    found = [each for each in files if each.suffix.lower() in _EXTENSIONS and each.is_file()]
    stems = [architecture.stem + ending for ending in ("", ".weights", "_weights", "-weights")]
    found = [each for each in found if each.stem in stems] or found
    wanted = f"{architecture.stem}.h5"
    if not found:
        message = "this describes a Keras model, and no weights lie beside it"
        raise PreliteError(message, hint=f"put them into its folder as {wanted}")
    if len(found) > 1:
        names = ", ".join(each.name for each in found[:10])
        hint = f"keep only the right one beside it, as {wanted}"
        raise PreliteError(f"several files may hold this model's weights ({names})", hint=hint)
    check_downloaded(found[0])
    if not is_hdf5(found[0]):
        raise PreliteError("the weights are not an HDF5 file", str(found[0]))
    return found[0]
