"""Each pass keeps what a program does, on a GraphDef and by way of MLIR."""

import numpy as np
import pytest

from fixtures import graphs, programs
from prelite import Pipeline
from prelite.formats import io
from prelite_passes.registry import known_passes

SELECT = "select-implementation{device=CPU}"
PIPELINES = [
    "",
    SELECT,
    f"{SELECT},optimize-functions",
    "optimize-functions{inline=false}",
    *(
        name
        for name in known_passes()
        if name not in ("select-implementation", "stream-recurrences")
    ),
    f"{SELECT},fold-branches,inline-functions{{level=aggressive}},simplify,trim-library",
]


def through_mlir(text, pipeline):
    module = io.loads(text, "mlir", "program.mlir")
    Pipeline.parse(pipeline).run(module)
    return io.loads(io.dumps(module, "mlir"), "mlir", "program.mlir")


def as_graph(module):
    return type(graphs.graph()).FromString(io.dumps(module, "graphdef"))


@pytest.mark.parametrize("seed", range(8))
def test_results_and_effects_survive(seed):
    graph = programs.program(seed)
    expected = programs.trace(graph)
    text = io.dumps(graphs.load(graph, fetches=programs.FETCHES), "mlir")
    for pipeline in PIPELINES:
        direct = graphs.transform(graph, pipeline, fetches=programs.FETCHES)
        for result in direct, as_graph(through_mlir(text, pipeline)):
            np.testing.assert_allclose(programs.trace(result), expected, 0, 1e-6, err_msg=pipeline)
