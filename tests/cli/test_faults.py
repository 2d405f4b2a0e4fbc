"""Whatever stops a command, it leaves no partial output, no process and no temporary file."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tensorflow as tf

from fixtures import graphs as g
from fixtures import modules
from prelite.cli import opt
from prelite.cli.common import run_command
from prelite.cli.main import main
from prelite.formats import schema
from prelite.workers.process import Worker
from prelite.workers.tensorflow import TENSORFLOW

GRAPH = g.chain_of_calls(2000).SerializeToString()  # As text, more than a pipe holds.
CONVERT = ["convert", "model", "-o", "out"]

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or /dev/full")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    signature = (lambda x: tf.tanh(x), {"x": tf.TensorSpec([2])})
    return modules.save(tmp_path_factory.mktemp("model"), serving_default=signature)


@pytest.fixture(autouse=True)
def folder(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "model")
    Path("in.pb").write_bytes(GRAPH)
    Path("out").write_bytes(b"old")
    Path("temporary").mkdir()
    schema.op_defs()  # Fills the cache for the processes that the tests start.


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def start():
    started = []

    def start(command, *arguments, **options):
        environment = os.environ | {"TMPDIR": str(Path("temporary").absolute())}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        words = [Path(sys.executable).with_name(command), *arguments]
        started.append(subprocess.Popen(words, env=environment, text=True, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def finish(process):
    _, err = process.communicate(timeout=120)
    return process.returncode, err


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def workers_of(process):
    """TensorFlow's worker and then LiteRT's, once the conversion has files of its own."""
    wait_until(lambda: any("worker" not in p.parent.name for p in Path("temporary").glob("*/tmp*")))
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    assert children
    return [int(pid) for pid in children]


@needs_linux
@pytest.mark.parametrize(
    ("number", "outcome"),
    [
        (signal.SIGINT, (130, "interrupted\n")),
        (signal.SIGTERM, (143, "terminated\n")),
        (signal.SIGHUP, (129, "terminated\n")),
    ],
)
def test_a_signal(start, number, outcome):
    before = snapshot()
    # A shell starts its background jobs with Ctrl-C ignored, and nohup ignores a hang-up.
    process = start("prelite", *CONVERT, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    workers = workers_of(process)
    process.send_signal(number)
    assert finish(process) == outcome
    assert snapshot() == before and not any(map(is_running, workers))


@needs_linux
def test_a_killed_worker(start):
    before = snapshot()
    workers = workers_of(process := start("prelite", *CONVERT))
    while process.poll() is None:  # A worker that dies before its first job is just replaced.
        time.sleep(0.5)
        for task in Path(f"/proc/{process.pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):  # It may just have ended.
                for pid in task.read_text().split():
                    if b"prelite.tensorflow" in Path(f"/proc/{pid}/cmdline").read_bytes():
                        os.kill(int(pid), signal.SIGKILL)
    status, err = finish(process)
    assert status == 1 and "TensorFlow crashed (Killed)" in err
    assert snapshot() == before and not any(map(is_running, workers))


@needs_linux
def test_the_workers_end_with_a_killed_command(start):
    workers = workers_of(process := start("prelite", *CONVERT))
    process.kill()
    wait_until(lambda: not any(map(is_running, workers)))
    assert not list(Path("temporary").glob("prelite-worker-*"))
    assert Path("out").read_bytes() == b"old"


def test_a_workers_temporary_files_go_with_it():
    worker = Worker("Python", preload="tempfile")
    made = Path(worker.jobs("tempfile").mkdtemp())
    assert made.is_dir()
    worker.stop()
    assert not made.parent.exists()


@pytest.mark.parametrize(
    "words",
    [
        ["prelite-opt", "in.pb", "-o", "out"],
        ["prelite-opt", "model", "-o", "new"],
        ["prelite", *CONVERT],
    ],
    ids=["file", "folder", "scratch"],
)
def test_a_full_disk(start, words):
    before = snapshot()
    process = start(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99)))
    status, err = finish(process)
    assert status == 1 and err.endswith("error: cannot write: File too large\n")
    assert snapshot() == before


@needs_linux
@pytest.mark.parametrize("flags", [["-o", "/dev/full", "--report", "out"], ["--report=/dev/full"]])
def test_if_one_output_fails_the_other_is_not_written(flags, capsys):
    before = snapshot()
    assert main([*CONVERT, *flags]) == 1
    assert "/dev/full: error: cannot write: No space left" in capsys.readouterr().err
    assert snapshot() == before


@needs_linux
@pytest.mark.parametrize("argument", ["in.pb", "--list-passes"])
def test_a_full_stdout(start, argument, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with Path("/dev/full").open("w") as full:
        process = start("prelite-opt", argument, stdout=full)
    assert finish(process) == (1, "error: No space left on device\n")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe(start, unbuffered, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    process = start("prelite-opt", "in.pb", "--emit", "pbtxt")
    assert process.stdout.readline() == "node {\n"
    process.stdout.close()
    assert finish(process) == (141, "")


@pytest.mark.parametrize("fault", ["corrupt", "unwritable"])
def test_a_bad_cache(fault, tmp_path, monkeypatch):
    def run():
        schema._parts.cache_clear()
        schema.op_defs.cache_clear()
        assert opt.main(["in.pb", "-o", "out"]) == 0
        assert len(schema.op_defs()) > 1000
        assert len(schema.message("GraphDef").FromString(Path("out").read_bytes()).node) == 2001

    TENSORFLOW.start()
    if fault == "unwritable":  # No folder can be made in a file, not even by root.
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "in.pb"))
        run()
        assert Path("in.pb").read_bytes() == GRAPH
        return
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run()
    (file,) = Path("cache/prelite").iterdir()
    file.write_bytes((whole := file.read_bytes())[:5000] + b"damage" + whole[5006:])
    run()
    assert b"damage" not in file.read_bytes()


def test_two_runs_at_once_with_one_output(start):
    runs = [start("prelite-opt", "in.pb", "-o", "out") for _ in range(2)]
    assert list(map(finish, runs)) == [(0, "")] * 2
    assert len(schema.message("GraphDef").FromString(Path("out").read_bytes()).node) == 2001
    assert not [*Path("temporary").iterdir(), *Path().glob(".*")]


@pytest.mark.parametrize(
    "line",
    [
        "convert in.pb -o in.pb",
        "convert in.pb -o link",
        "convert in.pb -o out --report model/../in.pb",
        "convert model -o model/saved_model.pb",
        "convert model/saved_model.pb -o model/variables/new.tflite",
        "convert model -o out --report model/report.json",
        "convert model -o out --calibration out",
        "prepare in.pb -o in.pb",
        "prepare model -o model",
        "prepare model -o model/new",
        "finish out -o out",
        "finish out -o model/new.tflite --source model",
        "opt in.pb -o in.pb",
        "opt link --from graphdef -o in.pb",
        "opt model -o model/saved_model.pb",
    ],
)
def test_the_input_is_never_the_output(line, capsys):
    Path("link").symlink_to("in.pb")
    before, words = snapshot(), line.split()
    assert (opt.main(words[1:]) if words[0] == "opt" else main(words)) == 1
    assert "would overwrite the input" in capsys.readouterr().err
    assert snapshot() == before


def test_a_folder_that_prelite_did_not_write_stays(capsys):
    shutil.copytree("model", "theirs")
    before = snapshot()
    assert main(["prepare", "model", "-o", "theirs"]) == 1
    assert opt.main(["model", "-o", "theirs"]) == 1
    assert capsys.readouterr().err.count("what prelite did not write") == 2
    assert snapshot() == before


def recurse():
    return recurse()


@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize(
    ("body", "name"),
    [
        (lambda: {}["a\nb"], "KeyError"),
        (recurse, "RecursionError"),
    ],
)
def test_a_fault_of_our_own(body, name, verbose, capsys):
    assert run_command(body, verbose=verbose) == 1
    *before, last = capsys.readouterr().err.splitlines()
    assert last.startswith(f"error: this is a fault in prelite ({name}")
    assert before[:1] == (["Traceback (most recent call last):"] if verbose else [])


def test_running_out_of_memory_is_no_fault(capsys):
    assert run_command(lambda: bytes(1 << 60), verbose=False) == 1
    assert capsys.readouterr().err.startswith("error: out of memory")
