"""Verification on the GPU back end catches what the CPU does not show."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import prelite
from fixtures import gpu
from fixtures.small_files import Graph
from prelite.formats.tflite.reader import read_tflite
from prelite.runtimes import litert
from prelite_passes.targets.gpu import GPU
from prelite_passes.tflite.work import share_left_to_the_cpu


@pytest.fixture(autouse=True)
def adapter():
    gpu.require_adapter()


def dense_file(gain=1.0):
    graph = Graph()
    weights = graph.random.normal(size=(2, 8, 8))
    hidden = graph.dense(graph.input("x", (1, 8)), gain * weights[0], activation="RELU")
    return graph.finish(y=graph.dense(hidden, weights[1] / gain))


def test_a_file_that_is_right_in_both_precisions_passes():
    verification = prelite.convert(dense_file(), runtime="gpu").report.verification
    assert verification.status == "passed" and "right on the GPU too" in verification.notes[-1]


def test_an_overflow_in_float16_is_a_doubt():
    verification = prelite.convert(dense_file(gain=3e4), runtime="gpu").report.verification
    assert verification.status == "partial" and "in float16" in verification.notes[-1]


def test_a_file_that_only_the_gpu_gets_wrong_fails():
    """`verify` takes the file as it is, so no rule mends the exclusive sum."""
    graph = Graph()
    options = schema.CumsumOptionsT(exclusive=True)
    content = graph.finish(
        y=graph.op("CUMSUM", graph.input("x", (1, 8, 4)), np.array(1), options=options)
    )
    assert prelite.verify(content, content).status == "passed"
    with pytest.raises(prelite.PreliteError, match="on the GPU, but not on the CPU"):
        prelite.verify(content, content, runtime="gpu")


def test_the_estimate_of_the_cpus_share_follows_the_back_ends_partitions():
    graph = Graph()
    x = graph.input("x", (1, 4, 4, 4))
    for op in (
        "TANH",
        "LOCAL_RESPONSE_NORMALIZATION",
        "TANH",
        "SIN",
        "COS",
        "LOCAL_RESPONSE_NORMALIZATION",
        "SIN",
        "COS",
    ):
        options = schema.LocalResponseNormalizationOptionsT(1, 1, 1, 1) if "_" in op else None
        x = graph.op(op, x, options=options)
    content = graph.finish(y=x)
    assert litert.gpu.refusals(content)
    assert share_left_to_the_cpu(read_tflite(content), GPU) == 5 / 8
    assert not share_left_to_the_cpu(read_tflite(content), replace(GPU, has_kernel=bool))
