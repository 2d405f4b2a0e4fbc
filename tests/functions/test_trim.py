import pytest

from fixtures import graphs as g
from fixtures.sessions import run
from prelite import Pipeline
from prelite_passes.ir import FunctionRef

TRIM = "trim-library"


def calling(name, *functions):
    return g.graph([g.placeholder(), g.call("y", name, "x")], functions)


def kept(graph, pipeline=TRIM):
    return set(g.functions_of(g.transform(graph, pipeline)))


def test_only_what_is_reached_stays():
    unreached = [g.caller("Ping", "Pong"), g.caller("Pong", "Ping"), g.caller("Dead", "Leaf")]
    before = calling("Outer", g.caller("Outer", "Leaf"), g.times("Leaf", 2), *unreached)
    assert kept(before) == {"Outer", "Leaf"}
    assert run(g.transform(before, TRIM), "y:0", x=1) == run(before, "y:0", x=1)


def test_direct_calls_and_attributes_at_any_depth_are_edges():
    deep = (FunctionRef("B", {"inner": FunctionRef("C", {"more": (FunctionRef("D"),)})}),)
    functions = [g.function("A", helper=FunctionRef("E")), *map(g.function, "BCDEF")]
    before = g.graph([g.node("a", "A"), g.node("b", "Mystery", bodies=deep)], functions)
    assert kept(before) == set("ABCDE")


def test_a_gradient_stays_and_goes_with_its_function():
    before = calling("A", *map(g.function, ["A", "GradA", "B", "GradB"]))
    for name in "AB":
        before.library.gradient.add(function_name=name, gradient_func=f"Grad{name}")
    assert kept(before) == {"A", "GradA"}
    assert list(g.transform(before, TRIM).library.gradient) == before.library.gradient[:1]


@pytest.mark.parametrize("key", ["forward_function_name", "backward_function_name"])
def test_a_training_partner_stays(key):
    assert kept(calling("A", g.function("A", **{key: "B"}), g.function("B"))) == {"A", "B"}


def test_twins_stay_until_they_are_chosen_between():
    before = calling("ScaleGpu", *g.scale_twins())
    assert kept(before) == {"ScaleCpu", "ScaleGpu"}
    assert kept(g.transform(before, "select-implementation{device=CPU}")) == {"ScaleCpu"}


def test_a_composite_goes_only_when_nothing_reaches_it():
    functions = [*g.scale_twins(), g.function("Lookup", api_implements="scale")]
    assert kept(calling("Lookup", *functions)) == {"Lookup"}
    assert kept(calling("ScaleCpu", *functions)) == {"ScaleCpu", "ScaleGpu"}


def test_a_public_function_is_a_root():
    module = g.load(g.graph([], [g.caller("A", "B"), g.function("B"), g.function("C")]))
    module.functions["A"].public = True
    assert Pipeline.parse(TRIM).run(module).counts == {"functions dropped": 1}
    assert [function.name for function in module.functions] == ["A", "B"]
