"""numpy, imported on first use. It is slow to import, and many passes read no constant."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Array", "np"]


class _Numpy:
    def __getattr__(self, name: str) -> Any:
        value = self.__dict__[name] = getattr(importlib.import_module("numpy"), name)
        return value


if TYPE_CHECKING:
    import numpy as np

    Array = np.ndarray[Any, Any]
else:
    np, Array = _Numpy(), Any
