import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import tensorflow as tf

from fixtures import modules
from fixtures.modules import weights
from prelite.api.convert import convert
from prelite.cli.display import show_summary
from prelite.cli.main import main
from prelite.workers.tensorflow import TENSORFLOW
from prelite_passes.pipeline.remarks import Layer

OLD = b"the old file"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Each case is a signature, so that one model serves them all."""
    rows, square = {"x": tf.TensorSpec([None, None, 2])}, {"x": tf.TensorSpec([2, 2])}
    return modules.save(
        tmp_path_factory.mktemp("model"),
        plain=(lambda x: tf.tanh(x * weights(2)), rows),
        flex=(lambda x: tf.random.poisson([], x), square),
        custom=(lambda x: tf.math.special.bessel_j0(x), square),
        random=(lambda x: x + tf.random.uniform([2, 2]), square),
    )


@pytest.fixture
def output(tmp_path):
    path = tmp_path / "out.tflite"
    path.write_bytes(OLD)
    return path


@pytest.fixture
def run(model, output, capsys):
    def run(*flags, signature="plain", source=model):
        argv = ["convert", source, "-o", output, "--signature", signature, *flags]
        status = main([str(argument) for argument in argv])
        out, err = capsys.readouterr()
        assert "Traceback" not in err
        if status:
            assert (out, output.read_bytes(), list(output.parent.glob(".*"))) == ("", OLD, [])
        return status, err if status else out

    return run


def test_convert_verifies_writes_and_reports(run, output):
    status, out = run("--report", output.with_suffix(".json"))
    assert status == 0
    verified, wrote = out.splitlines()[-2:]
    assert verified.startswith("verified   8 calls, largest error ")
    assert wrote.startswith(f"wrote      {output}   ") and wrote.endswith("builtin ops only")
    report = json.loads(output.with_suffix(".json").read_text())
    assert (report["size"], list(report["signatures"])) == (output.stat().st_size, ["plain"])


@pytest.mark.parametrize(
    ("flag", "shape"),
    [("--batch-size=2", [2, None, 2]), ("--input-shape=x=?,4,2", [None, 4, 2])],
)
def test_shape_flags(run, output, flag, shape):
    assert run(flag, "--report", output.with_suffix(".json"))[0] == 0
    report = json.loads(output.with_suffix(".json").read_text())
    assert report["signatures"]["plain"]["inputs"]["x"]["shape"] == shape


@pytest.mark.parametrize(
    ("signature", "op", "flag"),
    [("flex", "RandomPoissonV2", "--allow-flex"), ("custom", "BesselJ0", "--allow-custom-ops")],
)
def test_an_op_that_tflite_lacks(run, signature, op, flag):
    status, err = run(signature=signature)
    assert status == 1
    assert f"no builtin op for {op} (function " in err and flag in err
    assert len(err.splitlines()) == 2

    status, out = run(flag, signature=signature)
    assert status == 0
    assert "unverified" in out and "LiteRT here lacks" in out and f"ops {op}" in out


def test_a_mismatch_writes_nothing_unless_verification_is_off(run):
    status, err = run("--tolerance", "1e-30")
    assert status == 1 and "verification failed: output output_0 is off by" in err
    status, out = run("--no-verify", "--tolerance", "1e-30")
    assert status == 0 and "unverified" in out


def test_a_random_output_is_not_called_verified(run):
    status, out = run(signature="random")
    assert status == 0 and "partial" in out and "is random" in out


def test_a_model_that_is_not_there(run, tmp_path):
    status, err = run(source=tmp_path / "missing")
    assert status == 1 and "missing" in err


@pytest.mark.parametrize("target", ["missing/report.json", "."])
def test_a_target_that_cannot_be_written(run, tmp_path, target):
    status, err = run("--report", tmp_path / target)
    assert status == 1 and "cannot write" in err


@pytest.mark.parametrize(
    "flags",
    [
        ["--batch-size=0"],
        ["--batch-size=many"],
        ["--input-shape=x=1,a"],
        ["--input-shape=x=1,1,2", "--input-shape=x=2,1,2"],
        ["--unknown"],
    ],
)
def test_wrong_usage(run, flags):
    assert run(*flags)[0] == 2


def test_names_stay_text(model, capsys):
    report = convert(model, signatures=["plain"], verify=False).report
    layers = [Layer("[red]\x1b[2J:smile:\n", "lstm", "fused", 50, 14)]
    show_summary(replace(report, layers=layers), Path("[/bold].tflite"))
    out = capsys.readouterr().out
    assert r"[red]\x1b[2J:smile:\n fused      50 units" in out and "[/bold].tflite" in out
    assert "\x1b" not in out


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from prelite.cli.main import main; assert main(['convert', '--help']) == 0;"
        "assert not {'numpy', 'rich', 'tensorflow', 'ai_edge_litert'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_a_crash_in_tensorflow_is_an_ordinary_error(run):
    # Stopped, the worker is sure to be found alive and then to die under its first job.
    TENSORFLOW.start()
    os.kill(TENSORFLOW.pid, signal.SIGSTOP)
    threading.Timer(1, os.kill, [TENSORFLOW.pid, signal.SIGKILL]).start()
    status, err = run()
    assert status == 1 and "TensorFlow crashed" in err
