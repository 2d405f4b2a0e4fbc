"""Whether two functions fit together. Each check gives the reason why not, or None."""

from collections.abc import Sequence
from typing import NamedTuple

from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.ir import AttrRef, Function, Type
from prelite_passes.ir.types import BOOL, types_compatible


class Ends(NamedTuple):
    """What a function takes, its captured inputs aside, and what it returns."""

    arguments: Sequence[Type]
    results: Sequence[Type]

    @staticmethod
    def of(function: Function, captured: int = 0) -> "Ends":
        own = function.arguments[: len(function.arguments) - captured]
        return Ends([value.type for value in own], [result.type for result in function.results])


def can_compose(first: Function, second: Function, *, captured: tuple[int, int] = (0, 0)) -> bool:
    """Whether the results of `first` fit the arguments of `second`."""
    return not composition_misfit(Ends.of(first, captured[0]), Ends.of(second, captured[1]))


def has_same_signature(
    first: Function, second: Function, *, captured: tuple[int, int] = (0, 0)
) -> bool:
    """Whether the two agree in the types of their arguments and of their results."""
    return not signature_misfit(Ends.of(first, captured[0]), Ends.of(second, captured[1]))


def composition_misfit(first: Ends, second: Ends) -> str | None:
    return _misfit("returns", first.results, "takes", second.arguments)


def signature_misfit(first: Ends, second: Ends) -> str | None:
    arguments = _misfit("takes", first.arguments, "takes", second.arguments)
    return arguments or _misfit("returns", first.results, "returns", second.results)


def predicate_misfit(first: Ends, second: Ends) -> str | None:
    if not is_predicate(first) or not is_predicate(second):
        return "each must return one scalar bool"
    return signature_misfit(first, second)


def is_predicate(ends: Ends) -> bool:
    return [(type.dtype, type.shape or ()) for type in ends.results] == [(BOOL, ())]


def _misfit(does: str, ours: Sequence[Type], also: str, theirs: Sequence[Type]) -> str | None:
    if len(ours) == len(theirs) and all(map(types_compatible, ours, theirs)):
        return None
    left, right = (", ".join(map(str, types)) for types in (ours, theirs))
    return f"the first {does} ({left}) but the second {also} ({right})"


def obstacle(function: Function, captured: int) -> str | None:
    """Why this function cannot be fused with any other."""
    name = f"'{function.name}'"
    if is_guarded(function):
        return f"{name} is a composite"
    for key in ("_noinline", "_XlaMustCompile"):
        if function.attrs.get(key):
            return f"{name} is marked {key}"
    if function.is_declaration:
        return f"{name} has no body"
    if len(function.blocks) > 1:
        return f"{name} has several blocks"
    if not 0 <= captured <= len(function.arguments):
        return f"{name} cannot capture {captured} of its {len(function.arguments)} arguments"
    arguments, results = Ends.of(function)
    types = (*arguments, *results)
    if function.defaults or any(t.is_list or isinstance(t.dtype, AttrRef) for t in types):
        return f"{name} has attribute placeholders"
    return None
