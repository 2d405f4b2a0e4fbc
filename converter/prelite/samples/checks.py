"""Checking one sample's array against the input that it is for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from prelite.verification.specs import InputSpec
from prelite_passes.errors import PreliteError

_Shape = tuple[int, ...]


def fitted_shape(name: str, shape: _Shape, spec: InputSpec, count: int) -> tuple[_Shape, int]:
    """The sample's shape for this input, and how many samples make a batch.

    That number is 0 if the sample has the batch axis itself. The axis of a single channel is added
    if it is missing. `count` is the number of samples that an error shows.
    """
    if (wanted := spec.shape) is None:
        return shape, 1
    forms = [shape]
    if len(wanted) > 1 and wanted[-1] == 1:
        forms.append((*shape, 1))
    elif len(wanted) == 4 and wanted[1] == 1:
        forms.append((*shape[:-2], 1, *shape[-2:]))
    for form in forms:
        own = wanted[1:] if len(form) < len(wanted) else wanted
        if len(own) == len(form) and all(a in (None, b) for a, b in zip(own, form, strict=True)):
            return form, (wanted[0] or 1) if len(form) < len(wanted) else 0
    texts = dict.fromkeys(
        ", ".join(["samples", *(str(size or "any") for size in each)])
        for each in (wanted[1:], wanted)
    )
    raise PreliteError(
        f"the data for '{name}' has shape {[count, *shape]}",
        hint=f"expected {' or '.join(f'[{text}]' for text in texts)}",
    )


def check_values(name: str, values: NDArray[Any], spec: InputSpec) -> None:
    """Refuse values that the input's type cannot hold, or that lie outside its table."""
    takes = f"the input takes {'text' if spec.dtype.kind == 'O' else spec.dtype}"
    if (values.dtype.kind in "SU") != (spec.dtype.kind == "O"):
        raise PreliteError(f"the data for '{name}' is {values.dtype}", hint=takes)
    if values.dtype.kind in "SU":
        return
    least, most = values.min().item(), values.max().item()
    if not -np.inf < least <= most < np.inf:
        message = f"the data for '{name}' holds NaN or infinity"
        raise PreliteError(message, hint="every value must be finite")
    is_cut = values.dtype.kind == "f" and spec.dtype.kind in "biu"
    if is_cut and (fractions := values[values % 1 != 0]).size:
        raise PreliteError(f"the data for '{name}' holds the fraction {fractions[0]:g}", hint=takes)
    if spec.index_limit:
        low, high = 0, spec.index_limit - 1
    elif spec.dtype.kind in "iu":
        low, high = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    elif spec.dtype.kind == "f":
        low, high = np.finfo(spec.dtype).min.item(), np.finfo(spec.dtype).max.item()
    else:
        low, high = (0, 1) if is_cut else (least, most)
    if least < low or most > high:
        message = f"the data for '{name}' is out of range"
        raise PreliteError(message, hint=f"expected values from {low} to {high}")
