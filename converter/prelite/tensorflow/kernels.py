"""TensorFlow's shape functions and kernels, applied to small graphs that the passes ask about."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def _import(graph_def: bytes) -> Any:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(graph_def), name="")
    return graph


def infer_shapes(graph_def: bytes, node: str) -> list[tuple[int | None, ...] | None]:
    outputs = _import(graph_def).get_operation_by_name(node).outputs
    return [None if out.shape.rank is None else tuple(out.shape.as_list()) for out in outputs]


def run(graph_def: bytes, node: str, calls: Sequence[dict[str, Any]]) -> list[list[Any]]:
    graph = _import(graph_def)
    outputs = graph.get_operation_by_name(node).outputs
    config = tf.compat.v1.ConfigProto()
    # Grappler would swap the function in question for its twin.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.compat.v1.Session(graph=graph, config=config) as session:
        results = [session.run(outputs, feeds) for feeds in calls]
    return [
        [np.array(value, dtype=object if isinstance(value, bytes) else None) for value in values]
        for values in results
    ]
