"""Complex arithmetic as arithmetic on real and imaginary parts."""

from collections.abc import Callable
from dataclasses import dataclass

from prelite_passes.analysis.inference import Analysis
from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.ir import Builder, DType, Function, Module, Node, Rewriter, Type, Value, walk
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.ir.types import COMPLEX64, FLOAT32, INT32
from prelite_passes.lowering import fourier
from prelite_passes.lowering.fourier import Parts
from prelite_passes.pipeline import Context, Pass


@dataclass(frozen=True)
class LowerComplex(Pass):
    """Compute with real and imaginary parts, in place of the complex ops that TFLite lacks.

    It rewrites the way from real values to real values: casts, `Complex`, arithmetic, `Exp`, moves,
    `ComplexAbs`, `Angle`, `RFFT` and `IRFFT`. The complex ops are left for `simplify` to drop.
    """

    name = "lower-complex"

    def run(self, module: Module, context: Context) -> None:
        values = (v for each in module.all_functions() for node in walk(each) for v in node.outputs)
        if any(map(_is_complex, [*module.feeds, *values])):
            analysis = Analysis(module, context)
            for function in analysis.functions:
                if not is_guarded(function):
                    with Rewriter(module, function) as rewriter:
                        _Lowering(analysis, rewriter, context).lower(function)


def _is_complex(value: Value) -> bool:
    return value.type.dtype == COMPLEX64


def _squared_size(b: Builder, z: Parts) -> Value:
    return b.op("AddV2", b.op("Square", z[0]), b.op("Square", z[1]))


def _conjugate(b: Builder, z: Parts) -> Parts:
    return z[0], b.op("Neg", z[1])


def _is_zero(value: Value) -> bool:
    tensor = value.node.attrs.get("value") if value.node.op == "Const" else None
    return value.node.op == "ZerosLike" or (tensor is not None and not tensor.array.any())


def _multiply(b: Builder, z: Parts, w: Parts) -> Parts:
    """No product with zero is made: the converter folds one wrongly if its shape is open."""

    def total(*terms: tuple[Value, Value, str]) -> Value | None:
        result = None
        for left, right, op in terms:
            if not (_is_zero(left) or _is_zero(right)):
                product = b.op("Mul", left, right)
                alone = b.op("Neg", product) if op == "Sub" else product
                result = b.op(op, result, product) if result else alone
        return result

    real = total((z[0], w[0], "AddV2"), (z[1], w[1], "Sub"))
    imaginary = total((z[0], w[1], "AddV2"), (z[1], w[0], "AddV2"))
    zeros = b.op("ZerosLike", real or imaginary or b.op("AddV2", z[0], w[0]))
    return real or zeros, imaginary or zeros


def _divide(b: Builder, z: Parts, w: Parts) -> Parts:
    (real, imaginary), size = _multiply(b, z, _conjugate(b, w)), _squared_size(b, w)
    return b.op("RealDiv", real, size), b.op("RealDiv", imaginary, size)


def _exp(b: Builder, z: Parts) -> Parts:
    if _is_zero(z[0]):
        return b.op("Cos", z[1]), b.op("Sin", z[1])
    size = b.op("Exp", z[0])
    return b.op("Mul", size, b.op("Cos", z[1])), b.op("Mul", size, b.op("Sin", z[1]))


def _complex(b: Builder, real: Value, imaginary: Value) -> Parts:
    """Each part is broadcast against the other."""
    zeros = b.op("ZerosLike", real), b.op("ZerosLike", imaginary)
    return b.op("AddV2", real, zeros[1]), b.op("AddV2", imaginary, zeros[0])


