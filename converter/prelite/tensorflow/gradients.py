"""Deriving a graph's gradient."""

from collections.abc import Sequence

import tensorflow as tf

from prelite_passes.errors import PreliteError


def derive(
    graph_def: bytes, inputs: Sequence[str], outputs: Sequence[str], upstream: Sequence[str]
) -> tuple[bytes, list[str]]:
    """The graph with its gradient added, and the name of each input's gradient."""
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(graph_def), name="")
        xs, ys, dys = (
            [*map(graph.get_tensor_by_name, names)] for names in (inputs, outputs, upstream)
        )
        pairs = [(y, dy) for y, dy in zip(ys, dys, strict=True) if _is_continuous(y)]
        try:
            found = tf.gradients([y for y, _ in pairs], xs, [dy for _, dy in pairs])
        except (LookupError, TypeError, ValueError) as error:
            raise PreliteError(str(error).partition(". ")[0].partition("\n")[0]) from None
        gradients = [
            tf.zeros_like(x) if each is None else tf.convert_to_tensor(each)
            for x, each in zip(xs, found, strict=True)
        ]
    return graph.as_graph_def().SerializeToString(), [each.name for each in gradients]


def _is_continuous(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)
