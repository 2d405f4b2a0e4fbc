from dataclasses import replace

import numpy as np
import pytest

import prelite
from fixtures import datasets, graphs
from prelite.formats import io
from prelite_passes.ir import AttrRef, FunctionRef
from prelite_passes.ir.types import BOOL, FLOAT32


def above(name, limit):
    nodes = [
        graphs.const("limit", limit, dtype=np.float32),
        graphs.node("test", "Greater", "x", "limit:output:0", T=FLOAT32),
    ]
    return graphs.function(name, nodes, {"y": "test:z:0"}, results={"y": BOOL})


def library(*more):
    product = graphs.node("product", "Mul", "x", "k", T=FLOAT32)
    both = {"x": FLOAT32, "k": FLOAT32}
    functions = [
        graphs.times("Double", 2),
        graphs.times("Triple", 3),
        graphs.times("Composite", 3, _implements="mine"),
        graphs.function("Scale", [product], {"y": "product:z:0"}, arguments=both),
        above("Above1", 1),
        above("Above5", 5),
    ]
    return graphs.load(graphs.graph([], [*functions, *more]))


def fuse(module, first, second, *rest, **options):
    functions = module.functions
    return prelite.fuse_functions(
        functions[first], functions[second], "Fused", module, *rest, **options
    )


def run(module, function, *arguments):
    graph = type(graphs.graph()).FromString(io.dumps(module, "graphdef"))
    inputs = [graphs.const(f"in{i}", value, dtype=np.float32) for i, value in enumerate(arguments)]
    call = graphs.node(
        "call",
        "PartitionedCall",
        *(node.name for node in inputs),
        f=FunctionRef(function.name),
        Tin=(FLOAT32,) * len(inputs),
        Tout=tuple(result.type.dtype for result in function.results),
    )
    graph.node.extend([*inputs, call])
    with datasets.session(graph) as session:
        return session.run([f"call:{index}" for index in range(len(function.results))])


@pytest.mark.parametrize(
    ("strategy", "expected"), [("compose", [30]), ("combine", [10, 30]), ("same_input", [10, 15])]
)
def test_the_strategies(strategy, expected):
    module = library()
    count = len(module.functions)
    fused = fuse(module, "Double", "Triple", getattr(prelite, strategy))
    assert run(module, fused, 5) == expected
    assert len(module.functions) == count + 1
    names = [node.name for node in fused.body.nodes if node.op != "NoOp"]
    assert names == ["factor", "product", "factor_1", "product_1"]
    assert run(module, module.functions["Triple"], 5) == [15]


def test_lazy_conjunction():
    module = library()
    fused = fuse(module, "Above1", "Above5", prelite.lazy_conjunction)
    assert [run(module, fused, x) for x in (0, 3, 7)] == [[False], [False], [True]]


def test_captured_inputs_come_last():
    module = library()
    fused = fuse(module, "Scale", "Scale", prelite.combine, captured=(1, 1))
    assert run(module, fused, 2, 3, 5) == [6, 30]


def test_a_strategy_of_ones_own():
    side_by_side = replace(
        prelite.same_input,
        signature=lambda first, second: [*first.arguments, *second.arguments],
        inputs=lambda first, second: second.arguments,
    )
    module = library()
    assert run(module, fuse(module, "Double", "Triple", side_by_side), 1, 10) == [2, 30]
    with pytest.raises(prelite.PreliteError, match="uses 'x_1' but leaves it out"):
        fuse(module, "Double", "Triple", replace(side_by_side, signature=prelite.compose.signature))


def test_which_functions_fit():
    double, scale, test = (library().functions[name] for name in ("Double", "Scale", "Above1"))
    assert prelite.can_compose(double, test) and not prelite.can_compose(test, double)
    assert prelite.can_compose(double, scale, captured=(0, 1))
    assert prelite.has_same_signature(double, scale, captured=(0, 1))
    assert not prelite.has_same_signature(double, scale)
    assert not prelite.has_same_signature(double, test)


@pytest.mark.parametrize(
    ("first", "second", "strategy", "reason"),
    [
        ("Above1", "Double", "compose", r"the first returns \(bool\) but the second takes"),
        ("Double", "Triple", "lazy_conjunction", "each must return one scalar bool"),
        ("Double", "Composite", "compose", "'Composite' is a composite"),
        ("Generic", "Double", "compose", "'Generic' has attribute placeholders"),
    ],
)
def test_a_refusal_names_both_functions(first, second, strategy, reason):
    module = library(graphs.function("Generic", arguments={"x": AttrRef("T")}))
    with pytest.raises(prelite.PreliteError, match=f"fuse '{first}' with '{second}': {reason}"):
        fuse(module, first, second, getattr(prelite, strategy))
