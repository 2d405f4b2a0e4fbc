"""GraphDefs of any size that give the passes work throughout. Each ends in the node `y`."""

import re

import numpy as np

from fixtures import graphs as g
from prelite_passes.ir import FunctionRef, ShapeAttr
from prelite_passes.ir.types import BOOL, COMPLEX64, FLOAT32, INT32, INT64


def mixed(size: int) -> g.Proto:
    """A chain of blocks, each with calls, a constant If, complex numbers, a list and a softplus."""
    nodes, last = [g.node("x", "Placeholder", dtype=FLOAT32, shape=ShapeAttr((2, 4)))], "x"
    twice = FunctionRef("Twice")
    branches = {"then_branch": twice, "else_branch": twice, "Tin": (FLOAT32,), "Tout": (FLOAT32,)}
    lists = {"element_dtype": FLOAT32}
    for n in range(size // 13):
        nodes += [
            g.call(f"call{n}", "ScaleGpu", last, device=g.CPU),
            g.call(f"plain{n}", "Twice", f"call{n}"),
            g.const(f"true{n}", True),
            g.node(f"if{n}", "StatelessIf", f"true{n}", f"plain{n}", Tcond=BOOL, **branches),
            g.node(f"z{n}", "Complex", f"if{n}", f"if{n}", T=FLOAT32, Tout=COMPLEX64),
            g.node(f"conj{n}", "Conj", f"z{n}", T=COMPLEX64),
            g.node(f"real{n}", "Real", f"conj{n}", T=COMPLEX64, Tout=FLOAT32),
            g.const(f"row{n}", [4], dtype=np.int32),
            g.node(
                f"list{n}", "TensorListFromTensor", f"real{n}", f"row{n}", shape_type=INT32, **lists
            ),
            g.node(f"stack{n}", "TensorListStack", f"list{n}", f"row{n}", **lists),
            g.node(f"same{n}", "Identity", f"stack{n}", T=FLOAT32),
            g.node(f"soft{n}", "Softplus", f"same{n}", T=FLOAT32),
            g.node(last := f"sin{n}", "Sin", f"soft{n}", T=FLOAT32),
        ]
    nodes.append(g.node("y", "Identity", last, T=FLOAT32))
    return g.graph(nodes, [*g.scale_twins(), g.times("Twice", 2)])


def datasets(size: int) -> g.Proto:
    """Many tf.data pipelines of two maps and two filters, joined end to end."""
    elements = {"output_types": (INT64,), "output_shapes": (ShapeAttr(()),)}
    maps = {"f": FunctionRef("Negate"), "Targuments": (), **elements}
    filters = {"predicate": FunctionRef("Accept"), "Targuments": (), **elements}
    nodes = [g.const("one", 1, dtype=np.int64)]
    nodes.append(g.node(last := "first", "RangeDataset", "one", "one", "one", **elements))
    for n in range(size // 6):
        nodes += [
            g.node(f"a{n}", "RangeDataset", "one", "one", "one", **elements),
            g.node(f"b{n}", "MapDataset", f"a{n}", **maps),
            g.node(f"c{n}", "MapDataset", f"b{n}", **maps),
            g.node(f"d{n}", "FilterDataset", f"c{n}", **filters),
            g.node(f"e{n}", "FilterDataset", f"d{n}", **filters),
            g.node(f"all{n}", "ConcatenateDataset", last, f"e{n}", **elements),
        ]
        last = f"all{n}"
    nodes[-1].name = "y"
    functions = [
        g.function(name, [body], {"y": end}, arguments={"x": INT64}, results={"y": result})
        for name, body, end, result in (
            ("Negate", g.node("n", "Neg", "x", T=INT64), "n:y:0", INT64),
            ("Accept", g.node("n", "Equal", "x", "x", T=INT64), "n:z:0", BOOL),
        )
    ]
    return g.graph(nodes, functions)


def frames(size: int):
    """A chain of TensorFlow 1 scans, each with a branch in its body."""
    import tensorflow as tf

    from fixtures import v1_programs

    def step(state, row):
        return tf.cond(row > 0, lambda: tf.sin(state), lambda: state + row)

    one = v1_programs.frozen(lambda: tf.scan(step, v1_programs.v1.placeholder("float32", [4], "x")))
    graph = type(one)(versions=one.versions, node=[n for n in one.node if n.name == "x"])
    count, previous = size // len(one.node), "x"
    for number in range(count):
        prefix = f"copy{number}/"
        for node in (each for each in one.node if each.name != "x"):
            (copy := graph.node.add()).CopyFrom(node)
            copy.name = prefix + node.name
            names = (re.sub(r"^\^?", rf"\g<0>{prefix}", name) for name in node.input)
            copy.input[:] = [previous if name == f"{prefix}x" else name for name in names]
            copy.attr.pop("_class", None)
            if node.op == "Enter":
                copy.attr["frame_name"].s = prefix.encode()
        previous = f"{prefix}y"
    graph.node[-1].name = "y"
    return graph
