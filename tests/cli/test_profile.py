"""`inspect --profile` and `--html`."""

import base64
import hashlib
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import prelite
from fixtures.small_files import Graph, parse, serialize
from prelite.cli.main import main

NAMES = ["<img src=x>", "a\u202eb\x1b[31m", "{{ 7 * 7 }}\"'&lt", "w" * 3000, b"bad\xff"]
SHOWN = ["<img src=x>", r"a\u202eb\x1b[31m", *NAMES[2:4], r"bad\udcff"]


def run(*words):
    return main([str(word) for word in words])


def layered():
    """Its layers run in XNNPACK, in plain kernels and in both."""
    graph = Graph()
    normal = graph.random.normal
    x = graph.input("x", (64, 128))
    x = graph.dense(x, normal(0, 0.1, (128, 128)), name="net/heavy/MatMul;net/norm/mul")
    x = graph.op("SLICE", x, [0, 0], [1, 128], name="net/first/Slice")
    x = graph.op("ZEROS_LIKE", x, name="net/first/Zeros"), x
    x = graph.op("ADD", *x, name="net/first/Add")
    x = graph.dense(x, normal(0, 0.1, (130, 128)), name="net/large/MatMul")
    return graph.finish(y=graph.op("CUMSUM", x, np.int32(1), name="net/sum/Cumsum"))


def edited(content, edit):
    edit(model := parse(content))
    return serialize(model)


def with_custom_op(model):
    code = next(c for c in model.operatorCodes if c.builtinCode == schema.BuiltinOperator.CUMSUM)
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    code.customCode = "FlexCumsum"


class Page(HTMLParser):
    """The tags of a page, its texts, and the values of each row's bars."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts, self.rows = [], set(), [], []
        self.source = path.read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= (found := dict(attributes)).keys()
        self.rows += [{}] * (tag == "tr")
        if found.get("data-value"):
            self.rows[-1][found["class"].split()[-1]] = float(found["data-value"])

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("profile") / "layered.tflite").write_bytes(layered())
    return path


def test_each_layer_has_its_size_ops_and_kernel(file, capsys):
    assert run("inspect", file, "--profile", "--json", "--no-verify") == 0
    found = json.loads(capsys.readouterr().out)
    rows = sorted(found["profile"], key=lambda row: row["position"])
    assert [(r["name"], r["bytes"], r["kernel"], r["plain_ops"], r["merged"]) for r in rows] == [
        ("heavy", 4 * 128 * 128, "XNNPACK", {}, ["norm"]),
        ("first", 16, "mixed", {"ZEROS_LIKE": 1}, []),
        ("large", 4 * 130 * 128, "XNNPACK", {}, []),
        ("sum", 4, "plain", {"CUMSUM": 1}, []),
    ]
    times = [row["microseconds"] for row in found["profile"]]
    assert times == sorted(times, reverse=True) and times[0] > 0
    (call,) = found["timed_calls"]
    assert call["input_shapes"] == {"x": [64, 128]} and call["problem"] is None
    assert not {"report", "profiled"} & found.keys()


def test_a_quantized_form_has_the_same_layers(file):
    samples = {"x": np.random.default_rng(0).normal(size=(4, 64, 128)).astype(np.float32)}
    options = {"quantize": "int8", "calibration": samples, "keep_float": "first", "verify": False}
    result = prelite.inspect(file, profile=True, optimize=False, **options)
    layers = {each.name: each for each in result.profile}
    assert layers.keys() == {"heavy", "first", "large", "sum"}
    assert layers["heavy"].ops == {"QUANTIZE": 1, "FULLY_CONNECTED": 1}
    assert layers["heavy"].bytes == 128 * 128 + 4 * 128  # Quantizing adds a bias of int32.


def test_nothing_is_measured_unless_it_is_asked_for(file):
    assert prelite.inspect(file, verify=False).profile is None


def test_open_sizes_are_those_of_the_first_sample():
    def open_rows(model):
        for tensor in model.subgraphs[0].tensors:
            tensor.shapeSignature = [-1, 128] if list(tensor.shape) == [64, 128] else None

    samples = {"x": np.ones((2, 9, 128), np.float32)}
    content = edited(layered(), open_rows)
    (call,) = prelite.inspect(content, profile=True, verify=False, inputs=samples).timed_calls
    assert call.input_shapes == {"x": (9, 128)}


def test_a_flex_op_leaves_the_sizes_and_says_why_there_are_no_times(tmp_path, capsys):
    (path := tmp_path / "flex.tflite").write_bytes(edited(layered(), with_custom_op))
    assert run("inspect", path, "--html", page := tmp_path / "page.html", "--no-verify") == 0
    message = "was not timed, as LiteRT lacks the kernel of a Flex or custom op (FlexCumsum)"
    assert message in capsys.readouterr().out and message in Page(page).source
    assert Page(page).rows[1] == {"size": 4 * 130 * 128}


def test_names_stay_text_and_the_page_loads_nothing(tmp_path):
    graph = Graph()
    x = graph.input("</script><b>", (1, 4))
    for name in NAMES:
        x = graph.op("TANH", x, name=name)
    (path := tmp_path / "<i>.tflite").write_bytes(graph.finish(y=graph.op("ELU", x, name="y")))
    assert run("inspect", path, "--html", tmp_path / "page.html", "--no-verify") == 0
    page = Page(tmp_path / "page.html")
    assert {*SHOWN, "</script><b>", "<i>.tflite"} <= set(page.texts)
    assert not {"img", "b", "i", "link"} & set(page.tags) and page.tags.count("script") == 1
    assert not {"src", "href"} & page.attributes and not re.search(r"url\(|@import", page.source)
    assert all("time" in row for row in page.rows[1:]) and len(page.rows) == len(NAMES) + 2
    (script,) = re.findall(r"(?s)<script>(.*)</script>", page.source)
    assert base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() in page.source


def test_the_page_of_a_conversion_has_the_reports_errors(file, tmp_path):
    page, report = tmp_path / "page.html", tmp_path / "report.json"
    flags = "--quantize", "dynamic", "--report", report, "--html", page
    assert run("convert", file, "-o", tmp_path / "out.tflite", *flags) == 0
    shares = [each["share"] for each in json.loads(report.read_text())["quantization"]["layers"]]
    rows = [row for row in Page(page).rows if "error" in row]
    assert shares and sorted(row["error"] for row in rows) == sorted(shares)
    assert all(0 < row["size"] < 2 * 130 * 128 and "time" in row for row in rows)
    assert {"verified", "takes the whole file", "float32 [64, 128]"} <= set(Page(page).texts)


def test_a_failed_conversion_has_a_page_too(file, tmp_path, capsys):
    page, out = tmp_path / "page.html", tmp_path / "out.tflite"
    assert run("convert", file, "-o", out, "--oldest-runtime", "2.3", "--html", page) == 1
    message = capsys.readouterr().err.splitlines()[0].partition("error: ")[2]
    assert "failed" in Page(page).texts and any(message in each for each in Page(page).texts)
    assert message and not out.exists()


def test_the_page_overwrites_no_other_file(file, tmp_path, capsys):
    assert run("inspect", file, "--html", file) == 1
    assert run("convert", file, "-o", tmp_path / "a", "--html", tmp_path / "a") == 2
    errors = capsys.readouterr().err
    assert "would overwrite the input" in errors and "--output and --html name the same" in errors
