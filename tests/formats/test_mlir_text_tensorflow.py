"""TensorFlow judges what the printer writes."""

import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from fixtures.mlir_text import CASES, EXECUTOR, FUNCTIONAL
from prelite.formats.mlir.text import PrintOptions, print_mlir, read_mlir
from prelite_passes.ir import (
    AttrRef,
    DType,
    FunctionRef,
    Module,
    Opaque,
    ShapeAttr,
    Tensor,
    Type,
    build_function,
    walk,
)
from prelite_passes.ir.types import FLOAT32, INT32

SHARED = Path(__file__).parents[3] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="no shared samples and models")


def reprinted(text, debug_info=False):
    return tf.mlir.experimental.run_pass_pipeline(text, "", debug_info)


def assert_survives(text):
    expected, module = reprinted(text), read_mlir(text, "m.mlir")
    assert reprinted(print_mlir(module)) == expected
    generic = print_mlir(module, PrintOptions(generic=True))
    assert reprinted(generic) == expected
    assert reprinted(print_mlir(read_mlir(generic, "generic.mlir"))) == expected


@pytest.mark.parametrize("text", ["", *CASES.values()], ids=["empty", *CASES])
def test_a_trip_changes_nothing(text):
    assert_survives(text)
    assert_survives(reprinted(text, debug_info=True))


@pytest.mark.parametrize("generic", [False, True])
@pytest.mark.parametrize("text", CASES.values(), ids=CASES)
def test_locations_survive(text, generic):
    located = reprinted(text, debug_info=True)
    printed = print_mlir(read_mlir(located, "-"), PrintOptions(generic, debug_info=True))
    assert reprinted(printed, debug_info=True) == located


@needs_shared
def test_the_samples_survive():
    compared = 0
    for path in sorted((SHARED / "samples/mlir").glob("*.mlir")):
        for chunk in re.split(r"(?m)^// -----.*$", path.read_text()):
            try:
                reprinted(chunk)
            except tf.errors.OpError:  # Such as for a dialect that the wheel lacks.
                assert print_mlir(read_mlir(chunk, path.name))
                continue
            assert_survives(chunk)
            compared += 1
    assert compared > 40


@needs_shared
@pytest.mark.parametrize(
    "path", sorted(SHARED.glob("models/*/saved_model.pb")), ids=lambda path: path.parent.name
)
def test_the_models_survive(path):
    graph = saved_model_pb2.SavedModel.FromString(path.read_bytes()).meta_graphs[0].graph_def
    text = tf.mlir.experimental.convert_graph_def(graph, "", True)
    expected, module = reprinted(text), read_mlir(text, "m.mlir")
    for generic in (False, True):
        assert reprinted(print_mlir(module, PrintOptions(generic))) == expected
    assert {node.name for node in module.functions["main"].body.nodes} == {
        node.name for node in graph.node
    }


@pytest.mark.parametrize("generic", [False, True])
def test_a_function_that_a_pass_built_verifies(generic):
    module, types = Module(), [Type(INT32, ())]
    test = build_function(module, "test", types, lambda b, x: [b.less(x[0], 3)])
    step = build_function(module, "step", types, lambda b, x: [b.op("AddV2", x[0], 1)], types)
    main = build_function(
        module, "main", types, lambda b, x: b.call(step, b.loop(test, step, x)), [Type(INT32)]
    )
    main.body.nodes.reverse()
    main.attrs["api_implements"] = "x"
    module.gradients["main"] = "step"
    text = reprinted(print_mlir(module, PrintOptions(generic)))
    assert "is_stateless = true, shape_invariant}>" in text
    assert 'tf.api_implements = "x", tf.gradient = @step' in text
    assert text.count("tf.Cast") == 2


@pytest.mark.parametrize("text", [EXECUTOR, FUNCTIONAL], ids=["executor", "functional"])
def test_changed_shapes_and_attributes_verify(text):
    module = read_mlir(text, "m.mlir")
    for node in walk(next(iter(module.functions))):
        node.attrs["_new"] = 1
        if node.op in ("func.call", "IfRegion", "Sub", "Less"):
            node.output.type = node.output.type.with_shape(None)
        if node.op == "StatelessIf":
            node.op, node.attrs["then_branch"] = "If", FunctionRef("q f", {"T": FLOAT32})
    printed = reprinted(print_mlir(module))
    assert "tf.Cast" in printed and "is_stateless = true" not in printed


def test_a_moved_function_takes_its_aliases_and_resources():
    target = read_mlir(FUNCTIONAL.replace("803F", "4040"), "target.mlir")
    moved = read_mlir(FUNCTIONAL, "source.mlir").functions["main"]
    moved.name = "moved"
    target.functions.add(moved)
    module = read_mlir(reprinted(print_mlir(target)), "m.mlir")
    constants = [n for f in module.functions for n in walk(f) if n.op == "Const"]
    assert [node.attrs["value"].array.tolist() for node in constants] == [[3, 2], [1, 2]]


def test_new_values_come_back_exactly():
    random = np.random.default_rng(0)
    values = [
        *(True, -(2**63), 0.1, -0.0, float("inf"), 1e-45, 'a"\\\n\udcffé', (), {"a b": (1, {})}),
        *(DType.named(name) for name in ("qint8", "uint16", "bfloat16", "float16_ref", "string")),
        *(ShapeAttr(None), ShapeAttr(()), ShapeAttr((0, None)), AttrRef("T")),
        *(FunctionRef("1 f"), FunctionRef("f", {"T": FLOAT32}), Opaque("array<i32: 1>")),
    ]
    arrays = [
        np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype).reshape(count, 1)
        for dtype in ("f2", "f4", "f8", "c8", "c16", "i1", "u1", "i8", "u8")
        for count in (0, 1, 90, 200)
    ]
    arrays += [np.array([0.0, -0.0]), np.arange(200) % 3 == 0, np.array([b"0x41", b"\0"], object)]
    module = read_mlir("module {}", "m.mlir")
    module.graph.attrs["tf.values"] = tuple(values)
    module.graph.attrs["tf.arrays"] = tuple(map(Tensor.of, arrays))
    attrs = read_mlir(reprinted(print_mlir(module)), "m.mlir").graph.attrs
    assert repr(attrs["tf.values"]) == repr(tuple(values))
    for tensor, array in zip(attrs["tf.arrays"], arrays, strict=True):
        assert (tensor.array.dtype, tensor.shape) == (array.dtype, array.shape)
        if array.dtype == object:
            assert tensor.array.tolist() == array.tolist()
        else:
            assert tensor.array.tobytes() == array.tobytes()


def test_a_stablehlo_loop_is_read_in_its_custom_form():
    assert_survives("""
    func.func @f(%n: tensor<i32>, %x: tensor<2xf32>) -> tensor<2xf32> {
      %0:2 = stablehlo.while(%i = %n, %y = %x) : tensor<i32>, tensor<2xf32> attributes {a = 1}
       cond {
        %1 = stablehlo.compare LT, %i, %n, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %1 : tensor<i1>
      } do {
        %1 = stablehlo.add %y, %x : tensor<2xf32>
        stablehlo.return %i, %1 : tensor<i32>, tensor<2xf32>
      }
      return %0#1 : tensor<2xf32>
    }""")
