"""The interpreter without XNNPACK. It tells the faults of a file from those of a backend."""

from functools import cache

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from prelite.runtimes.session import Invoke


def start(content: bytes) -> Invoke:
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    runner = cache(interpreter.get_signature_runner)
    return lambda signature, inputs: runner(signature)(**inputs)
