"""Runs the `RUN:` lines of the files under fixtures/passes.

`%s` is the file, `%S` its folder and `%t` a scratch path. A line that ends in `\\` continues.
"""

import importlib
import pkgutil
import re
import shlex
from pathlib import Path

import pytest

import benchmarks
from fixtures.shell import CommandError, run_script

ROOT = Path(__file__).parents[1] / "fixtures" / "passes"
FILES = sorted(path for path in ROOT.rglob("*") if path.suffix in (".mlir", ".pbtxt"))


def run_file(path, scratch):
    lines = re.findall(r"^\s*(?://|#) *RUN: *(.*)", path.read_text(), re.MULTILINE)
    assert lines, f"{path} has no RUN line"
    places = {"%s": path, "%S": path.parent, "%t": scratch / "t"}
    run_script(re.sub("%[sSt]", lambda m: shlex.quote(str(places[m[0]])), "\n".join(lines)))


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_fixture(path, tmp_path):
    run_file(path, tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "prelite-opt %s | filecheck %s --check-prefix=ABSENT",
        "not prelite-opt %s",
        "prelite-opt %t.pb 2>&1 | filecheck %s",
        "prelite-opt %s && prelite-opt %t.pb",
    ],
)
def test_the_runner_notices_a_failure(line, tmp_path):
    path = tmp_path / "a case.pbtxt"
    path.write_text(f"# RUN: {line}\n# CHECK: no such file\n# ABSENT: node\n")
    with pytest.raises(CommandError):
        run_file(path, tmp_path)


def test_every_benchmark_can_be_imported():
    names = [each.name for each in pkgutil.iter_modules(benchmarks.__path__)]
    assert all(importlib.import_module(f"benchmarks.{name}") for name in names)
