"""The choices that a caller has in how a module is printed."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class PrintOptions:
    generic: bool = False
    debug_info: bool = False
    elide_larger: int | None = None
    """Leave out the elements of constants that have more than this many, unless all are equal."""
    names_as_locations: bool = False
    """Give each named op `loc("name")`, which TensorFlow's passes carry along."""
    places_as_locations: bool = False
    """Give each op the place where it was read, for TensorFlow to name in an error."""
