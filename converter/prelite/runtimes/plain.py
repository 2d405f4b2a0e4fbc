"""The interpreter without XNNPACK, which tells a file's faults apart from a back end's."""

from ai_edge_litert.interpreter import OpResolverType

from prelite.runtimes import interpreter
from prelite.runtimes.session import Invoke


def start(content: bytes) -> Invoke:
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return interpreter.start(content, experimental_op_resolver_type=resolver)
