import numpy as np
import pytest

from prelite import PreliteError
from prelite.formats.word_lists import read_labels, read_vocabulary

LABELS = ("cat", "0 snow leopard", "chèvre\u2028<b>")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.txt", "cat\n0 snow leopard\nchèvre\u2028<b>"),
        ("labels.txt", "\ufeffcat\r\n0 snow leopard\r\nchèvre\u2028<b>\r\n\r\n"),
        ("labels.JSON", '\ufeff["cat", "0 snow leopard", "chèvre\u2028<b>"]'),
        ("labels.json", '{"2": "chèvre\u2028<b>", "0": "cat", "1": "0 snow leopard"}'),
        ("labels.json", '{"chèvre\u2028<b>": 2, "cat": 0, "0 snow leopard": 1}'),
    ],
)
def test_labels_as_people_save_them(tmp_path, name, text):
    (path := tmp_path / name).write_bytes(text.encode())
    assert read_labels(path) == read_labels(str(path)) == LABELS


def test_labels_in_python():
    for given in LABELS, np.array(LABELS), dict(enumerate(LABELS)), iter(LABELS):
        assert read_labels(given) == LABELS


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("\n[UNK]\nthe\n", {"": 0, "[UNK]": 1, "the": 2}),
        ("\ufeff<PAD> 0\r\nthe 5\r\n7\t2\r\n", {"<PAD>": 0, "the": 5, "7": 2}),
        ("the\ntop 10\n", {"the": 0, "top 10": 1}),
    ],
)
def test_vocabularies_as_people_save_them(tmp_path, text, ids):
    (path := tmp_path / "vocab.txt").write_bytes(text.encode())
    assert dict(read_vocabulary(path).ids) == ids


@pytest.mark.parametrize(
    ("read", "given", "cause"),
    [
        (read_labels, [], "no entry"),
        (read_labels, ["a\nb"], "not one line"),
        (read_labels, [0, 1], "not one line"),
        (read_labels, {"a", "b"}, "not set"),
        (read_labels, {"a": 1, "b": 2}, "not numbered from 0 to 1"),
        (read_labels, "no such file", "cannot read"),
        (read_vocabulary, {"a": 7, "b": 7}, "same id"),
        (read_vocabulary, {"a": -1}, "-1 as its id"),
    ],
)
def test_bad_lists_are_refused(read, given, cause):
    with pytest.raises(PreliteError, match=cause):
        read(given)