_TO_COMPLEX: dict[str, Callable[..., Parts]] = {
    "Cast": lambda b, real: (x := b.op("Cast", real, to=FLOAT32), b.op("ZerosLike", x)),
    "Complex": _complex,
    "Conj": _conjugate,
    "Exp": _exp,
    "Mul": _multiply,
    "RealDiv": _divide,
    "Square": lambda b, z: _multiply(b, z, z),
}
_TO_REAL: dict[str, Callable[[Builder, Parts], Value]] = {
    "Angle": lambda b, z: b.op("Atan2", z[1], z[0]),
    "Cast": lambda b, z: z[0],
    "ComplexAbs": lambda b, z: b.op("Sqrt", _squared_size(b, z)),
    "Imag": lambda b, z: z[1],
    "Real": lambda b, z: z[0],
    "Shape": lambda b, z: b.op("Shape", z[0], to=INT32),
}
_LINEAR = (
    *("Add", "AddV2", "AddN", "Sub", "Neg", "Sum", "Mean", "Identity", "EnsureShape", "ZerosLike"),
    *("Reshape", "Transpose", "ExpandDims", "Squeeze", "StridedSlice", "Slice", "GatherV2", "Pad"),
    *("ConcatV2", "Pack", "Unpack", "Split", "SplitV", "ReverseV2", "Tile", "SelectV2"),
)
"""The same op on each part gives that part of the result."""


class _Lowering:
    def __init__(self, analysis: Analysis, rewriter: Rewriter, context: Context) -> None:
        self._analysis = analysis
        self._rewriter = rewriter
        self._remarks = context.remarks
        self._parts: dict[Value, Parts] = {}

    def lower(self, function: Function) -> None:
        for node in in_execution_order(function.body):
            if node.outputs and _is_complex(node.output):
                if not self._analysis[node.output].constant:
                    self._parts.update(zip(node.outputs, self._split(node), strict=False))
            elif node.inputs and _is_complex(node.inputs[0]) and (real := self._real(node)):
                self._rewriter.replace(node, [real])
                self._remarks.count("complex ops lowered")

    def _of(self, value: Value, builder: Builder) -> Parts:
        if value not in self._parts:
            array = self._analysis[value].array
            self._parts[value] = (
                fourier.parts_of(builder, value)
                if array is None
                else (builder.value(array.real.copy()), builder.value(array.imag.copy()))
            )
        return self._parts[value]

    def _split(self, node: Node) -> list[Parts]:
        """The parts of each output; nothing if the op has to stay complex."""
        builder = self._rewriter.before(node)
        if node.op == "RFFT":
            sizes = self._transform_sizes(node)
            if sizes is None or fourier.is_built_in(sizes[1]):
                return []
            return [fourier.forward(builder, node.inputs[0], *sizes)]
        if node.op == "Cast" and str(node.inputs[0].type.dtype).startswith("complex"):
            return [self._of(node.inputs[0], builder)] if _is_complex(node.inputs[0]) else []
        if node.op not in _TO_COMPLEX and node.op not in _LINEAR:
            return []
        operands = [self._of(v, builder) if _is_complex(v) else v for v in node.inputs]
        if node.op in _TO_COMPLEX:
            return [_TO_COMPLEX[node.op](builder, *operands)]
        attrs = node.attrs.without("T", "Tparams", "name", *filter(_is_private, node.attrs))
        types = [Type(FLOAT32)] * len(node.outputs)
        real, imaginary = (
            builder.node(
                node.op, [v if isinstance(v, Value) else v[i] for v in operands], types, **attrs
            )
            for i in (0, 1)
        )
        return list(zip(real.outputs, imaginary.outputs, strict=True))

    def _real(self, node: Node) -> Value | None:
        builder, operand = self._rewriter.before(node), node.inputs[0]
        if node.op == "IRFFT" and (sizes := self._transform_sizes(node)):
            return fourier.inverse(builder, self._of(operand, builder), *sizes)
        is_built_in = node.op in ("Real", "Imag", "Shape") and operand not in self._parts
        if node.op not in _TO_REAL or is_built_in:
            return None
        value, dtype = (
            _TO_REAL[node.op](builder, self._of(operand, builder)),
            node.output.type.dtype,
        )
        if value.type.dtype == dtype or not isinstance(dtype, DType):
            return value
        return builder.op("Cast", value, to=dtype)

    def _transform_sizes(self, node: Node) -> tuple[int, int] | None:
        """The size of the operand's last axis and the transform's length, if both will do."""
        size = (self._analysis[node.inputs[0]].shape or [None])[-1]
        length = self._analysis[node.inputs[1]].scalar()
        if not size or not isinstance(length, int) or length < 1:
            return None
        is_exact = fourier.is_built_in(length) and size == length // 2 + 1
        return (
            (size, length) if is_exact or max(size, length) <= fourier.MAX_MATRIX_LENGTH else None
        )


def _is_private(key: str) -> bool:
    return key.startswith("_")
