"""Parsing and printing types."""

import re
from functools import lru_cache

from prelite.formats.mlir.text import quantized_types
from prelite.formats.mlir.text.scanner import BLANK, WORD, Scanner
from prelite.formats.mlir.text.strings import SUFFIX
from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType, Shape, Type

_BUILTIN = {
    "bool": "i1",
    "bfloat16": "bf16",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
    "float8_e5m2": "f8E5M2",
    "float8_e4m3fn": "f8E4M3FN",
    "float8_e4m3fnuz": "f8E4M3FNUZ",
    "float8_e4m3b11fnuz": "f8E4M3B11FNUZ",
    "float8_e5m2fnuz": "f8E5M2FNUZ",
    "float4_e2m1fn": "f4E2M1FN",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"{u}int{bits}": f"{u}i{bits}" for u in ("", "u") for bits in (2, 4, 8, 16, 32, 64)},
}
_OWN = ("string", "resource", "variant", "qint8", "qint16", "qint32", "quint8", "quint16")
_REFERENCE_STEMS = {"float16": "half", "float32": "f32", "float64": "f64"}
_ELEMENTS = {
    **{DType.named(name): text for name, text in _BUILTIN.items()},
    **{DType.named(name): f"!tf_type.{name}" for name in _OWN},
    **{
        DType.named(name).reference: (
            f"!tf_type.{_REFERENCE_STEMS.get(name, name).replace('_', '')}ref"
        )
        for name in (*_BUILTIN, *_OWN)
    },
}
_DTYPES = {text: dtype for dtype, text in _ELEMENTS.items()}
_DTYPES |= {f"si{bits}": DType.named(f"int{bits}") for bits in (8, 16, 32, 64)}
_HANDLES = ("!tf_type.resource", "!tf_type.variant")

_SCALAR = re.compile(r"[su]?i[0-9]+|bf16|tf32|f(?:16|32|64|80|128)|f[468]E[0-9]M\w+|index|none")
_DIALECT = re.compile(f"!{SUFFIX}")
_DIMENSION = re.compile(rf"([0-9]{{1,18}}|\?){BLANK}x")
_PLAIN_TENSOR = re.compile(r"tensor<(?:\*x|(?:[1-9][0-9]{0,17}x|[0?]x)*+)(?:f32|f64|i32|i64|i1)>")
_ENCODING_TOKEN = re.compile(r'[\w#!.:$+\-]+|"[^"\\\n]*"')
_SHAPE = re.compile(r"tensor<(\*x|(?:[0-9]+x|\?x)*+)(.*)>", re.DOTALL)


def read_type(scanner: Scanner) -> Type:
    return _from_spelling(_spelling(scanner))


def read_types(scanner: Scanner) -> list[Type]:
    return scanner.separated(lambda: read_type(scanner))


def read_signature(scanner: Scanner) -> tuple[list[Type], list[Type]]:
    """Read a signature of the form `(inputs) -> results`."""
    inputs = scanner.enclosed("(", lambda: read_type(scanner))
    scanner.expect("->")
    if scanner.sees("("):
        return inputs, scanner.enclosed("(", lambda: read_type(scanner))
    return inputs, [read_type(scanner)]


def results_text(types: list[str]) -> str:
    if len(types) == 1 and types[0][0] != "(":
        return types[0]
    return f"({', '.join(types)})"


def signature_text(inputs: list[str], results: list[str]) -> str:
    return f"({', '.join(inputs)}) -> {results_text(results)}"


def _spelling(scanner: Scanner) -> str:
    """Read a type, and return its text without aliases and spare blanks.

    Equal types then have equal spellings.
    """
    if match := scanner.match(_PLAIN_TENSOR):
        return match[0]
    start = scanner.position
    with scanner.nested():
        if scanner.sees("("):
            inputs, results = read_signature(scanner)
            return signature_text([t.spelling for t in inputs], [t.spelling for t in results])
        if match := scanner.match(_DIALECT):
            return _dialect_type(scanner, match[0], start)
        word = scanner.take(WORD, "a type")[0]
        if word == "tensor":
            return _tensor(scanner)
        if word in ("complex", "tuple"):
            return f"{word}<{', '.join(scanner.enclosed('<', lambda: _spelling(scanner)))}>"
        if word in ("memref", "vector") and scanner.sees("<"):
            scanner.skip_brackets()
            return scanner.since(start)
        if _SCALAR.fullmatch(word):
            return word
    raise scanner.error(f"expected a type, found '{word[:30]}'", start)


