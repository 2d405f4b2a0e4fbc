"""Real pipelines give the same elements before and after, in all three forms."""

import random
from collections import Counter

import pytest
import tensorflow as tf

from fixtures import datasets, graphs
from prelite import Pipeline
from prelite.formats import io

ALL = "fuse-maps,fuse-filters,fuse-map-filter"
FETCHES = [datasets.FETCH]
plain = tf.autograph.experimental.do_not_convert


def numbers():
    return tf.data.Dataset.range(-4, 14)


def then(data, *stages):
    """Each stage is a method's name, its function and its further arguments."""
    for method, function, *rest in stages:
        data = getattr(data, method)(plain(function), *rest)
    return data


def stage_counts(proto):
    """Maps and filters."""
    ops = Counter(node.op for node in proto.node)
    return sum(n for op, n in ops.items() if "MapDataset" in op), ops["FilterDataset"]


def check(make, pipeline, counts=None):
    graph = datasets.graph_of(make)
    expected = datasets.elements(graph)
    executor = io.dumps(graphs.load(graph, fetches=FETCHES), "mlir").decode()
    functional = tf.mlir.experimental.run_pass_pipeline(
        executor, "func.func(tf-executor-island-coarsening,tf-executor-to-functional-conversion)"
    )
    assert "tf_executor" in executor and "tf_executor" not in functional
    results = [graphs.transform(graph, pipeline, fetches=FETCHES)]
    for text in executor, functional:
        module = io.loads(text.encode(), "mlir", "data.mlir")
        Pipeline.parse(pipeline).run(module)
        printed = io.dumps(module, "mlir")
        tf.mlir.experimental.run_pass_pipeline(printed.decode(), "")  # Raises if it is invalid.
        module = io.loads(printed, "mlir", "data.mlir")
        results.append(type(graph).FromString(io.dumps(module, "graphdef")))
    for result in results:
        assert datasets.elements(result) == expected
        assert stage_counts(result) == (counts or stage_counts(results[0]))
    return expected


@pytest.mark.parametrize("calls", [None, 2, tf.data.AUTOTUNE])
def test_maps_with_captures_and_tuples(calls):
    def make():
        a, b = tf.range(3, dtype=tf.int64)[2], tf.range(9.0)[5]
        return then(
            numbers(),
            ("map", lambda x: (x + a, tf.cast(x, tf.float32)), calls),
            ("map", lambda x, y: {"p": y * b, "q": x * a}, calls),
            ("map", lambda d: (d["q"], d["p"], d["q"]), calls),
        )

    check(make, "fuse-maps", (1, 0))


def test_the_first_version_of_the_parallel_map():
    def make():
        return then(numbers(), ("map", lambda x: x + 1, 2), ("map", lambda x: x * 3, 2))

    graph = datasets.graph_of(make)
    expected = datasets.elements(graph)
    graph.node.add().MergeFromString(graphs.const("two", 2, dtype="int32").SerializeToString())
    for node in graph.node:
        if node.op == "ParallelMapDatasetV2":
            node.op, node.input[-1] = "ParallelMapDataset", "two"
            del node.attr["deterministic"], node.attr["use_unbounded_threadpool"]
    fused = graphs.transform(graph, "fuse-maps", fetches=FETCHES)
    assert (datasets.elements(fused), stage_counts(fused)) == (expected, (1, 0))


@pytest.mark.parametrize(
    ("pipeline", "counts"), [("fuse-filters", (1, 1)), ("fuse-map-filter", (2, 1))]
)
def test_a_later_predicate_never_sees_what_an_earlier_one_rejects(pipeline, counts):
    def make():
        twelve = tf.range(13, dtype=tf.int64)[12]
        return then(
            numbers(),
            ("map", lambda x: x - 1),
            ("filter", lambda x: tf.not_equal(x, 0)),
            ("filter", lambda x: twelve // x > 1),
            ("filter", lambda x: x < twelve - 6),
        )

    assert check(make, pipeline, counts) == [[1, 2, 3, 4, 5]]


def counter():
    handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=(), shared_name="counter")
    start = tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(1, tf.int64))
    with tf.control_dependencies([start]):
        handle = tf.identity(handle)

    def read():
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)

    def step(factor, result):
        tf.raw_ops.AssignVariableOp(resource=handle, value=(read() * factor + 1) % 1009)
        return result

    return read, step


def test_effects_keep_their_order():
    def make():
        read, step = counter()
        return then(
            numbers(),
            ("map", lambda x: step(3, x)),
            ("map", lambda x: x + 1),
            ("map", lambda x: step(5, x + read())),
            ("filter", lambda x: step(7, x % 3 > 0)),
            ("filter", lambda x: step(11, read() % 4 > 0)),
        )

    assert len(check(make, ALL, (2, 1))[0]) > 3


