"""Keeping the rounded forms of a constant for as long as the constant lives.

The search for layers to spare quantizes dozens of clones of one module, which share their
constants. For a large model, rounding the same weights again would take most of its time.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from prelite_passes.ir import Tensor, Value

_Rounded = TypeVar("_Rounded")
_FORMS = WeakKeyDictionary[Tensor, dict[Hashable, Any]]()


def rounded_once(constant: Value, form: Hashable, make: Callable[[], _Rounded]) -> _Rounded:
    """Return what `make` gives. `form` has to hold all that this depends on but the constant."""
    forms = _FORMS.setdefault(constant.node.attrs["value"], {})
    if form not in forms:
        forms[form] = make()
    return cast(_Rounded, forms[form])
