from dataclasses import dataclass

import pytest

from fixtures import graphs as g
from prelite import Pipeline, PreliteError
from prelite_passes.errors import UsageError
from prelite_passes.pipeline import Pass, option
from prelite_passes.pipeline.syntax import parse_options

SELECT = "select-implementation"


@dataclass(frozen=True)
class DropFirst(Pass):
    name = "drop-first"

    loudly: bool = option(False, "")
    at_most: int | None = option(None, "")

    def run(self, module, context):
        del module.graph.body.nodes[0]


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("", ""),
        (" fold-branches , trim-library{} ", "fold-branches,trim-library"),
        ("builtin.module(func.func(fold-branches),trim-library)", "fold-branches,trim-library"),
        (SELECT + "{fallback=first}", SELECT),
        (SELECT + "{fallback=keep,device=GPU}", SELECT + "{device=GPU fallback=keep}"),
        (SELECT + "{ device='/gpu:0' }", SELECT + "{device=/gpu:0}"),
    ],
)
def test_a_pipeline_prints_as_it_parses(text, canonical):
    assert str(Pipeline.parse(text)) == canonical
    assert Pipeline.parse(canonical).passes == Pipeline.parse(text).passes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trim-libary", "did you mean 'trim-library'"),
        ("trim-library,", "column 14: expected the name"),
        ("trim-library fold-branches", "expected ','"),
        ("trim-library{", "never closed"),
        ("func.func(trim-library", r"expected ',' or '\)'"),
        ("a(" * 100, "nested more than"),
        ("trim-library{deep=1}", "takes none"),
        (SELECT + "{devise=CPU}", "did you mean 'device'"),
        (SELECT + "{fallback=never}", "one of first, keep"),
        (SELECT + "{device=1}", "not a device type"),
        (SELECT + "{device='CPU}", "unmatched '"),
    ],
)
def test_a_bad_pipeline_says_what_is_wrong(text, message):
    with pytest.raises(UsageError, match=message):
        Pipeline.parse(text)


def test_values_may_hold_commas_spaces_and_braces():
    options = parse_options("shape=1,2,3,name='a b' nested={x=1 y=2} flag")
    assert options == {"shape": "1,2,3", "name": "a b", "nested": "x=1 y=2", "flag": ""}


def test_options_take_the_types_of_their_fields():
    assert DropFirst.from_options({"loudly": "", "at-most": "3"}) == DropFirst(True, 3)
    with pytest.raises(UsageError, match="a whole number"):
        DropFirst.from_options({"at-most": "few"})


def test_a_pass_that_breaks_the_module_is_named():
    with pytest.raises(PreliteError, match="drop-first left the module invalid"):
        Pipeline([DropFirst()]).run(g.load(g.chain_of_calls(1)))
