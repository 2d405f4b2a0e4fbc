"""Runs each page's `sh` blocks, in order, in a scratch folder of its own.

A block that opens with ```` ```mlir title=NAME ```` becomes the file NAME.
On the line above a block, `<!-- not run: why -->` leaves it out, and `<!-- must fail -->` expects
each of its lines to fail. A block under `<!-- output -->` is what the command before it prints.
"""

import re
import runpy
import shutil
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

import keras
import pytest

import prelite
from fixtures import demo, op_reference, oracle, rule_examples, tflite_examples
from fixtures.pass_reference import reference
from fixtures.shell import run_program, run_script
from prelite.cli import flags
from prelite_passes.lowering import lower_ops
from prelite_passes.rewrite.rule import rule_families, rules_in
from prelite_passes.tflite import rules

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
BLOCK = re.compile(r"^(<!--.*\n)?```(\w*)(?: title=(\S+))?\n((?s:.*?))^```$", re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
    if "```sh" in page.read_text() and page.name != "benchmarks.md"  # Those take minutes.
]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """The `python` command. The demo model is built, and Keras imported, only once."""
    model = cache(lambda: demo.build(tmp_path_factory.mktemp("demo")))

    def run(arguments):
        if arguments[:2] == ["-m", "fixtures.demo"]:
            shutil.copytree(model(), *arguments[2:])
        elif re.search(r"keras|tensorflow", _script(arguments)):
            keras.backend.clear_session(free_memory=False)  # This restarts the layers' numbers.
            runpy.run_path(arguments[0], run_name="__main__")
        else:
            return run_program([sys.executable, *arguments])
        return 0

    return run


def _script(arguments):
    return Path(arguments[0]).read_text() if len(arguments) == 1 else ""


@pytest.fixture
def pip(tmp_path, monkeypatch):
    """The `pip` command, which installs into the scratch folder and needs no network."""

    def run(arguments):
        flags = ["--quiet", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
        status = run_program([sys.executable, "-m", "pip", *arguments, *map(str, flags)])
        monkeypatch.syspath_prepend(tmp_path / "site")
        return status

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_succeed(page, python, pip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()
    shutil.copy(DOCS / "twins.mlir", "docs")
    printed = b""
    for mark, language, title, body in BLOCK.findall(page.read_text()):
        if title:
            Path(title).parent.mkdir(exist_ok=True)
            Path(title).write_text(body)
        elif language == "sh" and "not run" not in mark:
            script = re.sub(r"(?m)^(?=\S)", "not ", body) if "must fail" in mark else body
            printed = run_script(script, {"python": python, "pip": pip})
        elif mark.startswith("<!-- output -->"):
            assert printed.decode().strip() == body.strip()


def test_the_pass_reference_is_up_to_date():
    assert (DOCS / "passes.md").read_text() == reference(), "run `make docs`"


def test_the_list_of_lowered_ops_is_up_to_date():
    assert (DOCS / "ops.md").read_text() == op_reference.reference(), "run `make docs`"


def file_in_the_guide(name):
    blocks = BLOCK.findall((DOCS / "writing-a-rule.md").read_text())
    (source,) = (body for _, _, title, body in blocks if title == name)
    return source


@pytest.mark.parametrize(
    ("name", "new_op"), [("hyperbolic.py", "EXP"), ("swish.py", "LOGISTIC")], ids=["op", "pattern"]
)
def test_the_guides_rule_gives_tensorflows_results(name, new_op, tmp_path, monkeypatch):
    exec(file_in_the_guide(name), vars(guide := ModuleType("guide")))
    (rule,) = rules_in(guide)
    families = {name: [] for name in lower_ops.families()} | {"guide": [rule]}
    monkeypatch.setattr(lower_ops, "families", lambda: families)
    model = rule_examples.Model(cases := rule_examples.cases_of([rule]), tmp_path / "model")
    content = prelite.convert(model.folder, verify=False).content
    assert new_op in oracle.ops(content)
    signature = rule_examples.runner(content)
    for case in cases:
        model.check(case, signature(case.name))


def test_the_guides_rule_on_tflite_ops_needs_only_its_file(tmp_path, monkeypatch):
    (tmp_path / "from_the_guide.py").write_text(file_in_the_guide("scaled_dense.py"))
    monkeypatch.setattr(rules, "__path__", [*rules.__path__, str(tmp_path)])
    uncached = rule_families.__wrapped__
    monkeypatch.setattr("prelite_passes.rewrite.rule.rule_families", uncached)
    (rule,) = uncached(rules)["from_the_guide"]
    for content in tflite_examples.check_rule(rule):
        assert "MUL" not in oracle.ops(content)


def test_each_message_under_troubleshooting_exists():
    files = [path for package in ("converter", "passes") for path in (ROOT / package).rglob("*.py")]
    source = "".join(path.read_text() for path in files)
    quoted = re.findall(r"(?m)^\| `(.+?)` \|", (DOCS / "troubleshooting.md").read_text())
    assert quoted
    assert [message for message in quoted if message not in source] == []


def test_each_flag_is_in_the_manual():
    text = (DOCS / "converting.md").read_text() + (DOCS / "commands.md").read_text()
    described = set(re.findall(r"`(--[\w-]+)", text))
    assert {flag for topic in flags.TOPICS.values() for flag in topic} <= described


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in table] == []


def test_links_lead_somewhere():
    for page in ROOT / "README.md", *DOCS.glob("*.md"):
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / (target or page.name)).read_text(errors="replace")
            titles = [re.sub(r"[^\w -]", "", t).lower() for t in re.findall(r"(?m)^#+ (.*)", text)]
            assert not anchor or anchor in [title.replace(" ", "-") for title in titles], page
