"""Ops that treat their operands' axes alike."""

from prelite_passes.ops.tfl import with_counterparts

UNARY = frozenset(
    {"Abs", "Acos", "Angle", "Asin", "Atan", "Cast", "Ceil", "CheckNumerics", "ComplexAbs"}
    | {"Conj", "Cos", "Cosh", "Elu", "Erf", "Exp", "Expm1", "Floor", "Imag", "IsFinite", "IsInf"}
    | {"IsNan", "LeakyRelu", "Log", "Log1p", "LogicalNot", "Neg", "OnesLike", "Real"}
    | {"Reciprocal", "Relu", "Relu6", "Rint", "Round", "Rsqrt", "Selu", "Sigmoid", "Sign", "Sin"}
    | {"Sinh", "Softplus", "Softsign", "Sqrt", "Square", "Tan", "Tanh", "ZerosLike"}
)
BROADCASTING = frozenset(
    {"Add", "AddN", "AddV2", "Atan2", "ClipByValue", "Complex", "Div", "DivNoNan", "Equal"}
    | {"FloorDiv", "FloorMod", "Greater", "GreaterEqual", "Less", "LessEqual", "LogicalAnd"}
    | {"LogicalOr", "Maximum", "Minimum", "Mul", "MulNoNan", "NotEqual", "Pow", "RealDiv"}
    | {"SelectV2", "SquaredDifference", "Sub"}
)
MORE_UNARY = frozenset(
    {"Acosh", "Asinh", "Atanh", "Digamma", "Erfc", "Lgamma"}
    | {"FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars"}
)
MORE_BROADCASTING = frozenset(
    {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "Mod", "RightShift", "TruncateDiv"}
    | {"TruncateMod", "Xdivy", "Xlog1py", "Xlogy"}
)
"""These two sets hold rarer ops of the same kinds, which only streaming has to tell apart."""
BROADCASTING_IN_BOTH_DIALECTS = frozenset(with_counterparts(BROADCASTING))
REDUCTIONS = frozenset({"All", "Any", "Max", "Mean", "Min", "Prod", "Sum"})
RESHAPES = frozenset({"ExpandDims", "Reshape", "Squeeze"})
RESHAPES_AND_COPIES = RESHAPES | {
    *("EnsureShape", "Identity", "PreventGradient", "Snapshot", "StopGradient")
}
"""These ops give the elements of their first operand, in the same order."""
FILLERS = {"ZerosLike": 0, "OnesLike": 1}
"""The ops that fill their operand's shape with one number, each with that number."""
CUDNN_OPS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