def test_an_error_in_a_result_that_is_ignored_still_happens():
    def make():
        stages = ("map", lambda x: (x, 12 // x)), ("map", lambda x, _: x + 100)
        return then(numbers(), *stages).ignore_errors()

    assert 100 not in check(make, "fuse-maps", (1, 0))[0]


@pytest.mark.parametrize("seed", range(4))
def test_random_pipelines(seed):
    def make():
        draw, data = random.Random(seed), numbers()
        for _ in range(7):
            k = draw.randint(2, 6)
            k = draw.choice([k, tf.range(9, dtype=tf.int64)[k]])
            calls = draw.choice([None, None, 2])
            stages = [
                ("map", lambda x, k=k: x * k + 1, calls),
                ("map", lambda x, k=k: tf.cond(x > k, lambda: x - k, lambda: -x), calls),
                ("filter", lambda x, k=k: tf.not_equal(x % (k + 5), 0)),
            ]
            data = then(data, draw.choice(stages))
        return data

    passes = random.Random(seed).sample(ALL.split(","), 3)
    assert check(make, ",".join(passes))[0]


def test_a_long_chain_makes_one_function_of_linear_size():
    graph = datasets.graph_of(lambda: then(numbers(), ("map", lambda x: x + 1)))
    stage = next(node for node in graph.node if node.op == "MapDataset")
    for index in range(1500):
        graph.node.add().CopyFrom(stage)
        graph.node[-1].name = stage.input[0] = f"stage{index}"
    fused = graphs.transform(graph, "fuse-maps", fetches=FETCHES)
    before, after = sorted(len(function.node_def) for function in fused.library.function)
    assert after == 1501 * before
    assert datasets.elements(fused) == [list(range(1497, 1515))]


def two_maps(first=(), second=()):
    stages = ("map", lambda x: x + 1, *first), ("map", lambda x: x * 2, *second)
    return datasets.graph_of(lambda: then(numbers(), *stages))


def refusal(graph, pipeline="fuse-maps", fetches=()):
    module = graphs.load(graph, fetches=[*FETCHES, *fetches])
    before = io.dumps(module, "graphdef")
    (remark,) = Pipeline.parse(pipeline).run(module).entries
    assert io.dumps(module, "graphdef") == before
    return remark.message


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ((), (2,), "differ in parallelism: one is a MapDataset"),
        ((2,), (3,), "differ in parallelism: 2 and 3 calls"),
        ((2, True), (2, False), "differ in deterministic: true and false"),
    ],
)
def test_maps_that_run_differently_stay(first, second, reason):
    assert reason in refusal(two_maps(first, second))


@pytest.mark.parametrize("key", ["preserve_cardinality", "use_inter_op_parallelism"])
def test_maps_with_different_settings_stay(key):
    graph = two_maps()
    graphs.find(graph, "MapDataset").attr[key].b = False
    assert f"differ in {key}" in refusal(graph)


@pytest.mark.parametrize("reference", ["MapDataset", "^MapDataset"])
def test_a_stage_that_is_needed_elsewhere_stays(reference):
    graph, start = two_maps(), "'MapDataset' is not fused with 'MapDataset_1': 'MapDataset'"
    assert refusal(graph, fetches=["MapDataset"]) == f"{start} is fetched or fed"
    graph.node.add(name="other", op="NoOp" if "^" in reference else "DatasetCardinality")
    graph.node[-1].input.append(reference)
    assert refusal(graph) == f"{start} has another consumer"


def test_a_composite_stays():
    graph = two_maps()
    function = graph.library.function[0]
    function.attr["_implements"].s = b"mine"
    assert f"'{function.signature.name}' is a composite" in refusal(graph)


def test_a_stateful_predicate_does_not_move_into_a_parallel_map():
    def make():
        read, _ = counter()
        return then(numbers(), ("map", lambda x: x + 1, 2), ("filter", lambda x: x > read()))

    assert "would run in parallel" in refusal(datasets.graph_of(make), "fuse-map-filter")


def test_the_filter_on_the_flag_is_not_fused_again():
    def make():
        return then(numbers(), ("map", lambda x: x + 1, 2), ("filter", lambda x: x > 3))

    check(make, "fuse-map-filter", (2, 1))
    once = graphs.transform(datasets.graph_of(make), "fuse-map-filter", fetches=FETCHES)
    assert "only reads a flag" in refusal(once, "fuse-map-filter")
