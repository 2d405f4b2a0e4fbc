import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures import graphs, sessions
from fixtures import graphs as g
from fixtures.sessions import run
from prelite import PreliteError
from prelite_passes.ir import AttrRef, FunctionRef
from prelite_passes.ir.types import BOOL, FLOAT32

SELECT = "select-implementation"
TPU = "/device:TPU:0"
CALL_OPS = ["direct", "PartitionedCall", "StatefulPartitionedCall"]


def calling(name, device="", *more, **rest):
    nodes = [g.placeholder(), g.call("y", name, "x", device=device, **rest)]
    return g.graph(nodes, [*g.scale_twins(), *more])


@pytest.mark.parametrize("op", CALL_OPS)
def test_a_call_runs_the_twin_for_its_device(op):
    before = calling("ScaleGpu", g.CPU, op=op)
    after = g.transform(before, SELECT)
    assert (run(before, "y:0", x=1), run(after, "y:0", x=1)) == (3, 2)
    assert g.attribute(g.find(after, "y"), "_selected_for") == "CPU"


@pytest.mark.parametrize(
    "device",
    ["/gpu:0", "/GPU:1", "gpu:0", g.GPU, "/device:GPU", "/job:a/replica:0/task:0/device:GPU:*"],
)
def test_spellings_of_a_device(device):
    assert g.callee(g.transform(calling("ScaleCpu", device), SELECT), "y") == "ScaleGpu"


@pytest.mark.parametrize("device", ["", g.GPU, "nonsense"])
def test_the_option_overrides_the_node(device):
    after = g.transform(calling("ScaleGpu", device), SELECT + "{device=cpu}")
    assert (g.callee(after, "y"), g.find(after, "y").device) == ("ScaleCpu", device)


@pytest.mark.parametrize("device", ["", "/job:a", "/device:*", "nonsense", "/gpu:x"])
def test_a_call_needs_a_readable_device(device):
    with pytest.raises(PreliteError, match=r"node 'y'.*device=CPU"):
        g.transform(calling("ScaleGpu", device), SELECT)


@pytest.mark.parametrize("device", ["", "nonsense", g.GPU])
@pytest.mark.parametrize("attrs", [{}, {"api_implements": "scale"}, {"_implements": "scale"}])
def test_composites_and_ordinary_functions_are_left_alone(attrs, device):
    before = calling("Other", device, g.times("Other", 5, **attrs))
    assert g.transform(before, SELECT) == before


def test_a_composite_is_never_the_fallback():
    before = calling("ScaleGpu", g.CPU, g.times("Lookup", 5, api_implements="scale"))
    del before.library.function[1]
    assert g.callee(g.transform(before, SELECT), "y") == "ScaleGpu"


def test_the_2018_spellings_join_the_same_interface():
    old = {f"experimental_{key}": value for key, value in g.twin("scale", "TPU").items()}
    before = calling("ScaleCpu", TPU, g.times("ScaleTpu", 5, **old))
    assert g.callee(g.transform(before, SELECT), "y") == "ScaleTpu"


def test_the_fallback_is_the_cpu_twin_then_the_first():
    before = calling("ScaleNpu", TPU, g.times("ScaleNpu", 5, **g.twin("scale", "NPU")))
    after = g.transform(before, SELECT)
    assert g.callee(after, "y") == "ScaleCpu"
    assert g.attribute(g.find(after, "y"), "_selected_for") == "TPU"
    del before.library.function[1]
    assert g.callee(g.transform(before, SELECT), "y") == "ScaleGpu"


def test_fallback_keep_leaves_the_call_unresolved():
    before, pipeline = calling("ScaleGpu", TPU), SELECT + "{fallback=keep}"
    assert g.transform(before, pipeline) == before
    assert g.remarks(before, pipeline) == ["node 'y': remark: 'ScaleGpu' has no twin for TPU"]


def test_nothing_else_changes():
    expected = calling("ScaleCpu", g.CPU, _note="kept", _selected_for="CPU")
    assert g.transform(calling("ScaleGpu", g.CPU, _note="kept"), SELECT) == expected


def test_a_resolved_call_needs_no_device_later():
    once = g.transform(calling("ScaleGpu"), SELECT + "{device=CPU}")
    assert g.transform(once, SELECT) == once


def test_a_call_inherits_the_device_of_those_that_reach_it():
    before = calling("Outer", g.CPU, g.caller("Outer", "Middle"), g.caller("Middle", "ScaleGpu"))
    assert (run(before, "y:0", x=1), run(g.transform(before, SELECT), "y:0", x=1)) == (3, 2)


