"""The grammar of attributes. Reading a file only checks it, and values are decoded on demand."""

import re
from typing import Any, NamedTuple

from prelite.formats.mlir.text.dense import Blobs, Literal, lazy_tensor
from prelite.formats.mlir.text.numbers import FLOATS, NUMBER, fit_integer, read_float, read_integer
from prelite.formats.mlir.text.scanner import NAME, WORD, Scanner
from prelite.formats.mlir.text.strings import BARE, STRING, SUFFIX, name_of, symbols_in, unquote
from prelite.formats.mlir.text.types import dtype_of, read_type
from prelite_passes.errors import PreliteError
from prelite_passes.ir import AttrRef, DType, FunctionRef, Opaque, ShapeAttr, Type

_NUMBER = re.compile(NUMBER)
_DIALECT = re.compile(f"#{SUFFIX}")
_SHAPE = re.compile(r"<\s*(\*|(?:(?:[0-9]{1,18}|\?)(?:x(?:[0-9]{1,18}|\?))*+)?)\s*>")
_BRACKETED = ("affine_map", "affine_set", "array", "sparse", "strided", "opaque", "distinct", "loc")
_PLAIN_ENTRY = re.compile(
    rf"({BARE}) = ({STRING}|true|false|@{BARE}|-?[0-9]{{1,9}} : i(?:32|64))(?:, (?=\w)|(?=\}}))"
)
_MAX_DIGITS = 400
_OPAQUE = object()


class Entry(NamedTuple):
    """An attribute as it was written. A unit attribute may have no text."""

    key: str
    text: str
    is_property: bool = False


Entries = dict[str, Entry]


def read_entries(scanner: Scanner, entries: Entries, is_property: bool = False) -> Entries:
    """Add a dictionary in braces to `entries`."""
    scanner.expect("{")
    more = not scanner.sees("}")
    while more:
        start = scanner.position
        if plain := scanner.match(_PLAIN_ENTRY):
            key, text, more = plain[1], plain[2], plain.end() > plain.end(2)
        else:
            key = name_of(scanner.take(NAME, "an attribute's name")[0])
            text = read_attribute(scanner) if scanner.accept("=") else ""
            more = scanner.accept(",")
        if key in entries:
            raise scanner.error(f"the attribute '{key}' is given twice", start)
        entries[key] = Entry(key, text, is_property)
    if not scanner.accept("}"):
        raise scanner.expected("',' or '}'")
    return entries


def read_attribute(scanner: Scanner) -> str:
    start = scanner.position
    _Parser(scanner).value()
    text = scanner.since(start)
    if len(text) != scanner.end - start:  # What the aliases brought in may nest too deeply.
        inner = Scanner(text)
        inner.depth = scanner.depth
        try:
            _Parser(inner).value()
        except PreliteError as error:
            raise scanner.error(error.message, start) from None
    return text


def decode(text: str, blobs: Blobs, where: str) -> Any:
    return _Decoder(Scanner(text), blobs, where).value() if text else True


