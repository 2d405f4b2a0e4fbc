"""The indices of a file's tensors and ops, which apps and some metadata rely on."""

import hashlib
from collections.abc import Mapping

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from prelite_passes.ir import Function, Tensor, Value
from prelite_passes.ir.tfl.metadata import MEMORY_PLAN, TENSOR_ORDER
from prelite_passes.ir.tfl.tensors import is_absent

DEPENDENT_METADATA = (MEMORY_PLAN, "model_control_dependencies")
"""The metadata entries that list tensors or ops by index.

They only hold for the layout that they came with. The memory plan places each tensor in Micro's
arena, and code for an NPU has those addresses built in.
"""


def _as_defined(function: Function) -> list[Value]:
    results = (value for node in function.body.nodes for value in node.outputs)
    return [value for value in (*function.arguments, *results) if not is_absent(value)]


def record_order(function: Function, indices: Mapping[Value, int]) -> None:
    """Note the index that each tensor had in the file."""
    order = np.argsort(np.argsort([indices[value] for value in _as_defined(function)]))
    if not np.array_equal(order, np.arange(len(order))):
        function.attrs[TENSOR_ORDER] = Tensor.of(order.astype(np.int32))


def tensors_in_order(function: Function) -> list[Value]:
    """The function's values, each at the index that its tensor gets in the file."""
    values, recorded = _as_defined(function), function.attrs.get(TENSOR_ORDER)
    if recorded is None or recorded.shape != (len(values),) or recorded.array is None:
        return values
    return [values[at] for at in np.argsort(recorded.array, kind="stable")]


def fingerprint(model: schema.ModelT) -> str:
    """Return a hash that changes with any tensor's index or size, or with the order of the ops."""
    digest = hashlib.sha256()
    for graph in model.subgraphs:
        rows = [(tensor.type, tensor.shape) for tensor in graph.tensors or ()]
        rows += [(-1, side) for op in graph.operators or () for side in (op.inputs, op.outputs)]
        for kind, numbers in rows:
            digest.update(repr((kind, [] if numbers is None else [*map(int, numbers)])).encode())
    return digest.hexdigest()[:16]
