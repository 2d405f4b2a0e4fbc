"""Numbers, whose text must give back the same bits."""

from typing import Any

import numpy as np

NUMBER = r"-?(?:0x[0-9a-fA-F]++|[0-9]++(?:\.[0-9]*+(?:[eE][-+]?[0-9]++)?)?)"
FLOATS: dict[str, np.dtype[Any]] = {f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)}


def read_integer(token: str) -> int:
    if token in ("true", "false"):
        return int(token == "true")
    return int(token, 16 if "x" in token else 10)


def read_float(token: str, dtype: np.dtype[Any]) -> Any:
    if "x" in token:  # The bits themselves.
        return np.array(int(token, 16), f"u{dtype.itemsize}").view(dtype)[()]
    with np.errstate(over="ignore"):
        return dtype.type(float(token))


def float_text(value: Any) -> str:
    """Of a numpy float: six decimals where they suffice, as MLIR prints it."""
    if not np.isfinite(value):
        return f"0x{int(value.view(f'u{value.itemsize}')):0{2 * value.itemsize}X}"
    text = f"{float(value):.6e}"
    if read_float(text, value.dtype) == value:
        return text
    return f"{float(value):.{16 if value.itemsize == 8 else 8}e}"
