"""The LiteRT worker's job: run a file on the GPU back end in float16, which is its default."""

from prelite.runtimes import gpu
from prelite.runtimes.session import Invoke


def start(content: bytes) -> Invoke:
    return gpu.start(content, in_float16=True)
