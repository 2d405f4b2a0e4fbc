import numpy as np
import pytest
import tensorflow as tf

from fixtures import graphs, sessions
from fixtures import graphs as g
from fixtures.sessions import run
from prelite import PreliteError
from prelite_passes.ir import FunctionRef
from prelite_passes.ir.types import BOOL, FLOAT32, INT32

FOLD = "fold-branches"
BRANCHES = ["Two", "Three", "Four"]


def graph(*nodes):
    branches = [g.times(name, factor) for factor, name in enumerate(BRANCHES, 2)]
    return g.graph([g.placeholder(), *nodes], branches)


def index(value):
    return g.const("index", value, dtype=np.int32)


def conditional(op, condition):
    branches = {"then_branch": FunctionRef("Two"), "else_branch": FunctionRef("Three")}
    types = {"Tcond": g.attribute(condition, "dtype"), "Tin": (FLOAT32,), "Tout": (FLOAT32,)}
    return graph(condition, g.node("y", op, condition.name, "x", **branches, **types))


@pytest.mark.parametrize("value", [True, False, 0, 7, 0.5, b"", b"a", [], [0], [False, False]])
def test_an_if_takes_the_branch_that_tensorflow_takes(value):
    before = conditional("If", g.const("condition", value))
    after = g.transform(before, FOLD)
    assert g.find(after, "y").op == "StatefulPartitionedCall"
    assert run(after, "y:0", x=1) == run(before, "y:0", x=1)


def test_a_stateless_branch_becomes_a_stateless_call():
    after = g.transform(conditional("StatelessIf", g.const("condition", False)), FOLD)
    assert (g.find(after, "y").op, run(after, "y:0", x=1)) == ("PartitionedCall", 3)


@pytest.mark.parametrize("op", ["Case", "StatelessCase"])
@pytest.mark.parametrize(("value", "taken"), [(0, "Two"), (1, "Three"), (3, "Four"), (-1, "Four")])
def test_a_case_takes_its_branch_or_the_last(op, value, taken):
    before = graph(index(value), g.case("y", "index", BRANCHES, op))
    after = g.transform(before, FOLD)
    assert g.callee(after, "y") == taken
    assert run(after, "y:0", x=1) == run(before, "y:0", x=1)


@pytest.mark.parametrize(
    ("before", "feeds"),
    [
        (conditional("If", g.placeholder("condition", BOOL)), []),
        (conditional("If", g.const("condition", True)), ["condition"]),
        (graph(g.const("index", b"text"), g.case("y", "index", BRANCHES)), []),
    ],
    ids=["open", "fed", "no index"],
)
def test_what_is_not_known_stays(before, feeds):
    assert g.transform(before, FOLD, feeds=feeds) == before


def test_what_the_condition_waited_for_still_runs():
    check = g.node("check", "CheckNumerics", "x", T=FLOAT32, message="ran")
    copy = g.node("copy", "Identity", "index", "^check", T=INT32)
    after = g.transform(graph(check, index(0), copy, g.case("y", "copy", BRANCHES)), FOLD)
    assert g.callee(after, "y") == "Two"
    with pytest.raises(tf.errors.InvalidArgumentError, match="ran"):
        run(after, "y:0", x=np.nan)


def test_an_operand_from_an_unknown_op_keeps_its_type():
    before = graph(index(0), g.case("y", "index", BRANCHES))
    before.node[0].op = "Mystery"
    assert g.attribute(g.find(g.transform(before, FOLD), "y"), "Tin") == (FLOAT32,)


def test_a_branch_that_is_missing_is_an_error():
    with pytest.raises(PreliteError, match="node 'y': undefined function 'Gone'"):
        g.transform(graph(index(0), g.case("y", "index", ["Gone"])), FOLD)


@pytest.mark.parametrize("fetched", ["cond", "y"])
def test_the_call_leaves_a_scope_that_other_nodes_use(fetched):
    """TensorFlow would inline it as `cond/product`, and abort on the second node of that name."""
    sides = {"then_branch": FunctionRef("Twice"), "else_branch": FunctionRef("Twice")}
    nodes = [
        graphs.placeholder(),
        graphs.const("on", True),
        graphs.node("cond", "If", "on", "x", Tcond=BOOL, Tin=(FLOAT32,), Tout=(FLOAT32,), **sides),
        graphs.node("cond/product", "Neg", "cond", T=FLOAT32),
        graphs.node("y", "Neg", "cond/product", T=FLOAT32),
    ]
    graph = graphs.graph(nodes, [graphs.times("Twice", 2)])
    after = graphs.transform(graph, "fold-branches", fetches=[fetched])
    (call,) = (each.name for each in after.node if each.op.endswith("Call"))
    assert not any(each.name.startswith(f"{call}/") for each in after.node)
    assert sessions.run(after, f"{fetched}:0", x=3.0) == 6
