"""The same recurrent layers in ONNX Runtime, which has a kernel for each whole layer."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

_GATE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (0, 1, 2)}
"""ONNX's gates, by their places in Keras."""


def timer(model: Any, x: np.ndarray, expected: np.ndarray, calls: int = 5) -> Callable[[], float]:
    """Return a function that gives the microseconds of one call on one thread.

    The buffers are bound beforehand.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(_written(model, x.shape), options)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], expected, rtol=0, atol=1e-4)

    def microseconds() -> float:
        start = time.thread_time()
        for _ in range(calls):
            session.run_with_iobinding(binding)
        return (time.thread_time() - start) / calls * 1e6

    return microseconds


def _written(model: Any, shape: tuple[int, ...]) -> bytes:
    """Return the model in ONNX, for a batch of 1, where every change of layout is a reshape."""
    from onnx import TensorProto, helper, numpy_helper

    nodes, constants = [], []

    def constant(array: np.ndarray) -> str:
        constants.append(numpy_helper.from_array(array, f"constant{len(constants)}"))
        return constants[-1].name

    def reshape(value: str, sizes: list[int], result: str) -> str:
        nodes.append(helper.make_node("Reshape", [value, constant(np.int64(sizes))], [result]))
        return result

    value = "x"
    for number, layer in enumerate(model.layers):
        is_both = hasattr(layer, "backward_layer")
        sides = [layer.forward_layer, layer.backward_layer] if is_both else [layer]
        op = type(sides[0]).__name__
        weights = [np.stack(each) for each in zip(*map(_weights, sides), strict=True)]
        steps = reshape(value, [shape[1], 1, -1], f"steps{number}")
        value = f"output{number}"
        nodes.append(
            helper.make_node(
                op,
                [steps, *map(constant, weights)],
                [value] if layer.return_sequences else ["", value],
                hidden_size=sides[0].units,
                direction="bidirectional" if is_both else "forward",
                **{"linear_before_reset": 1} if op == "GRU" else {},
            )
        )
    reshape(value, [1, -1], "y")
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "peer", [x], [y], constants)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def _weights(layer: Any) -> list[np.ndarray]:
    order = _GATE_ORDER[type(layer).__name__]
    kernel, recurrent, bias = (
        np.concatenate([np.split(each, len(order), -1)[gate] for gate in order], -1)
        for each in layer.get_weights()
    )
    both = bias.ravel() if bias.ndim == 2 else np.concatenate([bias, np.zeros_like(bias)])
    return [kernel.T, recurrent.T, both]
