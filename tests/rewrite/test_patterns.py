"""Rules that match a pattern of several nodes."""

import random
from itertools import product

import numpy as np
import pytest

from fixtures import graphs, sessions
from fixtures.graphs import const, node
from prelite.driver.context import new_context
from prelite.formats import io
from prelite_passes.ir import ShapeAttr, Uses, walk
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import FLOAT32, INT32, STRING
from prelite_passes.rewrite import driver
from prelite_passes.rewrite.rules import (
    ANY,
    apply_rules,
    capture,
    constant,
    lowers,
    many,
    one_of,
    op,
    require,
)
from prelite_passes.rewrite.use_counts import UseCounts

X, Y, Z = map(capture, "xyz")
FEEDS = {"p": np.float32([[1, -2, 3], [0.5, 4, -1]]), "q": np.float32([[2, 0.25, -3]] * 2)}


def rule(pattern, function):
    return lowers(pattern, because="a test", examples=())(function)


def graph(text, *more):
    """Each part of `text` is a float node's name, op and inputs. `p` and `q` are the inputs."""
    inputs = [node(n, "Placeholder", dtype=FLOAT32, shape=ShapeAttr((None, 3))) for n in FEEDS]
    nodes = [node(*part.split(), T=FLOAT32) for part in text.split(";") if part]
    return graphs.graph([*inputs, *nodes, *more])


def number(name, value, *controls):
    return const(name, value, *controls, dtype=np.float32)


def applied(proto, *rules, fetches=("out",), **ends):
    module = graphs.load(proto, fetches=list(fetches), **ends)
    count = apply_rules(module, new_context(), rules)
    return type(proto).FromString(io.dumps(module, "graphdef")), count


def matches(pattern, proto, **ends):
    """For each match at the node `out`, the names of the nodes in `x`, `y` and `z`."""
    found = []

    def record(b, **captures):
        if b.node.name == "out":
            found.append(" ".join(describe(captures[key]) for key in sorted(captures)))

    def describe(captured):
        if isinstance(captured, list):
            return f"[{' '.join(map(describe, captured))}]"
        return captured.value.node.name if hasattr(captured, "value") else repr(captured)

    vars(watcher := rule(pattern, record))["captures"] = dict.fromkeys("xyz", True)
    applied(proto, watcher, **ends)
    return found


SIN, COS = op("Sin", X), op("Cos", Y)


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        (SIN * Y, "s Sin p; out Mul s q", ["p q"]),
        (SIN * Y, "s Sin p; out Mul q s", ["p q"]),
        (SIN * Y, "s Sin p; t Sin q; out Mul s t", ["p t", "q s"]),
        (SIN * Y, "s Cos p; out Mul s q", []),
        (SIN - Y, "s Sin p; out Sub s q", ["p q"]),
        (SIN - Y, "s Sin p; out Sub q s", []),
        (SIN + Y, "s Sin p; out Add s q", ["p q"]),
        (X * Y, "out Mul p p", ["p p"]),
        (SIN * X, "s Sin p; out Mul p s", ["p"]),
        (SIN * X, "s Sin p; out Mul q s", []),
        # Only the last operand shows that the sum's operands have to be swapped.
        ((X + Y) / X, "s AddV2 p q; out RealDiv s q", ["q p"]),
        (-one_of(SIN, COS), "s Cos p; out Neg s", ["p"]),
        (-one_of(SIN, X), "s Sin p; out Neg s", ["p", "s"]),
        (one_of(SIN, COS), "out Cos q", ["q"]),
        (-op(("Sin", "Cos"), ANY).named("x"), "s Cos p; c Identity s; out Neg c", ["s"]),
        (SIN * X, "a Identity p; s Sin a; b Identity s; c Identity b; out Mul c p", ["a"]),
        (-SIN, "s Sin p; c Identity s ^q; out Neg c", []),
        (SIN * X, "a Identity p ^q; s Sin a; out Mul s p", []),
        (op("Mul", X), "out Mul p q", []),
    ],
)
def test_what_matches(pattern, text, expected):
    assert matches(pattern, graph(text)) == expected


@pytest.mark.parametrize("fed", ["s", "c"])
def test_a_fed_value_hides_what_computes_it(fed):
    assert matches(-SIN, graph("s Sin p; c Identity s; out Neg c"), feeds=[fed]) == []


