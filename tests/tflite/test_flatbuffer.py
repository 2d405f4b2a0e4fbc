"""The corners of the TFLite schema, on files that are built here."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from prelite.tflite import flatbuffer
from prelite.tflite.subgraph import Subgraph
from prelite_passes.errors import PreliteError

START, WEIGHTS, OPTIONS = 1024, b"weights", b"opt"


def stored_outside():
    op = schema.OperatorT(
        largeCustomOptionsOffset=START + len(WEIGHTS), largeCustomOptionsSize=len(OPTIONS)
    )
    model = schema.ModelT(
        subgraphs=[schema.SubGraphT(operators=[op])],
        buffers=[schema.BufferT(), schema.BufferT(offset=START, size=len(WEIGHTS))],
    )
    return flatbuffer.serialize(model).ljust(START, b"\0") + WEIGHTS + OPTIONS


def test_what_lay_outside_moves_in_and_is_aligned():
    content = flatbuffer.serialize(flatbuffer.parse(stored_outside()))
    assert len(content) < START
    assert content.index(WEIGHTS) % 16 == content.index(OPTIONS) % 16 == 0


@pytest.mark.parametrize("lost", [1, len(OPTIONS) + 1])
def test_a_file_that_ends_within_those_parts_is_refused(lost):
    with pytest.raises(PreliteError, match="cut off"):
        flatbuffer.parse(stored_outside()[:-lost])


@pytest.mark.parametrize(
    ("type", "before", "after"),
    [("FLOAT32", "1.5.0", "1.14.0"), ("INT16", "1.14.0", "2.4.0"), ("INT16", "2.12.0", "2.12.0")],
)
def test_an_added_op_raises_the_oldest_runtime(type, before, after):
    tensors = [schema.TensorT(shape=[1], type=getattr(schema.TensorType, type)) for _ in range(2)]
    graph = schema.SubGraphT(tensors=tensors, operators=[schema.OperatorT()])
    claim = schema.BufferT(np.frombuffer(before.encode().ljust(16, b"\0"), np.uint8))
    model = schema.ModelT(
        operatorCodes=[],
        subgraphs=[graph],
        buffers=[schema.BufferT(), claim],
        metadata=[schema.MetadataT(name=b"min_runtime_version", buffer=1)],
    )
    Subgraph(model, graph).copy_before(graph.operators[0], 0, 1)
    assert bytes(claim.data) == after.encode().ljust(16, b"\0")
