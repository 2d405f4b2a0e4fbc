"""The names of the `tfl` dialect's ops, and those ops that give a file its structure."""

from collections.abc import Iterator

from prelite_passes.ir.calls import named_functions
from prelite_passes.ir.graph import Node
from prelite_passes.ir.module import Function, Module

PREFIX = "tfl."

CONSTANT, QUANTIZED_CONSTANT = "tfl.pseudo_const", "tfl.pseudo_qconst"
CONSTANTS = frozenset({CONSTANT, QUANTIZED_CONSTANT, "arith.constant"})
NO_VALUE = "tfl.no_value"
"""Stands for an optional operand that is left out."""
UNWRITTEN = "tfl.pseudo_tensor"
"""A tensor that is neither stored nor the result of an op, such as a fused LSTM's state."""
PSEUDO_OPS = CONSTANTS | {NO_VALUE, UNWRITTEN}
"""These nodes stand for tensors. They are not operators in the file."""

CUSTOM, IF, WHILE, CALL_ONCE = "tfl.custom", "tfl.if", "tfl.while", "tfl.call_once"
QUANTIZE, DEQUANTIZE = "tfl.quantize", "tfl.dequantize"
COMPOSITE = "tfl.stablehlo_composite"
FUSED_LSTM = "tfl.unidirectional_sequence_lstm"

STATED_VERSION = "tfl.version"
"""A node's version, where the writer cannot work it out: for a custom op, or a very new one."""
SCHEMA_VERSION = "tfl.schema_version"
"""An attribute of a module that was read from a TFLite file."""


def is_tflite(module: Module) -> bool:
    """Whether the module came from a TFLite file, or is text with `tfl` ops and no others."""
    if SCHEMA_VERSION in module.graph.attrs:
        return True
    nodes = (node for function in module.all_functions() for node in function.body.nodes)
    has_ops = False
    for node in nodes:
        if not (node.op.startswith(PREFIX) or node.op in CONSTANTS):
            return False
        has_ops |= node.op.startswith(PREFIX)
    return has_ops


def operators(function: Function) -> list[Node]:
    return [node for node in function.body.nodes if node.op not in PSEUDO_OPS]


def all_operators(module: Module) -> Iterator[Node]:
    return (node for function in module.functions for node in operators(function))


def operator_name(node: Node) -> str:
    """The name that TFLite's tools show: `CONV_2D`, or a custom op's own name."""
    if node.op == CUSTOM:
        return str(node.attrs.get("custom_code", "CUSTOM"))
    return node.op.removeprefix(PREFIX).upper()


def subgraphs_of(module: Module, node: Node) -> list[Function]:
    """The functions that the node's attributes name."""
    return [module.functions[name] for name in named_functions(node.attrs)]
