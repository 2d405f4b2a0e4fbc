"""What the RUN lines under fixtures/passes/flags cannot show."""

import subprocess
import sys
from pathlib import Path

import pytest

from fixtures import graphs as g
from prelite.cli.opt import main
from prelite.cli.opt.reproducer import Reproducer
from prelite.cli.opt.source import Source
from prelite_passes.registry import known_passes

SAVE = "--mlir-pass-pipeline-crash-reproducer=saved.mlir"
EMPTY = "func.func @main() { return }\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.pb").write_bytes(g.chain_of_calls(2, device="").SerializeToString())
    Path("in.mlir").write_text(EMPTY)


def test_every_pass_is_listed_with_its_options(capsys):
    assert main(["-list-passes"]) == 0
    words = capsys.readouterr().out.split()
    for name, step in known_passes().items():
        assert {f"--{name}", *(f"{key}:" for key in step.options())} <= set(words)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--mlir-timming", "did you mean '--mlir-timing'"),
        ("--mlir-timing=maybe", "true or false"),
        ("--mlir-elide-elementsattrs-if-larger=-1", "not a count"),
        ("-o", "expected one argument"),
    ],
)
def test_a_malformed_flag(flag, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["in.pb", flag])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["in.mlir", "-verify-diagnostic"], 2, "did you mean '--verify-diagnostics'"),
        (["in.pb", "-verify-diagnostics"], 2, "works on text"),
        (["in.pb", "-split-input-file"], 2, "works on text"),
        (["in.mlir", "-split-input-file", "-o", "out.pb"], 2, "works on text"),
        (["in.mlir", "-run-reproducer", "-simplify"], 2, "its own pipeline"),
        (["in.mlir", "-run-reproducer"], 1, "not a reproducer"),
    ],
)
def test_flags_that_do_not_fit(arguments, status, message, capsys):
    assert main(arguments) == status
    assert message in capsys.readouterr().err


def test_a_failed_chunk_leaves_the_old_output():
    Path("in.mlir").write_text(f"{EMPTY}// -----\nfunc.func @")
    Path("out.mlir").write_text("old")
    assert main(["in.mlir", "-split-input-file", "-o", "out.mlir"]) == 1
    assert Path("out.mlir").read_text() == "old"


def test_a_dump_cannot_drive_the_terminal(capsys):
    Path("in.mlir").write_text('func.func @main() attributes {tf.a = "\x1b[2J"} { return }')
    assert main(["in.mlir", "-trim-library", "-mlir-print-ir-after-all", "-o", "out.mlir"]) == 0
    dump = capsys.readouterr().err
    assert "[2J" in dump
    assert "\x1b" not in dump


def test_a_graphdef_replays_from_its_reproducer(capsys):
    assert main(["in.pb", "--fetch", "call1", "--trim-library", SAVE, "-o", "out.pb"]) == 0
    assert not Path("saved.mlir").exists()
    assert main(["in.pb", "--fetch", "call1", "--select-implementation", SAVE]) == 1
    note, *failure = capsys.readouterr().err.splitlines()
    assert "--run-reproducer" in note
    Path("in.pb").unlink()
    saved = Path("saved.mlir").read_bytes()
    assert b"fetches" in saved
    assert main(["saved.mlir", "--run-reproducer", SAVE]) == 1
    assert capsys.readouterr().err.splitlines() == [note, *failure]
    assert Path("saved.mlir").read_bytes() == saved


@pytest.mark.parametrize("format", ["mlir", "pbtxt", "saved_model"])
def test_a_reproducer_keeps_what_the_run_depends_on(format):
    pipeline = 'pin-shapes{input-shape="é\\x=1,2"}'
    source = Source(str(Path.cwd()), format, b"", feeds=["a:0"], fetches=['b"'])
    Reproducer(source, pipeline, allow_unregistered=True).write(Path("saved"))
    found = Reproducer.read(Source.read("saved", "mlir", [], []))
    assert (found.pipeline, found.allow_unregistered) == (f"builtin.module({pipeline})", True)
    assert (found.source.format, found.source.content.strip()) == (format, b"")
    assert (found.source.feeds, found.source.fetches) == (["a:0"], ['b"'])


def test_a_later_reproducer_is_refused(capsys):
    Reproducer(Source("in.mlir", "mlir", EMPTY.encode()), "simplify").write(Path("saved"))
    Path("saved").write_text(Path("saved").read_text().replace('version: "1"', 'version: "2"'))
    assert main(["saved", "--run-reproducer"]) == 1
    assert "version 2" in capsys.readouterr().err


def test_a_graphdef_is_dumped_without_tensorflow_or_the_mlir_code():
    assert main(["in.pb", "-o", "out.pb"]) == 0  # Fills the cache.
    script = """
import sys
from prelite.cli.opt import main
from prelite.workers.tensorflow import TENSORFLOW
assert main(["in.pb", "-o", "out.pb", "-trim-library", "-mlir-print-ir-after-all"]) == 0
assert TENSORFLOW.pid is None
assert not {"tensorflow", "prelite.formats.mlir"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 'name: "call1"' in done.stderr
