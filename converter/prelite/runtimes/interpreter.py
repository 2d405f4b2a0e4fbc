"""The LiteRT worker's job: run a TFLite file as an application would."""

from collections.abc import Sequence
from functools import cache

from ai_edge_litert.interpreter import Interpreter

from prelite.common.calls import Call, Outcome
from prelite.runtimes.session import Invoke, play
from prelite.tflite import flatbuffer


def start(content: bytes) -> Invoke:
    runner = cache(Interpreter(model_content=content).get_signature_runner)
    return lambda signature, inputs: runner(signature)(**inputs)


def run(content: bytes, calls: Sequence[Call]) -> list[Outcome]:
    """Make the calls in order on one new interpreter, so that any state carries over."""
    invoke = start(content)
    return list(play(flatbuffer.parse(content), invoke, calls))
