"""Tables, numbers as text, split arrays and narrow variables, in LiteRT beside TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import modules, oracle
from fixtures.rule_examples import runner

v1, as_string = tf.compat.v1, tf.strings.as_string
MutableTable = tf.lookup.experimental.MutableHashTable
WORDS = tf.TensorSpec([None], tf.string)
WORD_CALLS = [{"x": np.array(each)} for each in ([b"dog", b"ox", b"cat", b"eel"], [b"cat"])]


def static_table(keys, values, default):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def assert_equal_results(folder, calls):
    content = prelite.convert(folder, verify=False).content
    assert "CUSTOM" not in oracle.ops(content)
    lite, source = runner(content)("serving_default"), oracle.source(folder)
    for inputs in calls:
        actual = lite(**inputs)
        for name, expected in source(**inputs).items():
            assert actual[name].shape == expected.shape, name
            assert actual[name].tolist() == expected.numpy().tolist(), name


def test_tables_of_every_kind(tmp_path):
    vectors = MutableTable(tf.string, tf.float32, [0.5, 1.5])
    vectors.insert(tf.constant(["cat", "dog"]), modules.weights(2, 2))
    dense = tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, "", "eel?")
    dense.insert(["cat", "dog", "ox"], tf.constant([4, 5, 6], tf.int64))
    dense.remove(tf.constant(["ox"]))
    by_id = MutableTable(tf.int64, tf.float32, 9.0)
    by_id.insert(tf.constant([4, -1], tf.int64), [1.0, 2.0])
    small, names = static_table(["cat"], [3], 0), static_table(tf.constant([3]), ["three"], "?")
    empty = MutableTable(tf.string, tf.int64, 7)

    def function(x):
        ids = dense.lookup(x)
        return {
            "vectors": vectors.lookup(x),
            "ids": ids,
            "in_a_loop": tf.map_fn(by_id.lookup, ids, fn_output_signature=tf.float32),
            "names": names.lookup(small.lookup(x)),
            "empty": empty.lookup(x),
            "size": dense.size(),
        }

    tables = [vectors, dense, by_id, small, names, empty]
    folder = modules.save(tmp_path, tables, serving_default=(function, {"x": WORDS}))
    assert_equal_results(folder, WORD_CALLS)


def test_tables_of_tensorflow_1(tmp_path):
    with v1.Session(graph=tf.Graph()) as session:
        x, outputs, fillers = v1.placeholder(tf.string, [None]), {}, []
        ids, missing = tf.constant([1, 2], tf.int64), tf.constant(0, tf.int64)
        for keys, create, fill in (
            (["cat", "dog"], tf.raw_ops.HashTable, tf.raw_ops.InitializeTable),
            (["ox", "cat"], tf.raw_ops.HashTable, tf.raw_ops.InitializeTable),
            (["eel", "ox"], tf.raw_ops.MutableHashTable, tf.raw_ops.LookupTableInsert),
        ):
            table = create(key_dtype=tf.string, value_dtype=tf.int64)
            fillers.append(fill(table_handle=table, keys=keys, values=ids))
            found = tf.raw_ops.LookupTableFind(table_handle=table, keys=x, default_value=missing)
            outputs[keys[0]] = found
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        signatures = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, outputs)}
        builder.add_meta_graph_and_variables(
            session, ["serve"], signatures, main_op=(start := tf.group(fillers))
        )
        builder.save()
        session.run(start)
        content = prelite.convert(tmp_path / "model", verify=False).content
        oracle.assert_matches(content, lambda **at: session.run(outputs, {x: at["x"]}), WORD_CALLS)
    prelite.prepare(tmp_path / "model", tmp_path / "prepared")
    oracle.assert_matches(content, oracle.source(tmp_path / "prepared"), WORD_CALLS)


def test_a_table_that_a_signature_writes_is_refused(tmp_path):
    table = MutableTable(tf.string, tf.int64, 0)

    def count(x):
        table.insert(x, table.lookup(x) + 1)
        return table.lookup(x)

    with pytest.raises(prelite.PreliteError, match="MutableHashTableV2"):
        prelite.convert(modules.save(tmp_path, table, serving_default=(count, {"x": WORDS})))


def test_numbers_as_text(tmp_path):
    """Each key is tried on the floats on both sides of the two ends of its rounding interval."""
    centres = np.round(np.random.default_rng(0).normal(0, 9, 20), 2)
    centres = np.array([*centres, 0.12, 0.13, 0.0])  # 0.125 is a tie, which goes to the even digit.
    keys = [*(f"{each:.2f}" for each in centres), "-0.00", "nan", "-inf", "2.0", "07", "-3", "word"]
    table = static_table(keys, tf.range(1, len(keys) + 1, dtype=tf.int64), 0)
    short = static_table(["0.12", "1e+02", "12"], [0.5, 1.5, 2.5], 0.0)

    def function(x, wide, n):
        return {
            "floats": table.lookup(tf.reshape(as_string(x, precision=2), [-1, 1])),
            "shortest": short.lookup(as_string(x, precision=2, shortest=True)),
            "float64": table.lookup(as_string(wide, precision=2)),
            "integers": table.lookup(as_string(n)),
            "classes": as_string(tf.tile(tf.range(3)[None], [tf.size(n), 1])),
            "constants": as_string(tf.range(2)),
            "bounded": as_string(tf.where(n > 0, n % 5 + 1, tf.clip_by_value(n, -4, 0) - 1)),
        }

    def near_ends(dtype):
        ends = np.concatenate([centres - 0.005, centres + 0.005]).astype(dtype)
        special = [0.0, -0.0, -1e-9, 2.0, 99.7, 104, 106, 12.4, np.nan, np.inf, -np.inf]
        around = np.nextafter(ends, -np.inf), ends, np.nextafter(ends, np.inf)
        return np.concatenate([*around, special], dtype=dtype)

    types = {"x": tf.float32, "wide": tf.float64, "n": tf.int32}
    specs = {name: tf.TensorSpec([None], dtype) for name, dtype in types.items()}
    folder = modules.save(tmp_path, [table, short], serving_default=(function, specs))
    n = np.array([7, -3, 0, 4, 5, 2**31 - 1, -(2**31)], np.int32)
    assert_equal_results(folder, [{"x": near_ends("f4"), "wide": near_ends("f8"), "n": n}])


def test_split_arrays_narrow_variables_and_empty_decodings(tmp_path):
    dtypes = "float16", "bfloat16", "float64", "int16", "int8"
    totals = {dtype: tf.Variable(tf.cast([1, 2], dtype)) for dtype in dtypes}

    def function(x, lengths):
        def split(lengths):
            return tf.TensorArray(tf.float32, 3, infer_shape=False).split(x, lengths)

        def step(at, total):
            totals["float16"].assign_sub(tf.ones(2, tf.float16))
            return at + 1, total * 2 + tf.reshape(tf.reduce_sum(uneven.read(at), 0), [2])

        uneven = split(lengths)
        (decoded,), _ = tf.nn.ctc_greedy_decoder(tf.reshape(x, [3, 2, 2]), [3, 3])
        return {
            "read": uneven.read(1),
            "joined": uneven.concat(),
            "in_a_loop": tf.while_loop(lambda at, _: at < uneven.size(), step, (0, x[0]))[1],
            "in_a_branch": tf.cond(x[0, 0] > 3, lambda: uneven.read(0), lambda: uneven.read(2)),
            "written": split([2, 2, 2]).write(1, x[:2] * 2).stack(),
            "decoded": tf.sparse.to_dense(decoded, -1),
            **{k: tf.cast(v.assign_add(tf.cast(x[5], k)), tf.float32) for k, v in totals.items()},
        }

    specs = {"x": tf.TensorSpec([6, 2]), "lengths": tf.TensorSpec([3], tf.int64)}
    folder = modules.save(tmp_path, totals, serving_default=(function, specs))
    blank = np.arange(12, dtype=np.float32).reshape(6, 2) * 6  # Twice, this overflows int8.
    one_label = np.concatenate([blank[:1, ::-1], blank[1:]])
    calls = {"x": one_label, "lengths": [1, 2, 3]}, {"x": blank, "lengths": [4, 0, 2]}
    assert_equal_results(folder, [{k: np.array(v) for k, v in each.items()} for each in calls])
