"""The metadata is read here by the format's slot numbers, and not by prelite's own reader."""

import io
import zipfile

import flatbuffers
import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st

import prelite
from fixtures import small_files
from fixtures.oracle import normal, ops
from fixtures.shell import run_script

LABELS = ["cat", "snow leopard", "chèvre"]
IDS = np.int32([[4, 0, 2, 1]])
INPUTS, OUTPUTS, INPUT_UNITS = 2, 3, 5
"""Slots of a subgraph."""
CONTENT, UNITS, FILES = 3, 4, 6
"""Slots of a port."""
IMAGE, AUDIO, NORMALIZATION, BERT, REGEX = 2, 4, 1, 4, 6


class Table:
    def __init__(self, content, at):
        self.own = flatbuffers.table.Table(content, at + int.from_bytes(content[at:][:4], "little"))

    def field(self, slot):
        return self.own.Offset(4 + 2 * slot)

    def number(self, slot, size=1):
        return int.from_bytes(self.own.Bytes[self.own.Pos + self.field(slot) :][:size], "little")

    def text(self, slot):
        return self.own.String(self.own.Pos + self.field(slot)).decode()

    def floats(self, slot):
        return self.own.GetVectorAsNumpy(flatbuffers.number_types.Float32Flags, self.field(slot))

    def table(self, slot):
        return Table(self.own.Bytes, self.own.Pos + self.field(slot))

    def tables(self, slot):
        at = self.field(slot)
        count = self.own.VectorLen(at) if at else 0
        return [Table(self.own.Bytes, self.own.Vector(at) + 4 * n) for n in range(count)]


def entries(content):
    model = small_files.parse(content)
    return {each.name: bytes(model.buffers[each.buffer].data) for each in model.metadata or ()}


def subgraph(content):
    data = entries(content)[b"TFLITE_METADATA"]
    assert data[4:8] == b"M001"
    return Table(data, 0).tables(3)[0]


def normalization(content):
    (unit,) = subgraph(content).tables(INPUTS)[0].tables(UNITS)
    assert unit.number(0) == NORMALIZATION
    return unit.table(1).floats(0).tolist(), unit.table(1).floats(1).tolist()


def lines(content, file):
    archive = zipfile.ZipFile(io.BytesIO(content))
    assert archive.getinfo(file.text(0)).compress_type == zipfile.ZIP_STORED
    return archive.read(file.text(0)).decode().splitlines()


def labels_of(content):
    ports = subgraph(content).tables(OUTPUTS)
    return [[lines(content, file) for file in port.tables(FILES)] for port in ports]


def warnings(result):
    return "\n".join(each.message for each in result.report.remarks if each.severity == "warning")


def scores_from(*shape):
    graph = small_files.Graph()
    x = graph.op("RESHAPE", graph.input("x", shape), [1, -1])
    sizes = {"embedding": 5, "scores": 3}
    return graph.finish(**{k: graph.dense(x, normal(n, np.prod(shape))) for k, n in sizes.items()})


def text_file(*names, rows=6):
    graph = small_files.Graph()
    found = [graph.op("GATHER", normal(rows, 3), graph.input(n, (1, 4), "int32")) for n in names]
    return graph.finish(**{f"y{number}": each for number, each in enumerate(found)})


PICTURE = scores_from(1, 4, 4, 3)


def test_a_classifier_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.tflite").write_bytes(PICTURE)
    (tmp_path / "names.txt").write_text("\n".join(LABELS))
    flags = "--labels names.txt --mean 127.5 --std 64 --strip"
    run_script(f"prelite convert in.tflite -o out.tflite {flags}")
    content = (tmp_path / "out.tflite").read_bytes()
    assert normalization(content) == ([127.5], [64]) and labels_of(content) == [[], [LABELS]]
    port = subgraph(content).tables(INPUTS)[0]
    assert port.text(0) == "x" and port.table(CONTENT).number(0) == IMAGE
    shown = run_script("prelite inspect out.tflite").decode()
    assert "mean 127.5 std 64" in shown and "output scores: Feature, labels.txt" in shown


def test_mean_and_std_alone_write_no_metadata():
    assert b"TFLITE_METADATA" not in entries(prelite.convert(PICTURE, mean=1, std=2).content)


def test_an_app_does_not_normalize_what_the_file_normalizes():
    flags = {"mean": [1, 2, 3], "std": 60}
    floats = prelite.convert(PICTURE, metadata=True, **flags)
    assert normalization(floats.content) == ([1, 2, 3], [60] * 3)
    assert "--io-type uint8" in warnings(floats)
    for source, more in (PICTURE, {"metadata": True}), (floats.content, {}):
        result = prelite.convert(source, io_type="uint8", **flags, **more)
        assert normalization(result.content) == ([0], [1]) and not warnings(result)


def test_a_guess_at_the_pixels_is_said():
    result = prelite.convert(PICTURE, metadata=True)
    assert normalization(result.content) == ([0], [1]) and "from 0 to 255" in warnings(result)


@pytest.mark.parametrize("io_type", ["int8", "uint8"])
def test_integer_ports_that_mediapipe_cannot_fill_are_named(io_type):
    data = np.tanh(normal(20, 4, 4, 3))
    flags = {"quantize": "int8", "calibration": data, "io_type": io_type, "verify": False}
    quantized = prelite.convert(PICTURE, **flags).content
    result = prelite.convert(quantized, metadata=True, mean=0, std=255)
    assert "MediaPipe" in warnings(result) and "--io-type uint8" in warnings(result)


def test_of_a_files_own_metadata_only_what_is_given_changes():
    first = prelite.convert(PICTURE, labels=LABELS, mean=5, std=7).content
    assert prelite.convert(first, metadata=True).content == first
    second = prelite.convert(first, labels=list("abc")).content
    assert normalization(second) == ([5], [7]) and labels_of(second) == [[], [list("abc")]]
    third = prelite.convert(first, labels=list("abcde")).content
    assert labels_of(third) == [[list("abcde")], []]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.data())
