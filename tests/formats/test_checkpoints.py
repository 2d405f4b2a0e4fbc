"""A TensorFlow 1 `.meta` graph with its checkpoint."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures.modules import weights
from fixtures.oracle import assert_matches, normal
from prelite.formats.checkpoint_files import checkpoint_files
from prelite.formats.locating import Kind, locate
from prelite.formats.meta_graph import read_meta_graph

v1 = tf.compat.v1
A, B, C = weights(4, 3), weights(3), weights(3, 2)
DATA = "data-00000-of-00001"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Both kinds of variable, one in parts, one under another key, and a table."""
    folder = tmp_path_factory.mktemp("runs")
    with v1.Session(graph=tf.Graph()) as session:
        x = v1.placeholder("float32", [None, 4], "x")
        in_parts = {"partitioner": v1.fixed_size_partitioner(2), "use_resource": False}
        a = v1.get_variable("a", [4, 3], **in_parts)
        b, c = v1.Variable(B, name="b", use_resource=False), v1.Variable(C, name="c")
        y = tf.matmul(tf.tanh(x @ tf.convert_to_tensor(a) + b), c, name="y")
        tf.add(y, v1.Variable(1.0, False, name="unsaved"), "shifted")
        loss = tf.reduce_sum(tf.square(y - v1.placeholder("float32", [None, 2])))
        v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        tf.io.write_file(str(folder / "written"), "never")
        session.run(v1.global_variables_initializer())
        session.run([part.assign(rows) for part, rows in zip(a, np.split(A, 2), strict=True)])
        saved = {"a": list(a), "b/average": b, "c": c}
        (folder / "old").mkdir()
        v1.train.Saver(saved, write_version=1).save(session, str(folder / "old" / "m"))
        saver = v1.train.Saver(saved)
        saver.save(session, str(folder / "new" / "m"), 10)
        session.run(b.assign(2 * B))
        saver.save(session, str(folder / "new" / "m"), 9, write_meta_graph=False)
    return folder


@pytest.fixture
def copy(runs, tmp_path):
    return shutil.copytree(runs / "new", tmp_path / "copy")


def test_the_latest_checkpoint_of_a_folder_converts(copy, runs):
    meta_graph = v1.MetaGraphDef.FromString((file := copy / "m-10.meta").read_bytes())
    next(node for node in meta_graph.graph_def.node if node.name == "b").op = "Variable"
    file.write_bytes(meta_graph.SerializeToString())  # As TensorFlow wrote it before 1.0.
    content = prelite.convert(copy, fetches=["y"], verify=False).content
    assert_matches(content, lambda x: {"y": np.tanh(x @ A + 2 * B) @ C}, [{"x": normal(2, 4)}])
    assert not (runs / "written").exists()


def test_a_checkpoint_of_version_1(runs):
    assert locate(runs / "old" / "m").kind is Kind.META_GRAPH
    variables = read_meta_graph(runs / "old" / "m", [], ["y"]).module.variables
    for name, value in {"a/part_1": A[2:], "b": B, "c": C}.items():
        np.testing.assert_array_equal(variables[name].array, value)


@pytest.mark.parametrize(
    ("name", "stem"),
    [("m-10.meta", "m-10"), ("m-10", "m-10"), ("m-9.index", "m-9"), (f"m-9.{DATA}", "m-9")],
)
def test_any_of_its_files_names_a_checkpoint(runs, name, stem):
    assert locate(runs / "new" / name).kind is Kind.META_GRAPH
    assert checkpoint_files(runs / "new" / name).stem == stem


@pytest.mark.parametrize(
    "path", ["{}/\\303\\251-9", "../new/é-9", "C:\\\\runs\\\\\\303\\251-9", "D:\\new\\é-9"]
)
def test_the_checkpoint_file_names_only_what_lies_beside_it(copy, runs, path):
    for file in copy.glob("m-*"):
        file.rename(file.with_name(file.name.replace("m-", "é-")))
    text = f'\ufeffmodel_checkpoint_path: "{path.format(runs / "new")}"\r\n'
    (copy / "checkpoint").write_bytes(text.encode())
    files = checkpoint_files(copy / "checkpoint")
    assert (files.meta_graph, files.stem) == (copy / "é-10.meta", "é-9")


@pytest.mark.parametrize(
    ("fetches", "cause"),
    [([], "--fetch, such as y$"), (["shifted"], "not restore the variable 'unsaved'.*--feed")],
)
def test_what_a_graph_lacks_is_named(copy, fetches, cause):
    def without_shifted(nodes):
        return [node for node in nodes if fetches or node.name != "shifted"]

    meta_graph = v1.MetaGraphDef.FromString((file := copy / "m-10.meta").read_bytes())
    kept = v1.GraphDef(node=without_shifted(meta_graph.graph_def.node))
    meta_graph.graph_def.CopyFrom(kept)
    file.write_text("\ufeff" + str(meta_graph).replace("\n", "\r\n"), "utf-8")
    with pytest.raises(prelite.PreliteError, match=cause):
        prelite.convert(copy, fetches=fetches)


def test_weights_that_are_damaged_or_missing(copy):
    (data := copy / f"m-10.{DATA}").write_bytes(bytes(data.stat().st_size))
    with pytest.raises(
        prelite.PreliteError, match=r"cannot read 'a' from the checkpoint.*Checksum"
    ):
        prelite.convert(copy / "m-10.meta", fetches=["y"])
    data.unlink()
    with pytest.raises(prelite.PreliteError, match=r"there is no m-10\.data"):
        prelite.convert(copy / "m-10.meta", fetches=["y"])
    (copy / "m-10.meta").unlink()
    with pytest.raises(prelite.PreliteError, match="holds weights but no model"):
        prelite.convert(copy)


def test_a_mutable_table_gets_its_saved_entries(tmp_path):
    with v1.Session(graph=tf.Graph()) as session:
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
        tf.identity(table.lookup(v1.placeholder("string", [2], "x")), "y")
        session.run(table.insert(["cat"], tf.constant([7], "int64")))
        v1.train.Saver().save(session, str(tmp_path / "m"))
    (filling,) = read_meta_graph(tmp_path, [], ["y"]).initializers
    entries = [value.node.attrs["value"].array.tolist() for value in filling.inputs[1:]]
    assert entries == [[b"cat"], [7]]
