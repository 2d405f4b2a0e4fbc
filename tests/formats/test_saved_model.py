import shutil

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import graphs as g
from prelite import PreliteError
from prelite.cli.opt import main
from prelite.formats import schema

PIPELINE = "select-implementation{device=CPU},fold-branches,trim-library"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    (folder / "words.txt").write_text("zero\none\n")

    def twin(device, factor):
        return tf.function(
            lambda x: x * factor, autograph=False, experimental_attributes=g.twin("scale", device)
        )

    def function(body, dtype):
        return tf.function(body, [tf.TensorSpec([None], dtype, "x")], autograph=False)

    on_gpu, on_cpu = twin("GPU", 3.0), twin("CPU", 2.0)
    model = tf.Module()
    model.bias = tf.Variable([0.5])
    lines = tf.lookup.TextFileIndex
    words = tf.lookup.TextFileInitializer(
        str(folder / "words.txt"), tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER
    )
    model.table = tf.lookup.StaticHashTable(words, -1)
    model.on_cpu = function(lambda x: on_cpu(x), tf.float32)
    model.scale = function(lambda x: {"y": on_gpu(x) + model.bias}, tf.float32)
    model.look_up = function(lambda x: {"id": model.table.lookup(x)}, tf.string)
    signatures = {"scale": model.scale, "look_up": model.look_up}
    tf.saved_model.save(model, str(folder / "model"), signatures)
    (folder / "words.txt").unlink()
    return folder / "model"


def proto_of(folder):
    return schema.message("SavedModel").FromString((folder / "saved_model.pb").read_bytes())


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_trip_with_no_pass_changes_nothing(source, tmp_path):
    prelite.save(prelite.load(source), tmp_path / "copy")
    assert proto_of(tmp_path / "copy") == proto_of(source)


def test_a_rewritten_model_loads_with_all_its_parts(source, tmp_path):
    assert main([str(source), "-p", PIPELINE, "-o", str(tmp_path / "out")]) == 0
    before, after = (proto_of(folder).meta_graphs[0] for folder in (source, tmp_path / "out"))
    assert after.object_graph_def == before.object_graph_def
    assert after.signature_def == before.signature_def
    assert len(after.graph_def.library.function) == len(before.graph_def.library.function) - 1
    model = tf.saved_model.load(str(tmp_path / "out"))
    one = tf.constant([1.0])
    assert model.signatures["scale"](x=one)["y"] == 2.5
    np.testing.assert_equal(model.look_up(tf.constant(["one", "two"]))["id"].numpy(), [1, -1])
    model.bias.assign([10.0])
    assert model.scale(one)["y"] == 12


def test_the_output_replaces_an_earlier_one_with_the_same_bytes(source, tmp_path):
    written = []
    for _ in range(2):
        assert main([str(source), "-p", PIPELINE, "-o", str(tmp_path / "out")]) == 0
        written.append(contents(tmp_path))
    assert written[0] == written[1]


def test_a_manifest_survives_another_trip(source, tmp_path):
    prelite.save(prelite.load(source), tmp_path / "first")
    manifest = tmp_path / "first" / "prelite.json"
    manifest.write_text(manifest.read_text() + "\n\n")
    prelite.save(prelite.load(tmp_path / "first"), tmp_path / "second")
    assert contents(tmp_path / "second") == contents(tmp_path / "first")


def test_a_signatures_input_is_fed_even_if_it_is_a_constant(tmp_path):
    proto = schema.message("SavedModel")()
    meta_graph = proto.meta_graphs.add(graph_def=g.graph([g.const("training", False)]))
    meta_graph.signature_def["serve"].inputs["training"].name = "training:0"
    (tmp_path / "saved_model.pb").write_bytes(proto.SerializeToString())
    assert [value.node.name for value in prelite.load(tmp_path).feeds] == ["training"]


def test_neither_the_input_nor_a_foreign_folder_is_overwritten(source, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target, message in ((source, "overwrite the input"), (tmp_path, "did not write")):
        held = contents(target)
        with pytest.raises(PreliteError, match=message):
            prelite.save(prelite.load(source), target)
        assert contents(target) == held


def test_missing_variables_are_reported(source, tmp_path):
    shutil.copy(source / "saved_model.pb", tmp_path)
    with pytest.raises(PreliteError, match=r"variables\.index is missing"):
        prelite.load(tmp_path)


def test_only_its_graph_can_go_to_stdout(source, capsysbinary):
    assert main([str(source)]) == 2
    assert main([str(source), "--emit", "graphdef"]) == 0
    written = schema.message("GraphDef").FromString(capsysbinary.readouterr().out)
    assert written == proto_of(source).meta_graphs[0].graph_def
