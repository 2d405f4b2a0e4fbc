"""Layers after Keras' own `quantize` keep their numbers and their size. One model has them all."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import prelite
from fixtures import oracle
from prelite_passes.constants.grids import as_integers

pytestmark = pytest.mark.skipif(
    not hasattr(keras.quantizers, "Int4QuantizationConfig"), reason="this Keras has no int4 groups"
)


def test_each_kind_of_layer_is_right_and_small(tmp_path):
    keras.utils.set_random_seed(0)
    layers, per_channel = keras.layers, keras.quantizers.Int4QuantizationConfig(block_size=-1)
    unit = keras.initializers.RandomNormal(stddev=1)
    x, ids = keras.Input((2, 300), name="x"), keras.Input((2,), dtype="int32", name="ids")
    kinds = {  # Each bias is all zeros, and the converter would lose a ReLU behind such a one.
        "int8": (layers.Dense(200, "relu"), x, {"mode": "int8"}),
        "groups": (layers.Dense(401, "relu"), x, {"mode": "int4"}),
        "channels": (layers.Dense(400, "relu"), x, {"config": per_channel}),
        "heads": (layers.EinsumDense("abc,cde->abde", (2, 4, 100)), x, {"mode": "int4"}),
        "table8": (layers.Embedding(200, 256, unit), ids, {"mode": "int8"}),
        "table4": (layers.Embedding(400, 256, unit), ids, {"mode": "int4"}),
        "float8": (layers.Dense(3), x, {"mode": "float8"}),
    }
    model = keras.Model([x, ids], {name: layer(at) for name, (layer, at, _) in kinds.items()})
    for layer, _, options in kinds.values():
        layer.quantize(**options)
    model.export(tmp_path, verbose=False)
    result = prelite.convert(tmp_path)
    assert result.report.verification.status == "passed"
    calls = [{"x": oracle.normal(n, 2, 300), "ids": np.int32([[0, 199]] * n)} for n in (1, 3)]
    oracle.assert_matches(result.content, oracle.source(tmp_path), calls, limit=1e-5)
    # Any one layer with twice its bits would add over 50 kB.
    assert len(result.content) < sum(np.asarray(each).nbytes for each in model.weights) + 50_000


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(8, 128))
def test_groups_with_zero_points_are_found_again(seed, count, size):
    random = np.random.default_rng(seed)
    steps = random.integers(-8, 8, (count, size)) - random.integers(-8, 8, (count, 1))
    weights = np.float32(steps) * np.float32(10 ** random.uniform(-6, 3, (count, 1)))
    stored, quantization = as_integers(weights, 0, bits=4)
    assert -8 <= stored.min() <= stored.max() <= 7
    np.testing.assert_allclose(quantization.dequantize(stored), weights, rtol=5e-7)
    weights[-1, :3] = 1, 2, 16
    assert as_integers(weights, 0, bits=4) is None
