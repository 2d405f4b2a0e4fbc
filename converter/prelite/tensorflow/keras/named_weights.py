"""Giving a model the weights that TensorFlow.js stores under names such as `dense/kernel`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from prelite_passes.errors import PreliteError

_ONLY_CELL = re.compile(r"(lstm|gru|simple_rnn|conv_lstm\w*)_cell(_\d+)?")


def assign_weights(model: Any, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Assign the arrays to the model's weights by name.

    Each weight takes exactly one array, and each array goes to exactly one weight.

    Which of the enclosing layers a name mentions depends on the writer, so any of them may be left
    out. The order of the arrays decides nothing.
    """
    by_ending = defaultdict(list)
    for name in arrays:
        by_ending[name.rpartition("/")[2]].append(name)
    unused, layers = dict.fromkeys(arrays), list(_layers(model, (model.name,), set()))
    assigned: set[int] = set()
    for layer, scope in layers:
        for weight in (each for each in layer.weights if id(each) not in assigned):
            assigned.add(id(weight))
            ending = weight.name.rpartition("/")[2].partition(":")[0]
            label = "/".join((*scope[1:], ending))
            names = [name for name in by_ending[ending] if _fits(name.split("/")[:-1], scope)]
            if not names:
                raise PreliteError(f"the manifest has no weight for '{label}'")
            if len(names) > 1 or names[0] not in unused:
                raise PreliteError(f"the manifest's names do not tell which weight is '{label}'")
            if (shape := arrays[names[0]].shape) != tuple(weight.shape):
                sizes = f"{list(shape)}, and its layer needs {list(weight.shape)}"
                raise PreliteError(f"the weight '{names[0]}' has the shape {sizes}")
            weight.assign(arrays[names[0]])
            del unused[names[0]]
    if unused:
        raise PreliteError(f"the weight '{next(iter(unused))}' belongs to no layer of the model")
    for layer, _ in layers:
        if hasattr(layer, "finalize_state"):  # `Normalization` computes with copies of its weights.
            layer.finalize_state()


def _layers(
    layer: Any, scope: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """Each layer with the names that lead to it, after the layers inside it."""
    seen.add(id(layer))
    is_stack = type(layer).__name__ == "StackedRNNCells"
    for position, inner in enumerate(layer._flatten_layers(include_self=False, recursive=False)):
        if id(inner) not in seen:
            # The browser numbers the cells of a stack, whatever their names are.
            number = [f"RNNCell_{position}"] if is_stack else []
            yield from _layers(inner, (*scope, *number, inner.name), seen)
    yield layer, scope


def _fits(parts: Sequence[str], scope: Sequence[str]) -> bool:
    is_stacked = any(name.startswith("RNNCell_") for name in scope)
    if len(parts) > 1 and _ONLY_CELL.fullmatch(parts[-1]) and not is_stacked:
        parts = parts[:-1]  # No file stores the name of a layer's own cell, so it may differ now.
    remaining = iter(scope)
    return all(part in remaining for part in parts)
