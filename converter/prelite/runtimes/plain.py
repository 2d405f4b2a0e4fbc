"""The interpreter without XNNPACK. It tells the faults of a file from those of a backend."""

from ai_edge_litert.interpreter import OpResolverType

from prelite.runtimes import interpreter
from prelite.runtimes.session import Invoke


def start(content: bytes) -> Invoke:
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return interpreter.start(content, experimental_op_resolver_type=resolver)
