"""Moving the nodes of a TensorFlow 1 loop or branch into a function."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from prelite_passes.analysis.effects import Effects
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Attributes, Block, DType, Function, Module, Node, Result, Type, Value
from prelite_passes.ir.clone import Cloner
from prelite_passes.ir.definitions import OpRegistry
from prelite_passes.ir.graph import argument
from prelite_passes.ir.names import Names
from prelite_passes.ir.opcodes import NEXT_ITERATIONS
from prelite_passes.ir.traversal import dependencies, in_execution_order
from prelite_passes.ops.effects import Effect


class MalformedError(Exception):
    """Raised for malformed control flow, with the node at fault and what is wrong with it."""

    def located(self, function: Function) -> PreliteError:
        node, fault = self.args
        return PreliteError(
            f"malformed TensorFlow 1 control flow: the {node.op} '{node.name}' {fault}",
            function.where(node),
            "export the model again",
        )


@dataclass(frozen=True)
class Extractor:
    module: Module
    ops: OpRegistry
    effects: Effects

    def function(
        self,
        name: str,
        nodes: Sequence[Node],
        parameters: Sequence[Type],
        bound: Mapping[Value, int],
        results: Sequence[Value],
    ) -> Function:
        """Copies `nodes`, in which each value of `bound` becomes the argument at its position."""
        names = Names(node.name for node in nodes)
        arguments = [argument(names.fresh("arg"), type) for type in parameters]
        cloner = Cloner({value: arguments[position] for value, position in bound.items()})
        copies = cloner.clone_nodes(nodes)
        inside = set(copies)
        forget_colocation(copies)
        for node in copies:
            node.name = node.name or names.fresh(node.op)
            node.controls = [control for control in node.controls if control in inside]
            if node.op in ("RefSwitch", "RefMerge", "RefIdentity"):
                node.op = node.op.removeprefix("Ref")
                for value in node.outputs:
                    value.type = plain(value.type)
        values = [cloner.values[value] for value in results]
        declared = [Result(f"result{n}", plain(value.type)) for n, value in enumerate(values)]
        fresh = self.module.functions.fresh_name(name.replace("/", "_").replace(".", "_"))
        return self.module.functions.add(
            Function(fresh, [Block(arguments, copies, values)], declared)
        )

    def keep_effects(self, function: Function) -> None:
        """Make the nodes that write the function's control results, so that they still run.

        This is valid only once the function holds no more Switch.
        """
        nodes = function.body.nodes
        function.body.control_results = [n for n in nodes if self.effects.of(n) == Effect.WRITES]

    def has_effects(self, functions: Iterable[Function]) -> bool:
        return any(map(self.effects.of_function, functions))


def forget_colocation(nodes: Iterable[Node]) -> None:
    """Drop the nodes' colocation constraints.

    These may name a node that has been removed, or is now in another function.
    """
    for node in nodes:
        if "_class" in node.attrs:
            node.attrs = node.attrs.without("_class")


def plain(type: Type) -> Type:
    """Return the type without its reference, as a function takes a reference variable by value."""
    if isinstance(type.dtype, DType) and type.dtype.is_reference:
        return Type(type.dtype.base, type.shape)
    return type


def forward_order(nodes: Sequence[Node]) -> list[Node]:
    """Sort the nodes after all that they read, ignoring the edges from NextIteration to Merge."""
    cut = {n: n.inputs for n in nodes if any(v.node.op in NEXT_ITERATIONS for v in n.inputs)}
    for node, inputs in cut.items():
        node.inputs = [value for value in inputs if value.node.op not in NEXT_ITERATIONS]
    order = in_execution_order(Block(nodes=list(nodes)))
    for node, inputs in cut.items():
        node.inputs = inputs
    return order


def within(roots: Iterable[Node], members: Collection[Node]) -> set[Node]:
    """The members among the roots, and those that they depend on without leaving the members."""
    found = {node for node in roots if node in members}
    pending = list(found)
    while pending:
        for node in dependencies(pending.pop()):
            if node in members and node not in found:
                found.add(node)
                pending.append(node)
    return found


def become_copy(node: Node, value: Value, controls: Sequence[Node] = ()) -> None:
    """Turn the node into an Identity of `value`. It keeps its name, which may be fetched."""
    node.op, node.inputs, node.controls = "Identity", [value], controls
    node.attrs, node.origin = Attributes(), None
    del node.outputs[1:]
    node.output.type = plain(node.output.type)
