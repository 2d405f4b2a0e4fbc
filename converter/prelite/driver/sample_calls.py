"""Turning the user's samples into calls of a model."""

from prelite.common.calls import Call, numbered
from prelite.common.lazy import mapped
from prelite.samples import Samples
from prelite.verification.streams import Chunker


def sample_calls(samples: Samples, chunker: Chunker) -> dict[str, list[Call]]:
    """Return each signature's calls. A stream's calls are cropped to whole chunks."""
    calls = samples.calls().items()
    return {name: numbered(name, mapped(chunker.cropped, own)) for name, own in calls}
