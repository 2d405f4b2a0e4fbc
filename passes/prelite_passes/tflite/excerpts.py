"""Cutting some of a function's ops out, as a file of their own."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from prelite_passes.ir import Block, Function, Module, Node, Uses, Value
from prelite_passes.ir.clone import Cloner, clone_function
from prelite_passes.ir.graph import argument
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import RESOURCE

_HANDLES = "tfl.var_handle", "tfl.hashtable"


@dataclass(frozen=True)
class Excerpt:
    """A module that holds some of a function's ops.

    `inputs` and `outputs` are the original's values that the ports of `module` stand for.
    """

    module: Module
    inputs: list[Value]
    outputs: list[Value]


def unpacks_weights(node: Node) -> bool:
    """Whether the node dequantizes or densifies stored weights.

    The runtime does that once, and not in every call.
    """
    return node.op in (opcodes.DEQUANTIZE, "tfl.densify") and _is_stored(node.inputs[0])


def _is_stored(value: Value) -> bool:
    is_sparse = value.node.op == "tfl.densify" and tensors.is_constant(value.node.inputs[0])
    return is_sparse or tensors.is_constant(value)


def is_source(node: Node) -> bool:
    """Whether the node only provides weights or state, so that each of its readers gets a copy."""
    return node.op in opcodes.PSEUDO_OPS or node.op in _HANDLES or unpacks_weights(node)


def with_sources(nodes: Iterable[Node]) -> list[Node]:
    """The nodes in their order, each behind the sources that it reads."""
    found: dict[Node, None] = {}

    def add(node: Node) -> None:
        for value in map(_behind_loops, node.inputs):
            if value.node not in found and is_source(value.node):
                add(value.node)
        found[node] = None

    for node in nodes:
        add(node)
    return list(found)


def _behind_loops(value: Value) -> Value:
    """Trace a resource handle back through the loops that hand it on."""
    while value.type.dtype == RESOURCE and value.node.op == opcodes.WHILE:
        value = value.node.inputs[value.index]
    return value


def called_functions(module: Module, nodes: Iterable[Node]) -> list[Function]:
    """The functions that these nodes run, directly or through others."""
    found: dict[Function, None] = {}
    pending = list(nodes)
    while pending:
        for function in opcodes.subgraphs_of(module, pending.pop()):
            if function not in found:
                found[function] = None
                pending += function.body.nodes
    return list(found)


class Cutter:
    """Makes excerpts of one function, which stays as it is."""

    def __init__(self, module: Module, function: Function) -> None:
        self._module = module
        self._uses = Uses(function)
        self._initializers = [node for node in function.body.nodes if node.op == opcodes.CALL_ONCE]

    def excerpt(self, ops: Sequence[Node]) -> Excerpt:
        """Copy these ops into a module of their own.

        Whatever they read from other ops becomes an input, and their state starts afresh.
        """
        nodes = with_sources(ops)
        inner = (n for each in called_functions(self._module, nodes) for n in each.body.nodes)
        if any(node.op in _HANDLES for node in (*nodes, *inner)):
            nodes = list(dict.fromkeys((*self._initializers, *nodes)))
        own = set(nodes)
        read = dict.fromkeys(_behind_loops(value) for node in nodes for value in node.inputs)
        inputs = [value for value in read if value.node not in own]
        outputs = [v for node in ops for v in tensors.outputs_of(node) if self._leaves(v, own)]
        cloner = Cloner({value: _argument_for(value) for value in inputs})
        copies = cloner.clone_nodes(nodes)
        for node, copy in zip(nodes, copies, strict=True):
            copy.inputs = [cloner.values[_behind_loops(value)] for value in node.inputs]
        block = Block([cloner.values[value] for value in inputs], copies, ordered=True)
        module = Module()
        for function in called_functions(self._module, nodes):
            module.functions.add(clone_function(function, function.name))
        main = Function(module.functions.fresh_name("excerpt"), [block], public=True)
        tensors.set_results(module.functions.add(main), [cloner.values[v] for v in outputs])
        for result in main.results:  # LiteRT fails to list a port whose name is not UTF-8.
            result.attrs[tensors.OUTPUT_NAME] = ""
        return Excerpt(module, inputs, outputs)

    def _leaves(self, value: Value, own: Collection[Node]) -> bool:
        if tensors.is_absent(value) or value.type.dtype == RESOURCE:
            return False
        readers = self._uses.readers(value)
        is_read_outside = any(each not in own for each in readers)
        return is_read_outside or self._uses.is_returned(value) or not readers


def _argument_for(value: Value) -> Value:
    fields = tensors.fields_of(value)
    new = argument("", value.type)
    tensors.set_fields(new, shape=fields.get("shape"), is_variable=fields.get("is_variable"))
    return new