def test_its_own_device_beats_the_inherited_one():
    before = calling("Outer", g.CPU, g.caller("Outer", "ScaleCpu", g.GPU))
    assert g.callee(g.transform(before, SELECT), "Outer.inner") == "ScaleGpu"


def test_callers_that_disagree_give_no_device():
    before = calling("Outer", g.CPU, g.caller("Outer", "ScaleGpu"))
    before.node.append(g.call("z", "Outer", "x", device=g.GPU))
    with pytest.raises(PreliteError, match=r"'Outer', node 'inner'.*disagree \(CPU, GPU\)"):
        g.transform(before, SELECT)


def test_a_twin_that_was_passed_over_does_not_disagree():
    outer = [g.caller(f"Outer{d}", "Shared", **g.twin("outer", d)) for d in ("CPU", "GPU")]
    before = calling("OuterGPU", g.CPU, *outer, g.caller("Shared", "ScaleGpu"))
    assert run(g.transform(before, SELECT), "y:0", x=1) == 2


def test_recursion_ends():
    recursive = g.caller("Outer", "ScaleGpu")
    recursive.node_def.append(g.call("again", "Outer", "x"))
    after = g.transform(calling("Outer", g.CPU, recursive), SELECT)
    assert g.callee(after, "Outer.inner") == "ScaleCpu"


def test_readers_of_a_direct_call_follow_the_twins_result_names():
    outer = g.function("Outer", [g.node("inner", "ScaleGpu", "x")], {"y": "inner:on_gpu:0"})
    assert run(g.transform(calling("Outer", g.CPU, outer), SELECT), "y:0", x=1) == 2


def test_so_do_readers_of_a_list_of_open_length():
    many = {"type": FLOAT32.code, "number_attr": "N"}
    ports = {"arguments": {"x": many}}
    twins = [
        g.function(f"All{d}", [], {d: "x"}, **ports, results={d: many}, **g.twin("all", d))
        for d in ("CPU", "GPU")
    ]
    inner = g.node("inner", "AllGPU", "x", device=g.CPU, N=AttrRef("N"))
    outer = g.function("Outer", [inner], {"y": "inner:GPU"}, **ports, results={"y": many})
    after = g.transform(g.graph([], [*twins, outer]), SELECT)
    assert g.functions_of(after)["Outer"].ret["y"] == "inner:CPU"


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["ScaleCpu", "ScaleGpu", "Lookup"]),
            st.sampled_from(CALL_OPS),
            st.sampled_from([g.CPU, g.GPU, TPU]),
            st.integers(0, 99),
        ),
        min_size=1,
        max_size=6,
    ),
    st.randoms(use_true_random=False),
)
def test_any_tree_of_calls_computes_what_its_devices_ask_for(calls, random):
    nodes, expected = [g.placeholder("n0")], [1]
    for number, (name, op, device, pick) in enumerate(calls, 1):
        nodes.append(g.call(f"n{number}", name, f"n{pick % number}", op=op, device=device))
        factor = 5 if name == "Lookup" else 3 if device == g.GPU else 2
        expected.append(expected[pick % number] * factor)
    random.shuffle(nodes)
    before = g.graph(nodes, [*g.scale_twins(), g.times("Lookup", 5, api_implements="scale")])
    pipeline = f"{SELECT},trim-library"
    after = g.transform(before, pipeline)
    assert g.transform(before) == before
    assert g.transform(after, pipeline) == after
    assert run(after, [f"n{number}:0" for number in range(len(nodes))], n0=1) == expected


@pytest.mark.parametrize(("other", "expected"), [("Five", 2), ("ScaleCpu", 3)])
def test_a_twin_as_a_branch_is_selected_unless_the_branch_chooses_between_twins(other, expected):
    sides = {"then_branch": FunctionRef("ScaleGpu"), "else_branch": FunctionRef(other)}
    types = {"Tcond": BOOL, "Tin": (FLOAT32,), "Tout": (FLOAT32,)}
    branch = graphs.node("y", "If", "on", "x", device=graphs.CPU, **types, **sides)
    nodes = [graphs.placeholder(), graphs.placeholder("on", BOOL), branch]
    graph = graphs.graph(nodes, [*graphs.scale_twins(), graphs.times("Five", 5)])
    assert "ScaleCpu" in graphs.functions_of(graphs.transform(graph, "trim-library"))
    after = graphs.transform(graph, "select-implementation,trim-library")
    assert sessions.run(after, "y:0", x=1.0, on=True) == expected
