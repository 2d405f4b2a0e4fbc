"""Keeping the rounded forms of a constant for as long as the constant lives.

The search for layers to keep in float quantizes dozens of clones of one module, which share their
constants. For a large model, rounding the same weights again would take most of its time.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from prelite_passes.ir import Tensor, Value

_Rounded = TypeVar("_Rounded")
_FORMS = WeakKeyDictionary[Tensor, dict[Hashable, Any]]()


def rounded_once(constant: Value, form: Hashable, make: Callable[[], _Rounded]) -> _Rounded:
    """Return the result of `make`, which is called once for each constant and `form`.

    `form` has to hold everything but the constant that the result depends on.
    """
    forms = _FORMS.setdefault(constant.node.attrs["value"], {})
    if form not in forms:
        forms[form] = make()
    return cast(_Rounded, forms[form])
