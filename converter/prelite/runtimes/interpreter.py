"""The LiteRT worker's job: run a TFLite file as an application would."""

from functools import cache

from ai_edge_litert.interpreter import Interpreter

from prelite.runtimes.session import Invoke


def start(content: bytes) -> Invoke:
    runner = cache(Interpreter(model_content=content).get_signature_runner)
    return lambda signature, inputs: runner(signature)(**inputs)
