import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from fixtures import graphs as g
from fixtures import oracle, sessions
from prelite_passes.ir import FunctionRef
from prelite_passes.ir.types import FLOAT32, INT32

CPU, GPU = (f"select-implementation{{device={device}}}" for device in ("CPU", "GPU"))


def pair(device, saved):
    """y = x * x. Each saves x, then whatever else `saved` lists."""
    names = [f"s{i}" for i in range(len(saved))]
    nodes = [g.node("square", "Mul", "x", "x", T=FLOAT32)]
    nodes += [
        g.node(n + "c", "Cast", "x", SrcT=FLOAT32, DstT=t)
        for n, t in zip(names, saved, strict=True)
    ]
    types = dict(zip(names, saved, strict=True))
    forward = g.function(
        f"Forward{device}",
        nodes,
        {"y": "square:z:0", **{name: f"{name}c:y:0" for name in names}},
        results={"y": FLOAT32, **types},
        backward_function_name=f"Backward{device}",
        **g.twin("square", device),
    )
    nodes = [
        g.node("x", "Cast", "s0", SrcT=saved[0], DstT=FLOAT32),
        g.node("twice", "AddV2", "x:y:0", "x:y:0", T=FLOAT32),
        g.node("dx", "Mul", "dy", "twice:z:0", T=FLOAT32),
    ]
    backward = g.function(
        f"Backward{device}",
        nodes,
        {"gradient": "dx:z:0"},
        arguments={"dy": FLOAT32, **types},
        forward_function_name=f"Forward{device}",
        **g.twin("square", device),
    )
    return forward, backward


def training_graph(*more):
    saved = (INT32, FLOAT32)
    nodes = [
        g.placeholder(),
        g.node("first", "NoOp"),
        g.node(
            "f",
            "PartitionedCall",
            "x",
            f=FunctionRef("ForwardGPU"),
            Tin=(FLOAT32,),
            Tout=(FLOAT32, *saved),
        ),
        g.node("s0", "Identity", "f:1", T=INT32),
        g.node("s1", "Identity", "f:2", T=FLOAT32),
        g.node(
            "b",
            "PartitionedCall",
            "f",
            "s0",
            "s1",
            "^first",
            f=FunctionRef("BackwardGPU"),
            Tin=(FLOAT32, *saved),
            Tout=(FLOAT32,),
        ),
    ]
    return g.graph([*nodes, *more], [*pair("GPU", saved), *pair("CPU", (FLOAT32,))])


def test_both_calls_swap_and_the_intermediates_follow():
    on_cpu = g.transform(training_graph(), CPU)
    assert (g.callee(on_cpu, "f"), g.callee(on_cpu, "b")) == ("ForwardCPU", "BackwardCPU")
    assert g.attribute(g.find(on_cpu, "s0"), "T") == FLOAT32
    assert g.attribute(g.find(on_cpu, "f"), "Tout") == (FLOAT32, FLOAT32)
    assert "^first" in g.find(on_cpu, "b").input
    assert sessions.run(on_cpu, "b:0", x=1.5) == 1.5**2 * 3
    assert g.transform(on_cpu, CPU) == on_cpu

    back = g.transform(on_cpu, GPU)
    assert g.attribute(g.find(back, "b"), "Tin") == (FLOAT32, INT32, FLOAT32)
    assert sessions.run(back, "b:0", x=1.5) == 1.5**2 * 2


def test_a_pair_whose_intermediates_are_read_elsewhere_stays():
    graph = training_graph(g.node("spy", "Neg", "s1", T=FLOAT32))
    assert g.transform(graph, CPU) == graph
    assert "used elsewhere" in g.remarks(graph, CPU)[0]


def test_a_forward_call_stays_if_its_backward_call_is_in_another_function():
    """Both twins save one tensor of one type, so no signature shows that they differ."""
    one, two = (FLOAT32,), (FLOAT32, FLOAT32)
    inner = g.node(
        "b", "PartitionedCall", "dy", "s", f=FunctionRef("BackwardGPU"), Tin=two, Tout=one
    )
    arguments = {"dy": FLOAT32, "s": FLOAT32}
    wrapper = g.function("Wrapper", [inner], {"dx": "b:output:0"}, arguments=arguments)
    nodes = [
        g.placeholder(),
        g.node("f", "PartitionedCall", "x", f=FunctionRef("ForwardGPU"), Tin=one, Tout=two),
        g.node("w", "PartitionedCall", "f", "f:1", f=FunctionRef("Wrapper"), Tin=two, Tout=one),
    ]
    graph = g.graph(nodes, [*pair("GPU", one), *pair("CPU", one), wrapper])
    assert g.transform(graph, CPU) == graph
    assert "its backward call is not beside it" in " ".join(g.remarks(graph, CPU))

    alone = g.graph(nodes[:2], [*pair("GPU", one), *pair("CPU", one)])
    assert g.callee(g.transform(alone, CPU), "f") == "ForwardCPU"


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_keras_gradients_after_a_swap_from_the_gpu_twins(kind):
    tf_keras.utils.set_random_seed(0)
    layer = getattr(tf_keras.layers, kind)(4, bias_initializer="random_normal")
    x = tf.constant(oracle.normal(2, 5, 3))
    layer.build(x.shape)

    @tf.function(autograph=False)
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(layer(x)))
        return tape.gradient(loss, [x, *layer.weights])

    traced = gradient.get_concrete_function(x).graph
    fetches = [output.name for output in traced.outputs]
    graph = traced.as_graph_def()
    # Make the captured variables the graph's own.
    for handle, inside in traced.captures:
        variable = next(each for each in layer.weights if each.handle is handle)
        start = variable.numpy()
        (node,) = [each for each in graph.node if each.name == inside.op.name]
        with tf.Graph().as_default() as scratch:
            own = tf.raw_ops.VarHandleOp(
                dtype=tf.float32, shape=variable.shape, shared_name=node.name, name=node.name
            )
            tf.raw_ops.AssignVariableOp(resource=own, value=start, name=f"{node.name}/set")
        node.CopyFrom(scratch.as_graph_def().node[0])
        graph.node.extend(scratch.as_graph_def().node[1:])
    setters = [f"^{node.name}" for node in graph.node if node.name.endswith("/set")]
    for node in graph.node:
        node.input.extend(setters if node.op == "ReadVariableOp" else ())

    on_gpu = g.transform(graph, GPU, fetches=fetches)
    assert "CudnnRNNBackprop" in str(g.transform(on_gpu, "trim-library"))

    on_cpu = g.transform(on_gpu, f"{CPU},optimize-functions", fetches=fetches)
    assert "Cudnn" not in str(on_cpu)
    for actual, expected in zip(
        sessions.run(on_cpu, fetches, x=x.numpy()), gradient(x), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