def test_a_comparison_matches_its_mirror_image():
    assert matches(X < Y, graph("out Greater p q")) == ["q p"]
    assert matches(X < Y, graph("out Less p q")) == ["p q"]
    assert matches(X < Y, graph("out LessEqual p q")) == []


def test_strings_do_not_commute():
    texts = [graphs.placeholder(name, STRING) for name in "ab"]
    assert matches(X + Y, graph("", *texts, node("out", "Add", "a", "b", T=STRING))) == ["a b"]


def test_a_node_with_effects_is_not_matched_inside():
    drawn = node("r", "RandomUniform", "n", T=INT32, dtype=FLOAT32)
    proto = graph("out Neg r", const("n", [3], dtype=np.int32), drawn)
    assert matches(-op("RandomUniform", X), proto) == []


@pytest.mark.parametrize(
    ("wanted", "value", "is_match"),
    [
        (0.1, 0.1, True),
        (0.1, 0.1000001, False),
        (constant(0.1, relative=1e-5), 0.1000001, True),
        (constant(0.1, relative=1e-5), 0.1001, False),
        (2, [2, 2, 2], True),
        (2, [2, 2, 3], False),
        (2, [[[2]]], False),  # It would add an axis to the product.
        (2, [[2], [2]], False),  # It would broadcast a batch of one.
        ([1, 2, 3], [1, 2, 3], True),
        ([1, 2, 3], [[1, 2, 3]], False),
        ([2, 2, 2], 2, False),
        (constant(), [[1], [2]], True),
    ],
)
def test_constants(wanted, value, is_match):
    assert matches(X * wanted, graph("out Mul k p", number("k", value))) == ["p"] * is_match


def test_near_misses_of_constants():
    assert matches(X * constant(), graph("out Mul p q")) == []
    assert matches(X @ 1, graph("out MatMul p k", number("k", np.ones((3, 3))))) == []
    total = graph("out Sum p k", const("k", 0, dtype=np.int32))
    assert [matches(op("Sum", X, axis), total) for axis in (0, 0.5)] == [["p"], []]


@pytest.mark.parametrize(("second", "expected"), [(2, ["p j"]), (3, []), ([2], [])])
def test_equal_small_constants_are_one_capture(second, expected):
    proto = graph("m Sub p j; out Sub m k", number("j", 2), number("k", second))
    assert matches(X - Y - Y, proto) == expected


def test_equal_constants_that_wait_for_different_nodes_are_not_one_capture():
    proto = graph("m Sub p j; out Sub m k", number("j", 2), number("k", 2, "^q"))
    assert matches(X - Y - Y, proto) == []


def test_two_reads_of_a_reference_variable_are_not_one_capture():
    variable = node("v", "VariableV2", dtype=FLOAT32, shape=ShapeAttr((3,)))
    proto = graph("a Identity v; c Identity v; out Sub a c", variable)
    assert (matches(X - X, proto), matches(X - Y, proto)) == ([], ["a c"])


def test_attributes():
    def total(**attrs):
        inner = node("s", "Sum", "p", "k", T=FLOAT32, **attrs)
        return graph("out Neg s", const("k", 0, dtype=np.int32), inner)

    assert matches(-op("Sum", X, 0, keep_dims=False), total()) == ["p"]
    assert matches(-op("Sum", X, 0, keep_dims=False), total(keep_dims=True)) == []
    assert matches(-op("Sum", X, 0, keep_dims=Y), total()) == ["p False"]
    assert matches(-op("Sum", X, 0, keep_dims=Y), total(keep_dims=True)) == ["p True"]


def test_an_op_must_be_plain_unless_the_pattern_mentions_the_attribute():
    proto = graph("", node("out", "MatMul", "p", "q", T=FLOAT32, transpose_b=True))
    assert matches(X @ Y, proto) == []
    assert matches(op("MatMul", X, Y, transpose_b=ANY), proto) == ["p q"]
    assert matches(op("MatMul", X, Y, transpose_a=Z, transpose_b=Z), proto) == []


def test_many_operands_and_results():
    axis = const("k", 0, dtype=np.int32)
    joined = graph("", axis, node("out", "ConcatV2", "p", "q", "p", "k", T=FLOAT32, N=3))
    assert matches(op("ConcatV2", X, many("y"), 0), joined) == ["p [q p]"]
    assert matches(op("ConcatV2", many("y"), 1), joined) == []
    assert matches(op("ConcatV2", ANY, ANY, ANY, ANY, many("y"), 0), joined) == []
    split = graph("out Neg s:1", axis, node("s", "Split", "k", "p", T=FLOAT32, num_split=2))
    halves = op("Split", 0, X)
    assert [matches(-each, split) for each in (halves, halves.result(1))] == [[], ["p"]]


