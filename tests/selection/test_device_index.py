import pytest

from fixtures import graphs as g
from fixtures.sessions import run
from prelite_passes.ir.types import INT32

SELECT = "select-implementation"
BRANCHES = ["Times10", "Times11", "Times12", "Times13"]


def device_index(*controls):
    names = ("CPU", "TPU_REPLICATED_CORE", "GPU")
    return g.node("index", "DeviceIndex", *controls, device=g.CPU, device_names=names)


def graph(*nodes, functions=()):
    branches = [g.times(name, int(name[-2:])) for name in BRANCHES]
    return g.graph([g.placeholder(), *nodes], [*branches, *functions])


@pytest.mark.parametrize("op", ["Case", "StatelessCase"])
@pytest.mark.parametrize(
    ("device", "position"), [("CPU", 0), ("TPU_REPLICATED_CORE", 1), ("GPU", 2), ("TPU", 3)]
)
def test_it_becomes_the_position_of_the_cases_device(op, device, position):
    before = graph(device_index(), g.node("y", op, "index", device=f"/device:{device}:0"))
    index = g.find(g.transform(before, SELECT), "index")
    assert (index.op, sorted(index.attr)) == ("Const", ["dtype", "value"])
    assert (g.attribute(index, "dtype"), g.attribute(index, "value").array) == (INT32, position)


def test_cases_on_different_devices_get_a_constant_each():
    cases = [g.case(name, "index", BRANCHES, device=f"/{name}:0") for name in ("cpu", "gpu")]
    before = graph(device_index(), *cases)
    after = g.transform(before, SELECT)
    assert run(before, ["cpu:0", "gpu:0"], x=1) == [10, 10]
    assert run(after, ["cpu:0", "gpu:0"], x=1) == [10, 12]
    assert g.transform(after, SELECT) == after


def test_it_is_found_through_an_identity():
    copy = g.node("copy", "Identity", "index", T=INT32)
    before = graph(device_index(), copy, g.case("y", "copy", BRANCHES, device=g.GPU))
    after = g.transform(before, SELECT)
    assert (g.find(after, "index").op, run(after, "y:0", x=1)) == ("Const", 12)


@pytest.mark.parametrize("reader", ["index", "index:0", "negated"])
def test_other_readers_keep_the_original(reader):
    before = graph(device_index(), g.case("y", "index", BRANCHES, device=g.GPU))
    if reader == "negated":
        before.node.append(g.node("negated", "Neg", "index", T=INT32))
    after = g.transform(before, SELECT, fetches=["y", reader])
    assert run(after, ["index:0", "y:0"], x=1) == [0, 12]


def test_each_constant_keeps_the_control_inputs():
    cases = [g.case(name, "index", BRANCHES, device=f"/{name}:0") for name in ("cpu", "gpu")]
    after = g.transform(graph(g.node("gate", "NoOp"), device_index("^gate"), *cases), SELECT)
    assert [node.input for node in after.node if node.op == "Const"] == [["^gate"]] * 2


def test_a_case_in_a_function_inherits_its_device():
    body = [device_index(), g.case("case", "index:index:0", BRANCHES)]
    outer = g.function("Outer", body, {"y": "case:output:0"})
    before = graph(g.call("y", "Outer", "x", device=g.GPU), functions=[outer])
    after = g.transform(before, f"{SELECT},fold-branches,trim-library")
    assert list(g.functions_of(after)) == ["Times12", "Outer"]
    assert run(after, "y:0", x=1) == 12


def test_a_case_with_no_device_stays_with_a_remark():
    before = graph(device_index(), g.case("y", "index", BRANCHES))
    assert g.transform(before, SELECT) == before
    assert "no device" in g.remarks(before, SELECT)[0]


def test_a_fed_index_stays():
    before = graph(device_index(), g.case("y", "index", BRANCHES, device=g.GPU))
    assert g.transform(before, SELECT, feeds=["index"]) == before
