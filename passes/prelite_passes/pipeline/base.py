"""A pass is a frozen dataclass whose fields are its options."""

import dataclasses
import difflib
import inspect
import typing
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

from prelite_passes.errors import UsageError
from prelite_passes.ir import Module
from prelite_passes.pipeline.context import Context
from prelite_passes.pipeline.syntax import quote

_BOOLEANS = {"": True, "true": True, "1": True, "false": False, "0": False}


def option(default: Any, help: str) -> Any:
    """A field of a pass, with the text that `--help` and the docs show for it.

    Its type is a number, a bool, a string, a `Literal`, or a class with `parse` and `__str__`.
    """
    return dataclasses.field(default=default, metadata={"help": help})


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6, *, or_begun: bool = False) -> str:
    """Return a hint that names the closest of `known`, or one that starts with `name`, if any."""
    names = list(known)
    matches = difflib.get_close_matches(name, names, n=1, cutoff=cutoff)
    matches += [each for each in names if or_begun and each.startswith(name)]
    return f"did you mean '{matches[0]}'?" if matches else ""


@dataclasses.dataclass(frozen=True)
class Pass(ABC):
    name: ClassVar[str]

    @abstractmethod
    def run(self, module: Module, context: Context) -> None:
        """Change `module` in place."""

    def expanded(self) -> "Sequence[Pass]":
        """The passes that a named pipeline stands for, so that each is timed and shown."""
        return [self]

    def merged_with(self, following: "Pass") -> "Pass | None":
        """Return one pass that does the work of this one and the next, if that is cheaper."""
        return None

    @classmethod
    def summary(cls) -> str:
        return (inspect.getdoc(cls) or "").partition("\n")[0]

    @classmethod
    def options(cls) -> dict[str, dataclasses.Field[Any]]:
        return {field.name.replace("_", "-"): field for field in dataclasses.fields(cls)}

    @classmethod
    def from_options(cls, texts: Mapping[str, str]) -> Self:
        known, types = cls.options(), typing.get_type_hints(cls)
        values = {}
        for key, text in texts.items():
            if (field := known.get(key.replace("_", "-"))) is None:
                listing = f"its options are {', '.join(known)}" if known else "it takes none"
                raise UsageError(
                    f"unknown option '{key}'", cls.name, nearest(key, known) or listing
                )
            values[field.name] = _convert(text, types[field.name], f"{cls.name}: option '{key}'")
        return cls(**values)

    def __str__(self) -> str:
        """The pass in pipeline syntax, with the options that are not at their defaults."""
        texts = [
            f"{key}={quote(str(value).lower() if isinstance(value, bool) else str(value))}"
            for key, field in self.options().items()
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"{self.name}{{{' '.join(texts)}}}" if texts else self.name


def _convert(text: str, type: Any, label: str) -> Any:
    if typing.get_origin(type) is Literal:
        if text not in (choices := typing.get_args(type)):
            raise UsageError(f"{label} is one of {', '.join(choices)}, not '{text}'")
        return text
    if hasattr(type, "parse"):
        return type.parse(text)
    type = next(iter(typing.get_args(type)), type)  # `int | None` is read as an int.
    try:
        return _BOOLEANS[text.lower()] if type is bool else type(text)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a number"}.get(type, type)
        raise UsageError(f"{label} takes {expected}, not '{text}'") from None
