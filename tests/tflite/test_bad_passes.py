"""The errors of the passes on a TFLite file."""

from pathlib import Path

import pytest

from prelite.cli.opt import main

FIXTURES = Path(__file__).parents[2] / "fixtures" / "passes"
TENSORFLOW, TFLITE = FIXTURES / "fuse-maps.mlir", FIXTURES / "tflite" / "legalize.mlir"
PASSES = """separate-results copy-shrinking-outputs repair-fused-lstms legalize hold-states strip
quantize-weights quantize-activations quantize-ports remove-barriers"""


@pytest.mark.parametrize("name", PASSES.split())
def test_a_tensorflow_module_is_refused(name, capsys):
    assert main([str(TENSORFLOW), f"--{name}"]) == 1
    out, err = capsys.readouterr()
    assert f"{name} works on TFLite's ops alone" in err
    assert not out


@pytest.mark.parametrize(
    ("flag", "status", "words"),
    [
        ("--quantize-weights=type=int3", 2, ["int3", "int8", "float16"]),
        ("--quantize-activations=type=uint8", 2, ["uint8", "int16"]),
        ("--quantize-activations=runtime=gpu0", 2, ["gpu0", "micro"]),
        ("--quantize-ports=type=float32", 2, ["float32", "uint8"]),
        ("--legalize=runtime=mikro", 2, ["mikro", "micro"]),
        ("--hold-states=reset=maybe", 2, ["reset", "maybe"]),
        ("--strip=all=true", 2, ["unknown option 'all'"]),
        ("--quantize-ports", 1, ["no trained range for its port"]),
        ("--hold-states", 1, ["no state", "same name"]),
        ("--quantize-activations", 1, ["no ranges", "--quantize"]),
    ],
)
def test_the_error_names_the_cause(flag, status, words, capsys):
    assert main([str(TFLITE), flag]) == status
    out, err = capsys.readouterr()
    assert [word for word in words if word not in err] == []
    assert not out