ALONE = SIN.unshared()


@pytest.mark.parametrize(
    ("pattern", "text", "fetches", "is_match"),
    [
        (-ALONE, "s Sin p; out Neg s", "out", True),
        (-ALONE, "s Sin p; out Neg s", "out s", False),
        (-ALONE, "s Sin p; out Neg s; other Cos s", "out other", False),
        (-ALONE, "s Sin p; out Neg s; dead Cos s", "out", True),
        (-ALONE, "s Sin p; out Neg s; other Cos s", "", False),
        (-ALONE, "s Sin p; out Neg s", "", True),
        (-ALONE, "s Sin p; out Neg s; other Cos s", "other", False),
        (-ALONE, "s Sin p; out Neg s; other Cos p ^s", "out other", False),
        (-ALONE, "s Sin p; c Identity s; out Neg c", "out", True),
        (-ALONE, "s Sin p; c Identity s; out Neg c; other Cos c", "out other", False),
        (ALONE - ALONE, "s Sin p; c Identity s; out Sub c s", "out", True),
        (ALONE - ANY, "s Sin p; out Sub s s", "out", False),
    ],
)
def test_an_unshared_node_has_no_use_outside_the_match(pattern, text, fetches, is_match):
    assert matches(pattern, graph(text), fetches=fetches.split()) == ["p"] * is_match


def test_uses_follow_earlier_replacements():
    cancel = rule(op("Neg", -X), lambda b, x: x)
    watch = rule(op("Cos", ALONE), lambda b, x: b.cos(b.sin(x)))
    chain = "s Sin p; a Neg s; b Neg a; out Cos b"
    assert applied(graph(chain), cancel, watch)[1] == 2
    for shared in "ab":
        proto = graph(f"{chain}; other Exp {shared}")
        assert applied(proto, cancel, watch, fetches=["out", "other"])[1] == 1


@pytest.mark.parametrize(("write", "count"), [("results", 3), ("final", 1)])
def test_a_pattern_sees_what_replaced_an_anchor_and_spares_a_final_node(write, count):
    to_tangent = rule("Exp", lambda b, x: getattr(b, write)("Tan", x))
    to_sine = rule("Tan", lambda b, x: b.sin(x))
    watch = rule(-one_of(SIN, op("Tan", X).unshared()), lambda b, x: x)
    fetches = ["out", "e"] if write == "results" else ["out"]
    proto = graph("e Exp p; out Neg e")
    assert applied(proto, to_tangent, to_sine, watch, fetches=fetches)[1] == count


def test_the_next_match_is_tried_when_the_function_refuses_one():
    def prefers_q(b, x, y):
        require(x.value.node.name == "q", "it is not q")
        return x - y

    after, _ = applied(graph("out Mul p q"), rule(X * Y, prefers_q))
    np.testing.assert_array_equal(sessions.run(after, "out:0", **FEEDS), FEEDS["q"] - FEEDS["p"])


def test_a_capture_of_one_alternative_has_a_default():
    scaled = rule(-one_of(SIN * Y, SIN), lambda b, x, y=-1.0: x * y)
    after, _ = applied(graph("s Sin p; out Neg s"), scaled)
    np.testing.assert_array_equal(sessions.run(after, "out:0", **FEEDS), -FEEDS["p"])


@pytest.mark.parametrize("waiter", ["m", "k"])
def test_the_replacement_waits_for_what_inner_nodes_waited_for(waiter):
    waits = {name: ["^first"] * (name == waiter) for name in "mk"}
    inner = node("m", "Mul", "p", "k", *waits["m"], T=FLOAT32)
    proto = graph("out Neg m", node("first", "NoOp"), number("k", -1, *waits["k"]), inner)
    after, count = applied(proto, rule(-(X * -1), lambda b, x: x))
    module = graphs.load(after, fetches=["out"])
    needed = {each.name for each in ancestors(module.anchors)}
    assert count == 1 and "first" in needed and needed.isdisjoint("mk")


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda: rule(-X, lambda b, y: y), "does not capture 'y'"),
        (lambda: rule(SIN.named("y"), lambda b, y: y), "does not capture 'y'"),
        (lambda: rule(one_of(SIN, COS), lambda b, x: x), "'x' of <lambda> needs a default"),
        (lambda: rule(X, lambda b, x: x), "must be an op"),
        (lambda: lowers("Sin", SIN, because="", examples=()), "not both"),
        (lambda: op("Sin", "x"), "neither a pattern nor a number"),
        (lambda: op("Sin", None), "None is not a pattern"),
        (lambda: op("Pack", many(), many()), "only one"),
        (lambda: op("Sum", X, keep_dims=SIN), "must be a value"),
        (lambda: one_of(X, many()), "one value"),
        (lambda: X.unshared(), "only the pattern of an op"),
        (lambda: SIN or COS, "no truth value"),
    ],
)
def test_a_faulty_pattern_is_refused_where_it_is_written(make, fault):
    with pytest.raises(TypeError, match=fault):
        make()