def test_damaged_metadata_is_refused_or_rewritten(described, data):
    stored = entries(described)[b"TFLITE_METADATA"]
    at = described.index(stored) + data.draw(st.integers(0, len(stored) - 1))
    content = described[:at] + data.draw(st.binary(min_size=1, max_size=1)) + described[at + 1 :]
    try:
        result = prelite.convert(content, labels=list("abc"), verify=False)
    except prelite.PreliteError as error:
        assert "Model Metadata cannot be read" in error.message
    else:
        assert labels_of(result.content)[1][0] == list("abc")


@pytest.fixture(scope="module")
def described():
    return prelite.convert(PICTURE, labels=LABELS, mean=5, std=7).content


def test_a_sample_rate_describes_a_waveform():
    result = prelite.convert(scores_from(1, 40), sample_rate=16_000)
    content = subgraph(result.content).tables(INPUTS)[0].table(CONTENT)
    audio = content.table(1)
    assert (content.number(0), audio.number(0, 4), audio.number(1, 4)) == (AUDIO, 16_000, 1)
    assert not warnings(result)
    assert "leaves out --sample-rate" in warnings(prelite.convert(PICTURE, sample_rate=8000))


def test_one_input_of_ids_gets_words_with_their_ids():
    words = ["", "[UNK]", "good", "not bad", "très"]
    content = prelite.convert(text_file("words"), vocabulary=words).content
    (unit,) = subgraph(content).tables(INPUTS)[0].tables(UNITS)
    assert unit.number(0) == REGEX
    expected = ["<PAD> 0", "<UNKNOWN> 1", "good 2", "très 4"]
    assert lines(content, unit.table(1).tables(1)[0]) == expected
    with pytest.raises(prelite.PreliteError, match=r"ids up to 4.* has 4 rows"):
        prelite.convert(text_file("words", rows=4), vocabulary=words)


def test_berts_inputs_get_their_roles_and_word_pieces():
    file = text_file("token_type_ids", "input_ids", "attention_mask")
    content = prelite.convert(file, vocabulary=["", "[UNK]", "[CLS]", "[SEP]", "##s"]).content
    graph = subgraph(content)
    assert [port.text(0) for port in graph.tables(INPUTS)] == ["segment_ids", "ids", "mask"]
    (unit,) = graph.tables(INPUT_UNITS)
    pieces = lines(content, unit.table(1).tables(0)[0])
    assert unit.number(0) == BERT and all(pieces) and pieces.index("##s") == 4
    with pytest.raises(prelite.PreliteError, match=r"lacks \[CLS\], \[SEP\]"):
        prelite.convert(file, vocabulary=["[UNK]", "a"])
    assert "without a tokenizer" in warnings(prelite.convert(text_file(*"abc"), vocabulary=["a"]))


def test_of_a_files_two_names_for_a_signature_the_default_stays():
    model = small_files.parse(PICTURE)
    model.signatureDefs.insert(0, small_files.parse(PICTURE).signatureDefs[0])
    model.signatureDefs[0].signatureKey = "serve"
    content = prelite.convert(small_files.serialize(model), metadata=True).content
    assert list(Interpreter(model_content=content).get_signature_list()) == ["serving_default"]


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    layers = keras.layers
    words = layers.TextVectorization(vocabulary=["b", "a"], output_sequence_length=4, name="words")
    steps = words, layers.Embedding(4, 3), layers.LSTM(3)
    model = keras.Sequential([keras.Input((1,), dtype="string"), *steps])
    model.export(folder := tmp_path_factory.mktemp("reviews"), verbose=False)
    return model, folder


def test_a_cut_text_model_suits_mediapipe(reviews):
    model, folder = reviews
    result = prelite.convert(folder, feeds=["words"], batch_size=1, labels=LABELS)
    (unit,) = subgraph(result.content).tables(INPUTS)[0].tables(UNITS)
    ids = dict(line.split() for line in lines(result.content, unit.table(1).tables(1)[0]))
    tokens = np.int32([[int(ids[word]) for word in ("a", "<UNKNOWN>", "b", "<PAD>")]])
    (scores,) = (
        Interpreter(model_content=result.content).get_signature_runner()(words=tokens).values()
    )
    np.testing.assert_allclose(scores, model(tf.constant([["a c b"]])), atol=1e-6)
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" not in ops(result.content)
    assert "--recurrent unrolled" in warnings(result) and "lower the case" in warnings(result)
    assert prelite.verify(folder, result.content, feeds=["words"], batch_size=1).status == "passed"


def test_ids_given_as_floats_become_int32():
    model = keras.Sequential([keras.Input((4,), name="ids"), keras.layers.Embedding(5, 3)])
    content = prelite.convert(model, vocabulary=list("abcde")).content
    (rows,) = Interpreter(model_content=content).get_signature_runner()(ids=IDS).values()
    np.testing.assert_array_equal(rows, model(IDS))


def test_a_state_gets_no_labels():
    graph = small_files.Graph()
    state = graph.op("TANH", graph.input("h", (1, 3)))
    content = prelite.convert(
        graph.finish(h=state, y=graph.op("NEG", state)), labels=LABELS
    ).content
    assert labels_of(content) == [[], [LABELS]]


def test_labels_that_fit_no_output_are_refused_before_the_converter_runs(reviews):
    stages = []
    with pytest.raises(prelite.PreliteError, match=r"the 2 labels fit no output.*3\]"):
        prelite.convert(reviews[1], labels=["a", "b"], progress=stages.append)
    assert "preparing" in stages and "converting" not in stages
