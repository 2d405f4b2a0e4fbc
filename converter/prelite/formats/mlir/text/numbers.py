"""Reading and printing numbers, so that their text gives back the same bits."""

import re
from typing import Any

import numpy as np

NUMBER = r"-?(?:0x[0-9a-fA-F]++|[0-9]++(?:\.[0-9]*+(?:[eE][-+]?[0-9]++)?)?)"
FLOATS: dict[str, np.dtype[Any]] = {f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)}
_INTEGER_TYPE = re.compile(r"([su]?)i([0-9]{1,4})")


def read_integer(token: str) -> int:
    if token in ("true", "false"):
        return int(token == "true")
    return int(token, 16 if "x" in token else 10)


def fit_integer(number: int, type: str) -> int:
    """The number as a value of `type`. Where that has no sign, 255 and -1 are the same i8."""
    if not (match := _INTEGER_TYPE.fullmatch("i64" if type == "index" else type)):
        return number
    sign, size = match[1], 1 << int(match[2])
    if not (0 if sign == "u" else -(size // 2)) <= number < (size // 2 if sign == "s" else size):
        raise OverflowError
    return number - size if sign != "u" and number and number >= size // 2 else number


def read_float(token: str, dtype: np.dtype[Any]) -> Any:
    if "x" in token:  # A hexadecimal float states its bits.
        return np.array(int(token, 16), f"u{dtype.itemsize}").view(dtype)[()]
    with np.errstate(over="ignore"):
        return dtype.type(float(token))


def float_text(value: Any) -> str:
    """Print a numpy float with six decimals where they suffice, as MLIR does."""
    if not np.isfinite(value):
        return f"0x{int(value.view(f'u{value.itemsize}')):0{2 * value.itemsize}X}"
    text = f"{float(value):.6e}"
    if read_float(text, value.dtype) == value:
        return text
    return f"{float(value):.{16 if value.itemsize == 8 else 8}e}"
