"""Printing attributes: as they were read, or encoded anew where a pass set them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from prelite.formats.mlir.text.attribute_parser import Entries, Entry
from prelite.formats.mlir.text.dense import Blobs, Literal, tensor_literal
from prelite.formats.mlir.text.dictionary import Dictionary
from prelite.formats.mlir.text.numbers import FLOATS, float_text
from prelite.formats.mlir.text.strings import BARE, STRING, name_of, name_text, quote
from prelite.formats.mlir.text.types import dtype_text, type_text
from prelite_passes.errors import PreliteError
from prelite_passes.ir import (
    Attributes,
    AttrRef,
    DType,
    FunctionRef,
    Opaque,
    ShapeAttr,
    Tensor,
    Type,
)

_LARGE = 1 << 16
_STEP = 1 << 20
_MARK = "\ud800"  # No UTF-8 text holds it.
_UNITS = frozenset(
    {"shape_invariant", "is_mutable", "no_inline", "signature.is_stateful"}
    | {"tf_saved_model.semantics", "tf_saved_model.under_construction"}
)
_DIALECT_KEY = re.compile(r"tf(?:l|_\w+)?\.")
_NUMBER_TYPE = re.compile(r"-?[0-9][\w.+\-]*\s*:\s*(\w+)")
_RESOURCE = re.compile(rf"dense_resource<\s*({BARE}|{STRING})\s*>|{STRING}")


class AttributePrinter:
    def __init__(self, elide_larger: int | None) -> None:
        self.blobs: Blobs = {}
        """The resources that the text so far refers to."""
        self._elide_larger = elide_larger
        self._large: list[str] = []

    def entries(self, attrs: Attributes, prefixed: bool = False, numbers: str = "") -> Entries:
        """Return the attributes as printable entries, by the IR's keys.

        New keys get `tf.` if `prefixed` is set, and new numbers prefer the type `numbers`.
        """
        source = attrs.source if isinstance(attrs.source, Dictionary) else None
        edited = attrs.edited_keys() if source else list(attrs)
        entries: Entries = {}
        for key, entry in source.entries.items() if source else ():
            if source and key not in edited:
                text = entry.text
                if self._elide_larger is not None and text.startswith("dense"):
                    text = self.value(attrs[key])
                elif len(text) > 16:
                    text = self.carry(text, source.blobs)
                entries[key] = entry if text is entry.text else entry._replace(text=text)
        for key in edited:
            if key not in attrs:
                continue
            value, old = attrs[key], source.entries.get(key) if source else None
            spelled = f"tf.{key}" if prefixed and not _DIALECT_KEY.match(key) else key
            entry = old or Entry(spelled, "")
            if isinstance(value, bool) and (old.text in ("", "unit") if old else key in _UNITS):
                if value:
                    entries[key] = entry._replace(text="")
                continue
            typed = _NUMBER_TYPE.fullmatch(entry.text)
            number_type = typed[1] if typed else numbers
            entries[key] = entry._replace(text=self.value(value, number_type))
        return entries

    def dictionary(self, attrs: Attributes | None, prefixed: bool = False) -> str:
        """Return the attributes in braces after a blank, or an empty string if there are none."""
        return braces(list(self.entries(attrs, prefixed).values())) if attrs is not None else ""

    def value(self, value: Any, number_type: str = "") -> str:
        match value:
            case bool() | np.bool_():
                return "true" if value else "false"
            case int() | np.integer():
                is_integer = number_type.startswith(("i", "si", "ui")) and number_type != "i1"
                is_integer &= number_type != "i32" or -(2**31) <= int(value) < 2**31
                return f"{value} : {number_type if is_integer else 'i64'}"
            case float() | np.floating():
                return _float(float(value), number_type)
            case str() | bytes():
                return self.carry(quote(value), {})
            case DType():
                return dtype_text(value)
            case Type():
                return type_text(value)
            case ShapeAttr(shape=None):
                return "#tf_type.shape<*>"
            case ShapeAttr(shape=tuple(sizes)):
                return f"#tf_type.shape<{'x'.join('?' if s is None else str(s) for s in sizes)}>"
            case AttrRef():
                return f"#tf_type.placeholder<{quote(value.name)}>"
            case FunctionRef():
                symbol = f"@{name_text(value.name)}"
                bound = value.attrs and self.value(value.attrs, number_type)
                return f"#tf_type.func<{symbol}, {bound}>" if bound else symbol
            case Tensor():
                blobs = value.origin.blobs if isinstance(value.origin, Literal) else {}
                return self.carry(tensor_literal(value, self._elide_larger), blobs)
            case tuple() | list():
                return f"[{', '.join(self.value(item, number_type) for item in value)}]"
            case Mapping():
                items = [Entry(key, self.value(item, number_type)) for key, item in value.items()]
                return braces(items).lstrip() or "{}"
            case Opaque(content=str(text)):
                return self.carry(text, {})
        raise PreliteError(f"MLIR cannot hold an attribute of the kind {type(value).__name__}")

    def carry(self, text: str, blobs: Blobs) -> str:
        """Note the resources that `text` needs. If it is large, give a mark to print instead."""
        if blobs and "dense_resource" in text:
            text = _RESOURCE.sub(lambda match: self._resource(match, blobs), text)
        if len(text) < _LARGE:
            return text
        self._large.append(text)
        return f"{_MARK}{len(self._large) - 1}{_MARK}"

    def chunks(self, text: str) -> Iterator[str]:
        """Yield `text` in slices with its marks expanded, so that nothing large is copied."""
        for position, piece in enumerate(text.split(_MARK)):
            whole = self._large[int(piece)] if position % 2 else piece
            for start in range(0, len(whole), _STEP):
                yield whole[start : start + _STEP]

    def _resource(self, match: re.Match[str], blobs: Blobs) -> str:
        if not match[1] or (name := name_of(match[1])) not in blobs:
            return match[0]
        blob = blobs[name]
        while self.blobs.setdefault(name, blob) != blob:  # Another file's resource has this name.
            name += "_"
        return f"dense_resource<{name_text(name)}>"


def braces(entries: list[Entry]) -> str:
    if not entries:
        return ""
    items = [
        name_text(key) if text in ("", "unit") else f"{name_text(key)} = {text}"
        for key, text, _ in sorted(entries)
    ]
    return f" {{{', '.join(items)}}}"


def _float(value: float, type: str) -> str:
    with np.errstate(over="ignore"):
        if type not in FLOATS:
            narrowed = np.float64(np.float32(value))
            type = "f32" if narrowed.tobytes() == np.float64(value).tobytes() else "f64"
        return f"{float_text(FLOATS[type].type(value))} : {type}"
