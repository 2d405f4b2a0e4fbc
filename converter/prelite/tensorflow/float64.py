"""Making a GraphDef compute in float64, to learn how much of a result is its own rounding."""

import functools
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels

_FLOAT, _DOUBLE = tf.float32.as_datatype_enum, tf.float64.as_datatype_enum
_KEPT = (
    "Bitcast",
    "Cast",
    "NextAfter",
    "Stateless",
    "Enter",
    "Exit",
    "Merge",
    "NextIteration",
    "Switch",
)
"""The name prefixes of ops that would mean something else in float64, or belong to a loop."""


def widen(graph: Any) -> None:
    """Change each op of the top graph that has a float64 kernel, and cast around the others."""
    with tf.Graph().as_default() as typed:
        tf.import_graph_def(graph, name="")
    ops = {node.name: typed.get_operation_by_name(node.name) for node in graph.node}
    widened = {name for name, op in ops.items() if _can_widen(op)}
    for node in list(graph.node):
        is_wide = node.name in widened
        for key in _float_attributes(ops[node.name]) if is_wide else ():
            node.attr[key].type = _DOUBLE
        for position, tensor in enumerate(ops[node.name].inputs):
            if tensor.dtype == tf.float32 and (tensor.op.name in widened) != is_wide:
                name = f"{node.name}/prelite_cast_{position}"
                cast = graph.node.add(name=name, op="Cast", input=[tensor.name])
                types = (_FLOAT, _DOUBLE) if is_wide else (_DOUBLE, _FLOAT)
                cast.attr["SrcT"].type, cast.attr["DstT"].type = types
                node.input[position] = name


def _can_widen(op: Any) -> bool:
    definition = op.op_def
    has_fixed_float = any(
        port.type == _FLOAT or port.type_list_attr or port.is_ref
        for port in (*definition.input_arg, *definition.output_arg)
    )
    if has_fixed_float or definition.is_stateful or op.type.startswith(_KEPT):
        return False
    keys = _float_attributes(op)
    reads_floats = any(tensor.dtype == tf.float32 for tensor in op.inputs)
    return reads_floats and _takes_float64(op.type, keys) and _allows_float64(definition, keys)


def _float_attributes(op: Any) -> tuple[str, ...]:
    keys = (each.name for each in op.op_def.attr if each.type == "type")
    return tuple(key for key in keys if op.get_attr(key) == tf.float32)


def _allows_float64(definition: Any, keys: tuple[str, ...]) -> bool:
    allowed = (each.allowed_values.list.type for each in definition.attr if each.name in keys)
    return all(not types or _DOUBLE in types for types in allowed)


@functools.cache
def _takes_float64(op: str, keys: tuple[str, ...]) -> bool:
    return any(
        all(
            _DOUBLE in each.allowed_values.list.type
            for each in kernel.constraint
            if each.name in keys
        )
        for kernel in kernels.get_registered_kernels_for_op(op).kernel
        if kernel.device_type == "CPU" and not kernel.label
    )
