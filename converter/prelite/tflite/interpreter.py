"""The LiteRT worker's job: run a TFLite file as an application would."""

import re
from collections.abc import Sequence

from ai_edge_litert.interpreter import Interpreter

from prelite.tflite.calls import Call, Outcome, Refusal

_LACKS_KERNEL = re.compile(r"unresolved custom op|Select TensorFlow op")


def run(content: bytes, calls: Sequence[Call]) -> list[Outcome]:
    """Make the calls in order on one new interpreter, so that any state carries over."""
    interpreter = Interpreter(model_content=content)
    outcomes: list[Outcome] = []
    for call in calls:
        try:
            outcomes.append(interpreter.get_signature_runner(call.signature)(**call.inputs))
        except (RuntimeError, ValueError) as error:
            reason = " ".join(str(error).split())
            outcomes.append(Refusal(reason, lacks_kernel=bool(_LACKS_KERNEL.search(reason))))
    return outcomes