def test_a_long_chain_is_fused_in_one_sweep():
    steps = ";".join(f"c{n} Identity n{n}; n{n + 1} Mul c{n} q" for n in range(1100))
    fold = rule((X * Y).unshared() * Y, lambda b, x, y: x * b.square(y))
    assert applied(graph(f"n0 Sin p; {steps}"), fold, fetches=["n1100"])[1] == 550


IDENTITIES = [
    rule(op("Neg", -X), lambda b, x: x),
    rule((X + Y) - Y, lambda b, x: x),
    rule(X + (-Y).unshared(), lambda b, x, y: x - y),
    rule(X - (-Y).unshared(), lambda b, x, y: x + y),
    rule((-X).unshared() * Y, lambda b, x, y: -(x * y)),
    rule((X * Y).unshared() + (X * Z).unshared(), lambda b, x, y, z: x * (y + z)),
    rule(X * -1, lambda b, x: -x),
]
ARITY = {"Neg": 1, "Identity": 1, "AddV2": 2, "Sub": 2, "Mul": 2}


def random_graph(generator, prefix):
    """Returns the text of its nodes, and its outputs."""
    names, parts = ["p", "q"], []
    for at in range(12):
        kind = generator.choice([*ARITY, "Neg"])
        inputs = [generator.choice(names[-3:]) for _ in range(ARITY[kind])]
        if kind == "Mul":
            inputs[generator.randrange(2)] = generator.choice(["p", "minus"])
        if generator.random() < 0.1:
            inputs.append(f"^{generator.choice(names)}")
        names.append(f"{prefix}_{at}")
        parts.append(" ".join([names[-1], kind, *inputs]))
    return ";".join(parts), [names[-1], generator.choice(names[2:-1])]


def test_true_identities_keep_the_results_of_random_graphs(monkeypatch):
    """Also, the counts that the driver kept must equal those of the finished graph."""
    counters = []
    monkeypatch.setattr(
        driver, "UseCounts", lambda *args: counters.append(UseCounts(*args)) or counters[-1]
    )
    generator = random.Random(0)
    texts, outputs = zip(*(random_graph(generator, f"g{n}") for n in range(100)), strict=True)
    fetches = [name for each in outputs for name in each]
    proto = graph(";".join(texts), number("minus", -1))
    module = graphs.load(proto, fetches=fetches)
    assert apply_rules(module, new_context(), IDENTITIES) > 100
    after = type(proto).FromString(io.dumps(module, "graphdef"))
    tensors = [f"{name}:0" for name in fetches]
    np.testing.assert_array_equal(*(sessions.run(g, tensors, **FEEDS) for g in (after, proto)))

    (counts,), live, uses = counters, ancestors(module.anchors), Uses(module.graph)
    for each in walk(module.graph):
        readers = sum(reader in live for reader in uses.readers(each.output))
        is_pinned = each in module.anchors or (each in live and uses.is_awaited(each))
        assert counts[each] in {readers + is_pinned, readers + (each in module.anchors)}, each
        assert bool(counts[each]) == (each in live), each


def test_a_formula_matches_every_order_of_its_commuting_operands():
    pattern = (SIN + COS) * (X * Z + 2)
    operands = ["s", "c"], ["p", "e"], ["m", "k"], ["a", "b"]
    for orders in product([1, -1], repeat=4):
        a, m, b, out = (" ".join(each[::n]) for each, n in zip(operands, orders, strict=True))
        text = f"s Sin p; c Cos q; e Exp q; a AddV2 {a}; m Mul {m}; b AddV2 {b}; out Mul {out}"
        assert matches(pattern, graph(text, number("k", 2))) == ["p q e"]