class _Parser:
    """Takes one attribute from the scanner, without copying what may be large."""

    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner

    def value(self) -> Any:
        start = self.scanner.position
        with self.scanner.nested():
            value = self._value(start)
        return self.opaque(start) if value is _OPAQUE else value

    def opaque(self, start: int) -> Any:
        return None

    def tensor(self, start: int, inner: tuple[int, int], type: Type) -> Any:
        return None

    def _value(self, start: int) -> Any:
        scanner = self.scanner
        if scanner.sees('"'):
            text = unquote(scanner.string())
            return _OPAQUE if self._type_suffix() else text
        if scanner.sees("["):
            return tuple(scanner.enclosed("[", self.value))
        if scanner.sees("{"):
            return self._dictionary()
        if scanner.sees("@"):
            names = [scanner.symbol()]
            while scanner.accept("::"):
                names.append(scanner.symbol())
            return FunctionRef(names[0]) if len(names) == 1 else _OPAQUE
        if match := scanner.match(_NUMBER):
            return self._number(match[0], start)
        if match := scanner.match(_DIALECT):
            return self._dialect(match[0], start)
        word = match[0] if (match := WORD.match(scanner.text, start)) else ""
        if word in ("true", "false", "unit"):
            scanner.expect(word)
            return word != "false"
        if word in ("dense", "dense_resource"):
            scanner.expect(word)
            return self._dense(start)
        if word in _BRACKETED:
            scanner.expect(word)
            if word == "distinct":
                self._brackets("[")
            self._brackets("(" if word == "loc" else "<")
            self._type_suffix()
            return _OPAQUE
        if not word and not scanner.sees(("!", "(")):
            raise scanner.expected("an attribute's value")
        spelling = read_type(scanner).spelling
        return _OPAQUE if spelling.endswith(">>") else dtype_of(spelling) or _OPAQUE

    def _brackets(self, opener: str) -> None:
        if not self.scanner.sees(opener):
            raise self.scanner.expected(f"'{opener}'")
        self.scanner.skip_brackets()

    def _type_suffix(self) -> str:
        return read_type(self.scanner).spelling if self.scanner.accept(":") else ""

    def _dictionary(self) -> dict[str, Any]:
        def item() -> tuple[str, Any]:
            key = name_of(self.scanner.take(NAME, "an attribute's name")[0])
            return key, self.value() if self.scanner.accept("=") else True

        return dict(self.scanner.enclosed("{", item))

    def _number(self, token: str, start: int) -> Any:
        type = self._type_suffix() or ("f64" if "." in token else "i64")
        try:
            if len(token) > _MAX_DIGITS:
                raise OverflowError
            if type in FLOATS:
                return float(read_float(token, FLOATS[type]))
            if type.startswith(("f", "bf", "tf")):
                return _OPAQUE if "x" in token else float(token)
            number = fit_integer(read_integer(token), type)
            return bool(number) if type == "i1" else number
        except (ValueError, OverflowError):
            raise self.scanner.error(f"this number is not a valid {type}", start) from None

    def _dialect(self, name: str, start: int) -> Any:
        scanner = self.scanner
        if not (scanner.sees("<") and scanner.position == scanner.end):
            if "." not in name and name not in scanner.aliases:
                raise scanner.error(f"undefined alias '{name}'", start)
        elif name == "#tf_type.shape" and (match := scanner.match(_SHAPE)):
            if match[1] == "*":
                return ShapeAttr(None)
            return ShapeAttr(tuple(None if s == "?" else int(s) for s in match[1].split("x") if s))
        elif name == "#tf_type.placeholder":
            scanner.expect("<")
            placeholder = AttrRef(unquote(scanner.string()))
            scanner.expect(">")
            return placeholder
        elif name == "#tf_type.func":
            scanner.expect("<")
            callee = scanner.symbol() if scanner.sees("@") else unquote(scanner.string())
            scanner.expect(",")
            bound = self.value()
            scanner.expect(">")
            return FunctionRef(callee, bound) if callee and isinstance(bound, dict) else _OPAQUE
        else:
            scanner.skip_brackets()
        self._type_suffix()
        return _OPAQUE

    def _dense(self, start: int) -> Any:
        opened = self.scanner.position + 1
        self._brackets("<")
        closed = self.scanner.end - 1
        self.scanner.expect(":")
        return self.tensor(start, (opened - start, closed - start), read_type(self.scanner))


class _Decoder(_Parser):
    def __init__(self, scanner: Scanner, blobs: Blobs, where: str) -> None:
        super().__init__(scanner)
        self._blobs = blobs
        self._where = where

    def opaque(self, start: int) -> Any:
        text = self.scanner.since(start)
        return Opaque(text, symbols_in(text))

    def tensor(self, start: int, inner: tuple[int, int], type: Type) -> Any:
        if not isinstance(type.dtype, DType) or type.shape is None or None in type.shape:
            return _OPAQUE
        literal = Literal(self.scanner.since(start), *inner, self._blobs, self._where)
        return lazy_tensor(literal, type.dtype, tuple(size or 0 for size in type.shape))
