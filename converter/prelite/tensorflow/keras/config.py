"""Walking the JSON that describes a Keras model."""

from collections.abc import Iterator
from typing import Any

Entry = dict[str, Any]

MODELS = ("Sequential", "Model", "Functional")
_TRAINING_ONLY = ("_initializer", "_regularizer", "_constraint")


def entries(config: Any) -> Iterator[Entry]:
    """Yield each object that has a class, outermost first. The caller may change it meanwhile."""
    if isinstance(config, dict):
        if "class_name" in config:
            yield config
        for value in list(config.values()):
            yield from entries(value)
    elif isinstance(config, list):
        for value in config:
            yield from entries(value)


def settings(entry: Entry) -> dict[str, Any]:
    return entry["config"] if isinstance(entry.get("config"), dict) else {}


def layers_in(config: Any) -> Iterator[Entry]:
    """The layers of a model, with those inside wrappers and nested models."""
    for entry in entries(config):
        own = entry.get("config")
        inner = own if isinstance(own, list) and entry["class_name"] in MODELS else []
        inner = [*inner, *(settings(entry).get(key) for key in ("layer", "backward_layer", "cell"))]
        inner += [each for key in ("layers", "cells") for each in _listed(settings(entry).get(key))]
        yield from (each for each in inner if isinstance(each, dict) and "class_name" in each)


def drop_training_parts(config: Any, is_own: Any) -> None:
    """Remove the settings that only training needs, so that they cannot make loading fail.

    A layer for which `is_own` holds is the user's, and may ask for all that it saved.
    """
    for entry in entries(config):
        entry.pop("compile_config", None)
        own = settings(entry)
        for key in [key for key in own if key.endswith(_TRAINING_ONLY) and not is_own(entry)]:
            if isinstance(own[key], dict) or not key.endswith("_initializer"):
                del own[key]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