def _dialect_type(scanner: Scanner, name: str, start: int) -> str:
    if scanner.sees("<") and scanner.position == scanner.end:
        if name in _HANDLES:
            return f"{name}<{', '.join(scanner.enclosed('<', lambda: _spelling(scanner)))}>"
        scanner.skip_brackets()
    elif "." not in name and name not in scanner.aliases:
        raise scanner.error(f"undefined alias '{name}'", start)
    return scanner.since(start)


def _tensor(scanner: Scanner) -> str:
    scanner.expect("<")
    sizes = ""
    if scanner.accept("*"):
        scanner.expect("x")
        sizes = "*x"
    else:
        while match := scanner.match(_DIMENSION):
            sizes += "?x" if match[1] == "?" else f"{int(match[1])}x"
    element = _spelling(scanner)
    if scanner.accept(","):  # An encoding.
        start = scanner.position
        while not scanner.sees(">"):
            if scanner.sees(("<", "(", "[", "{")):
                scanner.skip_brackets()
            else:
                scanner.take(_ENCODING_TOKEN, "'>'")
        element += f", {scanner.since(start)}"
    scanner.expect(">")
    return f"tensor<{sizes}{element}>"


@lru_cache(maxsize=4096)
def _from_spelling(spelling: str) -> Type:
    if not (match := _SHAPE.fullmatch(spelling)):
        return Type(spelling=spelling)
    sizes = match[1].split("x")[:-1]
    shape = None if sizes == ["*"] else tuple(None if s == "?" else int(s) for s in sizes)
    is_quantized = match[2].startswith(quantized_types.PREFIX)
    if is_quantized and (found := quantized_types.read_quantized(match[2], shape)):
        return Type(found[0], shape, spelling, quantization=found[1])
    return Type(dtype_of(match[2]) or dtype_of(match[2].partition(",")[0]), shape, spelling)


def dtype_of(element: str) -> DType | None:
    return _DTYPES.get(element.partition("<")[0] if element.startswith(_HANDLES) else element)


def dtype_text(dtype: object) -> str:
    if not isinstance(dtype, DType) or dtype not in _ELEMENTS:
        raise PreliteError(f"MLIR cannot hold a value whose element type is {dtype or 'unknown'}")
    return _ELEMENTS[dtype]


def parse_type(text: str) -> Type:
    scanner = Scanner(text)
    type = read_type(scanner)
    if not scanner.at_end:
        raise scanner.expected("the end of the type")
    return type


def element_text(type: Type) -> str:
    """Return the text of the element type.

    It is as it was read, with its subtypes, unless a pass has changed it.
    """
    if match := _SHAPE.fullmatch(type.spelling):
        read = _from_spelling(type.spelling)
        if (read.dtype, read.quantization) == (type.dtype, type.quantization):
            return match[2]
    if type.quantization:
        return quantized_types.quantized_text(type.dtype, type.quantization)
    return dtype_text(type.dtype)


def tensor_text(shape: Shape, element: str) -> str:
    sizes = "*x" if shape is None else "".join("?x" if s is None else f"{s}x" for s in shape)
    return f"tensor<{sizes}{element}>"


@lru_cache(maxsize=4096)
def type_text(type: Type) -> str:
    if type.spelling and type.dtype is None and not type.spelling.startswith("tensor<"):
        return type.spelling
    return tensor_text(type.shape, element_text(type))


def subtypes(type: Type) -> list[Type]:
    """What a resource or variant is known to hold."""
    element = element_text(type) if type.spelling.startswith("tensor<") else ""
    if not element.startswith(_HANDLES) or "<" not in element:
        return []
    scanner = Scanner(element[element.index("<") :])
    return scanner.enclosed("<", lambda: read_type(scanner))


def resource_of(type: Type) -> Type:
    return _from_spelling(f"tensor<!tf_type.resource<{type_text(type)}>>")


CONTROL = Type(spelling="!tf_executor.control")
TOKEN = Type(spelling="!tf_executor.token")
