import pytest

from fixtures import graphs as g
from prelite import InterfaceIndex, PreliteError
from prelite_passes.analysis.interfaces import is_composite, is_guarded
from prelite_passes.ir import AttrRef, Type
from prelite_passes.ir.types import FLOAT32, INT32

CPU, GPU = g.twin("api", "CPU"), g.twin("api", "GPU")


def index_of(*functions):
    return InterfaceIndex(g.load(g.graph([], functions)))


@pytest.fixture
def index():
    lookup = g.function("Lookup", api_implements="scale")
    return index_of(*g.scale_twins(), lookup, g.function("Plain"))


def test_interface_and_device(index):
    entry = index.get("ScaleGpu")
    assert (entry.interface, entry.device) == ("scale", "GPU")


def test_twins(index):
    assert index.twins("ScaleCpu") == ["ScaleGpu"]
    assert index.twins("Lookup") == index.twins("Plain") == index.twins("Unknown") == []


@pytest.mark.parametrize("name", ["ScaleCpu", "ScaleGpu"])
def test_best(index, name):
    best = [index.best(name, device) for device in ("GPU", "CPU", "TPU")]
    assert best == ["ScaleGpu", "ScaleCpu", "ScaleCpu"]


def test_a_composite_is_its_own_best(index):
    assert {index.best("Lookup", device) for device in ("CPU", "GPU", "TPU")} == {"Lookup"}


@pytest.mark.parametrize(
    ("attrs", "indexed", "composite", "guarded"),
    [
        ({}, False, False, False),
        (CPU, True, False, False),
        ({f"experimental_{key}": value for key, value in CPU.items()}, True, False, False),
        (g.twin("lstm_1", "CPU"), True, False, True),
        (g.twin("api", ""), False, True, True),
        ({"api_implements": "api"}, False, True, True),
        ({"experimental_api_implements": "api"}, False, True, True),
        ({"_implements": "embedding_matmul"}, False, True, True),
        ({"_implements": "embedding_matmul", **CPU}, False, True, True),
    ],
)
def test_what_the_attributes_make_of_a_function(attrs, indexed, composite, guarded):
    module = g.load(g.graph([], [g.function("F", **attrs)]))
    function = module.functions["F"]
    assert len(InterfaceIndex(module)) == indexed
    assert (is_composite(function), is_guarded(function)) == (composite, guarded)


@pytest.mark.parametrize("key", ["api_preferred_device", "experimental_api_preferred_device"])
def test_a_device_needs_an_interface(key):
    with pytest.raises(PreliteError, match="'Stray' has a preferred device"):
        index_of(g.function("Stray", **{key: "GPU"}))


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"arguments": {"x": FLOAT32, "z": FLOAT32}}, "number of arguments: 1 and 2"),
        ({"returns": {"y": "x", "z": "x"}}, "number of results: 1 and 2"),
        ({"arguments": {"x": INT32}, "results": {"y": INT32}}, "argument 0 is float32 .* int32"),
        ({"results": {"y": INT32}}, "result 0 is float32 .* int32"),
        ({"arguments": {"x": AttrRef("T")}}, r"argument 0 .* \$T"),
        ({"arguments": {"x": {"type": 1, "number_attr": "N"}}}, r"argument 0 .* \$N"),
        ({"arguments": {"x": {"type_list_attr": "Ts"}}}, r"argument 0 .* \$Ts"),
        ({"arguments": {"x": {"type": 1, "is_ref": True}}}, "argument 0 .* ref"),
    ],
)
def test_twins_must_agree(changes, difference):
    with pytest.raises(PreliteError, match=f"'A' and 'B' .*{difference}"):
        index_of(g.function("A", **CPU), g.function("B", **changes, **GPU))


def test_spelled_shapes_need_only_be_compatible():
    module = g.load(g.graph([], g.scale_twins()))
    first, second = (function.arguments[0] for function in module.functions)
    first.type = Type(FLOAT32, (None, 5, 64), "tensor<?x5x64xf32>")
    second.type = Type(FLOAT32, (None, None, 64), "tensor<?x?x64xf32>")
    assert len(InterfaceIndex(module)) == 2
    second.type = Type(FLOAT32, (None, 6, 64), "tensor<?x6x64xf32>")
    with pytest.raises(PreliteError, match="argument 0"):
        InterfaceIndex(module)


def test_training_functions_are_twins_of_their_own_kind():
    more_results = {"returns": {"y": "x", "saved": "x"}}
    more_arguments = {"arguments": {"x": FLOAT32, "saved": FLOAT32}}
    index = index_of(
        g.function("Infer", **CPU),
        g.function("ForwardCpu", backward_function_name="BackCpu", **CPU),
        g.function("ForwardGpu", backward_function_name="BackGpu", **more_results, **GPU),
        g.function("BackCpu", forward_function_name="ForwardCpu", **CPU),
        g.function("BackGpu", forward_function_name="ForwardGpu", **more_arguments, **GPU),
    )
    twins = [index.twins(name) for name in ("Infer", "ForwardCpu", "BackCpu")]
    assert twins == [[], ["ForwardGpu"], ["BackGpu"]]


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("backward_function_name", {"arguments": {"x": INT32}}),
        ("forward_function_name", {"results": {"y": INT32}}),
    ],
)
def test_training_twins_must_agree_on_their_outer_side(key, change):
    partner = {key: "Partner"}
    with pytest.raises(PreliteError, match="'A' and 'B'"):
        index_of(g.function("A", **partner, **CPU), g.function("B", **partner, **change, **GPU))
