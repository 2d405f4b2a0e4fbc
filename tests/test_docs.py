"""Runs each page's `sh` blocks, in order, in a scratch folder of its own.

A block that opens with ```` ```mlir title=NAME ```` becomes the file NAME.
On the line above a block, `<!-- not run: why -->` leaves it out, and `<!-- must fail -->` expects
each of its lines to fail.
"""

import re
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest

from fixtures import demo
from fixtures.shell import run_program, run_script

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"^(<!--.*\n)?```(\w*)(?: title=(\S+))?\n((?s:.*?))^```$", re.MULTILINE)
PAGES = [
    page
    for page in sorted(DOCS.glob("*.md"))
    if "```sh" in page.read_text() and page.name != "benchmarks.md"  # Those take minutes.
]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """The `python` command, with the demo model built only once."""
    model = cache(lambda: demo.build(tmp_path_factory.mktemp("demo")))

    def run(arguments):
        if arguments[:2] != ["-m", "fixtures.demo"]:
            return run_program([sys.executable, *arguments])
        shutil.copytree(model(), *arguments[2:])
        return 0

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_succeed(page, python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for mark, language, title, body in BLOCK.findall(page.read_text()):
        if title:
            Path(title).write_text(body)
        elif language == "sh" and "not run" not in mark:
            script = re.sub(r"(?m)^(?=\S)", "not ", body) if "must fail" in mark else body
            run_script(script, {"python": python})
