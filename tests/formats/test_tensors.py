import numpy as np
import pytest
import tensorflow as tf

from prelite import PreliteError
from prelite.formats import schema
from prelite.formats.graphdef.tensors import read_tensor, write_tensor
from prelite_passes.ir import Tensor

NUMERIC = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
NUMERIC += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def proto(dtype, shape, **fields):
    dims = [{"size": size} for size in shape]
    code = tf.as_dtype(dtype).as_datatype_enum
    return schema.message("TensorProto")(dtype=code, tensor_shape={"dim": dims}, **fields)


def decoded_by_tensorflow(message):
    return tf.io.parse_tensor(message.SerializeToString(), tf.as_dtype(message.dtype)).numpy()


def arrays(dtype):
    counted = (np.arange(6).reshape(2, 3) - 2).astype(dtype)
    scalar = counted[0, 0, ...]
    return [counted, counted.T, counted[:0], scalar, np.broadcast_to(scalar, (2, 2))]


@pytest.mark.parametrize("dtype", NUMERIC)
def test_reading_what_tensorflow_wrote(dtype):
    for array in arrays(dtype):
        content = tf.make_tensor_proto(array).SerializeToString()
        tensor = read_tensor(schema.message("TensorProto").FromString(content))
        np.testing.assert_array_equal(tensor.array, array, strict=True)


@pytest.mark.parametrize("dtype", [*NUMERIC, "S"])
def test_tensorflow_reads_what_was_written(dtype):
    for array in arrays(dtype):
        write_tensor(Tensor.of(array), message := schema.message("TensorProto")())
        assert np.array(decoded_by_tensorflow(message)).tolist() == array.tolist()


@pytest.mark.parametrize(
    ("dtype", "shape", "fields"),
    [
        ("float32", (2, 2), {}),
        ("float32", (2, 2), {"float_val": [1.5]}),
        ("float32", (2, 2), {"float_val": [np.nan, -np.inf]}),
        ("float16", (3,), {"half_val": [0x3C00, 0xC000]}),
        ("int8", (3,), {"int_val": [-128, 127]}),
        ("uint64", (3,), {"uint64_val": [2**64 - 3, 1]}),
        ("complex64", (3,), {"scomplex_val": [1, 2, 3, 4]}),
        ("bool", (3,), {"bool_val": [False, True]}),
        ("string", (2,), {}),
        ("string", (3,), {"string_val": [b"a\0", b"\xff"]}),
    ],
)
def test_listed_elements_are_filled_out_as_tensorflow_does(dtype, shape, fields):
    message = proto(dtype, shape, **fields)
    expected = decoded_by_tensorflow(message)
    np.testing.assert_array_equal(read_tensor(message).array, expected, strict=True)


def test_a_type_that_numpy_lacks_has_no_array():
    assert read_tensor(proto("qint8", (1,), int_val=[1])).array is None


@pytest.mark.parametrize("fields", [{"tensor_content": b"abc"}, {"float_val": [1, 2, 3]}])
def test_elements_must_fit_the_shape(fields):
    with pytest.raises(PreliteError, match="do not fit"):
        _ = read_tensor(proto("float32", (2,), **fields)).array
