"""Constants stay as small as the source stores them. Each model joins many, and converts once."""

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import modules, oracle
from prelite_passes.constants.exact_storage import as_bfloat16, as_float16
from prelite_passes.constants.grids import as_int8

ROW = oracle.normal(256)
SCALES = np.abs(oracle.normal(64)) * 0.01 + 0.001
IDS = np.int32([[0, 255, 7], [100, 7, 31]])


def converted(folder, function, x, owned=(), limit=1e-5, **options):
    """The file, once it has given TensorFlow's results on two calls."""
    model = modules.save(
        folder, owned, serving_default=(function, {"x": tf.TensorSpec.from_tensor(tf.constant(x))})
    )
    content = prelite.convert(model, verify=False, **options).content
    calls = [{"x": x}, {"x": np.flip(x).copy()}]
    oracle.assert_matches(content, oracle.source(model), calls, limit=limit)
    assert "CUSTOM" not in oracle.ops(content)
    return content


def stored(dtype, *shape):
    values = oracle.normal(*shape)
    if "float" in dtype:
        values[0] *= 1e-6  # Float16 cannot hold these as bfloat16 does.
    else:
        values = (values * 30).clip(-128, 127) + 128 * (dtype == "uint8")
    return tf.cast(values, dtype)


def widened(table):
    return tf.cast(table, tf.float32)


def test_large_constants_are_computed_from_small_ones(tmp_path):
    def function(x):
        row, steps = tf.constant(ROW), tf.range(256)
        tiled = tf.tile(row[None], [256, 1])
        constants = {
            "tile": tiled,
            "eye": tf.eye(256),
            "one_hot": tf.one_hot(steps % 7, 256),
            "pad": tf.pad(row[None], [[3, 252], [0, 0]]),
            "outer": tf.tensordot(row, row, 0) + row[:, None] * row,
            "band": 1 - tf.linalg.band_part(tf.ones([256, 256]), 5, 0),
            "range": tf.reshape(tf.range(65536.0), [256, 256]),
        }
        return {name: x + each for name, each in constants.items()} | {
            "broadcast": tf.concat([x, tf.broadcast_to(row, [256, 256])], 0),
            "video": x + tf.broadcast_to(row, [2, 4, 8, 4, 256]),
            "scatter": tf.tensor_scatter_nd_update(tf.zeros([256, 256]), [[3]], x),
            "mask": tf.where(steps[:, None] >= steps, x, -9.0),
            "branch": tf.cond(x[0, 0] > 0, lambda: x * tiled, lambda: x - tiled),
            "small": x * tf.reduce_sum(tiled, 0),
        }

    content = converted(tmp_path, function, oracle.normal(1, 256))
    assert len(content) < 30_000  # Any one of them would take 65 kB or more.
    assert "SUM" not in oracle.ops(content)


def test_grown_weights_are_stored(tmp_path):
    """This is larger than the converter folds by itself."""

    def function(x):
        return {"y": x @ tf.tile(tf.constant(ROW)[None], [2048, 1])}

    content = converted(tmp_path, function, oracle.normal(1, 2048), limit=1e-4)
    assert oracle.ops(content) == {"FULLY_CONNECTED": 1}


def test_tables_keep_their_types(tmp_path):
    dtypes = "int8", "uint8", "int16", "float16", "bfloat16"
    tables = {dtype: stored(dtype, 256, 64) for dtype in dtypes}
    variable = tf.Variable(stored("float16", 256, 32))

    def function(x):
        rows = {
            name: tf.gather((widened(table) - SCALES) * ROW[:, None], x)
            for name, table in tables.items()
        }
        columns = tf.gather(widened(tables["int8"]) * ROW[:, None] + SCALES, x % 64, axis=1)
        return rows | {"columns": columns, "variable": widened(tf.gather(variable, x))}

    content = converted(tmp_path, function, IDS, [variable])
    source_bytes = sum(each.numpy().nbytes for each in (*tables.values(), variable))
    assert len(content) < source_bytes + 15_000


def test_weights_keep_their_types_and_reach_their_layers_as_constants(tmp_path):
    kernel = tf.Variable(stored("int8", 3, 3, 32, 64))
    unsigned, halves = stored("uint8", 288, 64), stored("float16", 288, 64)

    def function(x):
        flat = tf.reshape(x, [1, 288])
        return {
            "int8": tf.nn.conv2d(x, widened(kernel) * 0.3, 1, "SAME") * SCALES + SCALES,
            "uint8": flat @ ((widened(unsigned) - 120) * SCALES),
            "float16": flat @ (widened(halves) * SCALES),
            "one_scale": tf.reshape(x, [1, 1, 288]) @ (widened(halves) * -0.3),
        }

    content = converted(tmp_path, function, oracle.normal(1, 3, 3, 32), [kernel])
    assert len(content) < 288 * 64 * 4 + 8_000
    ops = oracle.ops(content)
    assert (ops["CONV_2D"], ops["FULLY_CONNECTED"], ops["MUL"]) == (1, 3, 2)
    assert ops.keys() == {"CONV_2D", "FULLY_CONNECTED", "MUL", "DEQUANTIZE", "RESHAPE"}


def repeated_rows(x):
    row = tf.constant(ROW)
    return {"y": tf.concat([x * tf.broadcast_to(row, [64, 256]), tf.tile(row[None], [64, 1])], 0)}


def test_micro_stores_what_would_take_its_arena(tmp_path):
    content = converted(tmp_path, repeated_rows, oracle.normal(64, 256), runtime="micro")
    assert oracle.ops(content) == {"MUL": 1, "CONCATENATION": 1}
    assert len(content) < 64 * 256 * 4 + 4_000


def test_an_int8_file_tiles_at_run_time(tmp_path):
    x = oracle.normal(64, 256)
    options = {
        "quantize": "int8",
        "calibration": np.concatenate([x, np.flip(x)]).reshape(2, 64, 256),
    }
    content = converted(tmp_path, repeated_rows, x, limit=0.03, **options)
    assert len(content) < 5_000


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_integers_are_recognized_behind_their_scales(axis):
    integers = np.random.default_rng(0).integers(-20, 236, (64, 64)).astype(np.float32)
    integers[3] = 0
    scales = np.float32(0.013) if axis is None else np.expand_dims(SCALES - 0.005, 1 - axis)
    weights = np.float32(integers * scales)
    found, quantization = as_int8(weights)
    assert (found.dtype, quantization.axis) == (np.int8, axis)
    np.testing.assert_allclose(quantization.dequantize(found), weights, rtol=5e-7)
    weights[5, 5] *= 1.00001
    assert as_int8(weights) is None


def test_what_would_be_rounded_is_not_narrowed():
    assert as_int8(np.arange(257, dtype=np.float32)[None]) is None
    assert as_int8(np.float32([[1, np.inf] * 8])) is None
    assert [as_float16(np.float32([1, each])) for each in (0.1, 1e5, 1e-9)] == [None] * 3
    assert as_bfloat16(np.float32([1, 257])) is None
