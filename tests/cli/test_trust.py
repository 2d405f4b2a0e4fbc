"""A model is not allowed to act, and its names stay text."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2, wrappers_pb2
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.client import pywrap_tf_session

import prelite
from fixtures import graphs, loops, oracle
from fixtures.modules import save
from prelite.cli.main import main
from prelite.formats import io, schema
from prelite.formats.graphdef.op_registry import OPS
from prelite.formats.saved_model.trust import check_harmless
from prelite_passes.ir import Node
from prelite_passes.ops.trust import action

SPECS = {"x": tf.TensorSpec([2])}
NASTY = 'a"\n\x1b[31m[bold]*/ \\'


def command(capsys, *words):
    status = main(list(map(str, words)))
    captured = capsys.readouterr()
    return status, captured.out + captured.err


def writes(path):
    def function(x):
        tf.io.write_file(str(path), "here")
        return x + 1

    return function


def prints(path):
    def function(x):
        tf.print(x, output_stream=f"file://{path}")
        return x + 1

    return function


def restores(path):
    return lambda x: (
        x
        + tf.raw_ops.RestoreV2(
            prefix=str(path), tensor_names=["v"], shape_and_slices=[""], dtypes=[tf.float32]
        )
    )


def calls_python(path):
    return lambda x: tf.numpy_function(np.sin, [x], tf.float32)


@pytest.mark.parametrize(
    ("make", "op"),
    [(writes, "WriteFile"), (prints, "PrintV2"), (restores, "RestoreV2"), (calls_python, "PyFunc")],
)
def test_an_op_that_acts_is_refused_by_name(tmp_path, capsys, make, op):
    model = save(tmp_path / "model", serving_default=(make(tmp_path / "trace"), SPECS))
    for flags in [], ["--no-verify"]:
        status, text = command(capsys, "convert", model, "-o", tmp_path / "out.tflite", *flags)
        assert (status, f"holds {op}" in text, "--trust" in text) == (1, True, True)
    assert f"holds {op}" in command(capsys, "inspect", model)[1]
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("op", ["DecodeProtoV2", "EncodeProto"])
def test_only_a_descriptor_in_a_file_needs_trust(tmp_path, op):
    files = descriptor_pb2.FileDescriptorSet()
    wrappers_pb2.DESCRIPTOR.CopyToProto(files.file.add())
    (tmp_path / "own.desc").write_bytes(files.SerializeToString())
    kind = {"message_type": "google.protobuf.FloatValue", "field_names": ["value"]}

    def saved(name, source):
        def function(x):
            if op == "EncodeProto":
                return tf.io.encode_proto([[2]], [x[None]], **kind, descriptor_source=source)
            message = [wrappers_pb2.FloatValue(value=2).SerializeToString()]
            options = {**kind, "output_types": [tf.float32], "descriptor_source": source}
            return x * tf.io.decode_proto(message, **options)[1][0]

        return save(tmp_path / name, serving_default=(function, SPECS))

    with pytest.raises(prelite.PreliteError, match=f"holds {op}, which touches files"):
        prelite.convert(saved("from_file", str(tmp_path / "own.desc")))
    check_harmless(io.load(saved("inline", b"bytes://" + files.SerializeToString())))
    assert action(Node(op), OPS) is None


def test_every_stateful_op_and_free_text_attribute_is_classed():
    """If this fails, read what the new op's kernel does, and add it to trust.py or to the list.

    Free text is how an op with no state, such as DecodeProtoV2, comes to name a file.
    """
    lines = Path(__file__).with_name("harmless_ops.txt").read_text().splitlines()
    harmless = {word for line in lines if not line.startswith("#") for word in line.split()}
    listed = pywrap_tf_session.TF_GetBuffer(pywrap_tf_session.TF_GetAllOpList())
    allowed = [
        op for op in op_def_pb2.OpList.FromString(listed).op if not action(Node(op.name), OPS)
    ]
    stateful = {op.name for op in allowed if op.is_stateful}
    attributes = {
        f".{each.name}"
        for op in allowed
        for each in op.attr
        if "string" in each.type and not each.allowed_values.list.s
    }
    assert {"AssignVariableOp", ".equation"} <= stateful | attributes
    assert sorted((stateful | attributes) - harmless) == []
    assert [op for op in harmless if action(Node(op), OPS)] == []


def test_trust_lets_the_model_run(tmp_path, capsys):
    model = save(tmp_path / "model", serving_default=(writes(tmp_path / "trace"), SPECS))
    flags = ["--trust", "--allow-flex", "--allow-custom-ops"]
    assert command(capsys, "convert", model, "-o", tmp_path / "out.tflite", *flags)[0] == 0
    assert (tmp_path / "trace").read_text() == "here"


def test_known_ops():
    acting = [
        "ReadFile",
        "TFRecordDataset",
        "CSVDatasetV2",
        "CacheDataset",
        "EagerPyFunc",
        "SaveV2",
    ]
    acting += [
        "LoadAndRemapMatrix",
        "CreateSummaryFileWriter",
        "DebugIdentityV2",
        "DataServiceDataset",
    ]
    acting += ["DTensorRestoreV2", "ImportEvent", "XlaCustomCallV2", "DeserializeIterator", "Abort"]
    assert [op for op in acting if not action(Node(op), OPS)] == []
    harmless = ["MatMul", "Snapshot", "HashTableV2", "PrintV2", "Assert", "CTCBeamSearchDecoder"]
    assert [op for op in harmless if action(Node(op), OPS)] == []


@pytest.fixture(scope="module")
def with_vocabulary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    (folder / "words.txt").write_text("no\nyes\n")
    index = tf.lookup.TextFileIndex
    columns = tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(folder / "words.txt"), *columns), -1
    )
    signature = (lambda word: table[word]), {"word": tf.TensorSpec([3], tf.string)}
    return save(folder / "model", [table, tf.Variable(1.0)], serving_default=signature)


def edited(model, folder, change):
    proto = schema.message("SavedModel").FromString((model / "saved_model.pb").read_bytes())
    change(proto.meta_graphs[0])
    (shutil.copytree(model, folder) / "saved_model.pb").write_bytes(proto.SerializeToString())
    return folder


def test_the_saver_and_a_table_from_an_asset_need_no_trust(with_vocabulary):
    calls = [{"word": np.array([b"yes", b"maybe", b"no"], object)}]
    content = prelite.convert(with_vocabulary).content
    oracle.assert_matches(content, lambda word: {"output_0": [1, -1, 0]}, calls)


def test_a_table_from_any_other_file_is_refused(with_vocabulary, tmp_path):
    def point_elsewhere(meta_graph):
        functions = meta_graph.graph_def.library.function
        for function, node in ((f, n) for f in functions for n in f.node_def if "TextFile" in n.op):
            function.node_def.append(graphs.const("path", bytes(tmp_path / "mine"), dtype=object))
            node.input[1] = "path:output:0"

    with pytest.raises(prelite.PreliteError, match="holds InitializeTableFromTextFileV2"):
        prelite.convert(edited(with_vocabulary, tmp_path / "model", point_elsewhere))


@pytest.mark.parametrize("way", ["dots", "absolute", "link"])
def test_an_asset_cannot_leave_the_folder(with_vocabulary, tmp_path, way):
    (tmp_path / "mine").write_text("private\n")
    name = {"dots": "../../mine", "absolute": str(tmp_path / "mine"), "link": "linked"}[way]
    model = edited(
        with_vocabulary,
        tmp_path / "model",
        lambda m: setattr(m.asset_file_def[0], "filename", name),
    )
    if way == "link":
        (model / "assets" / "linked").symlink_to(tmp_path / "mine")
    with pytest.raises(prelite.PreliteError, match="outside the model's folder"):
        prelite.convert(model, trust=way != "link")
    if way == "link":
        content = prelite.convert(model, trust=True).content
        calls = [{"word": np.array([b"yes", b"private", b"no"], object)}]
        oracle.assert_matches(content, lambda word: {"output_0": [-1, 0, -1]}, calls)


def test_names_stay_text_in_the_terminal_json_and_c(tmp_path, capsys):
    def rename(meta_graph):
        signatures = meta_graph.signature_def
        signatures[NASTY].CopyFrom(signatures["serving_default"])
        del signatures["serving_default"]
        meta_graph.ClearField("object_graph_def")

    plain = save(tmp_path / "plain", serving_default=(loops.plain, {"x": tf.TensorSpec([1, 2, 3])}))
    model = edited(plain, tmp_path / "model", rename)
    output, report = tmp_path / "[red]m.cc", tmp_path / "report.json"
    status, text = command(capsys, "convert", model, "-o", output, "--report", report)
    assert (status, "[red]m.cc" in text) == (0, True)
    assert list(json.loads(report.read_text())["signatures"]) == [NASTY]
    assert "\x1b" not in output.read_text() + output.with_suffix(".h").read_text()
    status, text = command(capsys, "inspect", model)
    assert (status, "\x1b" in text, r'a"\n\x1b[31m[bold]' in text) == (0, False, True)


def test_names_stay_text_in_mlir():
    graph = graphs.graph([graphs.placeholder(), graphs.call("y", "F", "x", _note=NASTY)])
    graph.library.function.append(graphs.times("F", 2, api_implements=NASTY))
    module = io.loads(text := io.dumps(graphs.load(graph), "mlir"), "mlir", "m.mlir")
    assert b"\x1b" not in text
    assert module.functions["F"].attrs["api_implements"] == NASTY
