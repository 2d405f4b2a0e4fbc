"""Many samples are verified in batches, in memory that does not grow with their number."""

import tracemalloc

import numpy as np
import pytest

import prelite
from fixtures.small_files import Graph
from prelite.verification import batches

SAMPLES = np.random.default_rng(0).uniform(-1, 1, (100, 4)).astype(np.float32)
BYTES_OF_A_RESULT = 4 << 14


def widening(activation="NONE", gain=1):
    """Its result reaches 6, where RELU6 clips, only on a sample far beyond the others."""
    graph = Graph()
    weights = gain * graph.random.uniform(0.1, 1, (BYTES_OF_A_RESULT // 4, 4))
    return graph.finish(y=graph.dense(graph.input("x", (1, 4)), weights, activation=activation))


@pytest.fixture(autouse=True)
def ten_samples_in_a_batch(monkeypatch):
    monkeypatch.setattr(batches, "_BYTES_IN_A_BATCH", 10 * (BYTES_OF_A_RESULT + 16))


@pytest.mark.parametrize("count", [15, 16, 41, 100])
def test_each_sample_is_compared_once(count):
    result = prelite.verify(widening(), widening(), inputs=SAMPLES[:count])
    assert (result.status, len(result.calls)) == ("passed", count)


@pytest.mark.parametrize("number", [0, 9, 10, 99])
def test_a_fault_on_one_sample_fails_and_is_numbered(number):
    samples = SAMPLES.copy()
    samples[number] = 9
    with pytest.raises(prelite.PreliteError, match=f"call {number + 1} "):
        prelite.verify(widening("RELU"), widening("RELU6"), inputs=samples)


def test_one_conclusive_batch_proves_a_float_file():
    samples = SAMPLES.copy()
    samples[:90] = 0
    assert prelite.verify(widening(), widening(), inputs=samples).status == "passed"
    assert prelite.verify(widening(), widening(), inputs=samples[:90]).status == "partial"


def test_memory_does_not_grow_with_the_samples():
    def peak(samples):
        tracemalloc.start()
        prelite.verify(file, file, inputs=samples)
        _, highest = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return highest

    file = widening()
    assert peak(SAMPLES) - peak(SAMPLES[:20]) < 0.1 * 80 * BYTES_OF_A_RESULT
