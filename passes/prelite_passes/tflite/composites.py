"""Making one op of each composite whose markers have come through the converter."""

from dataclasses import dataclass

from prelite_passes.analysis.markers import BEGIN, END, Interface
from prelite_passes.ir import Attributes, Block, Function, FunctionRef, Module, Node, Value
from prelite_passes.ir.clone import Cloner
from prelite_passes.ir.graph import ARGUMENT, argument
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ops.tfl import named
from prelite_passes.pipeline import Context
from prelite_passes.tflite.base import TflitePass

_VARIABLE_OPS = named("assign_variable read_variable var_handle")


@dataclass(frozen=True)
class OutlineComposites(TflitePass):
    """Write the ops between the markers of `mark-composites` as one `STABLEHLO_COMPOSITE`.

    They become a subgraph, which the runtime runs unless a delegate takes the op by its name.
    """

    name = "outline-composites"

    def rewrite(self, module: Module, context: Context) -> None:
        for function in module.functions:
            # An inner composite ends first, so it is one op when the outer one's turn comes.
            if ends := [node for node in function.body.nodes if _is_marker(node, END)]:
                outliner = _Outliner(module, function, context)
                for end in ends:
                    outliner.outline(end)
                outliner.finish()


def _is_marker(node: Node, name: str) -> bool:
    return node.op == opcodes.CUSTOM and opcodes.operator_name(node).startswith(name)


class _Outliner:
    """Copies the body of each composite into a function of its own.

    `finish` removes the original nodes, unless something else still needs them.
    """

    def __init__(self, module: Module, function: Function, context: Context) -> None:
        self._module, self._function, self._remarks = module, function, context.remarks
        self._places = {node: at for at, node in enumerate(function.body.nodes)}
        self._copied: set[Node] = set()

    def outline(self, end: Node) -> None:
        """Turn the end marker itself into the op, so that its readers stay as they are."""
        interface = Interface.from_marker_name(opcodes.operator_name(end))
        *results, begun = end.inputs
        begin = begun.node
        # The converter may have merged a read of an operand in the body with the one outside.
        ports = {v: at for at, v in enumerate(begin.inputs) if not tensors.is_constant(v)}
        ports |= {value: at for at, value in enumerate(begin.outputs)}

        def sources(node: Node) -> list[Node]:
            return [value.node for value in node.inputs if value not in ports]

        members = ancestors([value.node for value in results if value not in ports], sources)
        if any(node.op == ARGUMENT or node.op in _VARIABLE_OPS for node in members):
            reason = "its body uses a variable that is not among its operands"
            self._remarks.warn(f"the composite {interface.name!r} is inlined: {reason}")
            return
        arguments = [argument(f"operand{at}", v.type) for at, v in enumerate(begin.inputs)]
        for new, old in zip(arguments, begin.inputs, strict=True):
            tensors.set_fields(new, shape=tensors.fields_of(old).get("shape"))
        cloner = Cloner({value: arguments[at] for value, at in ports.items()})
        nodes = cloner.clone_nodes(sorted(members, key=self._places.__getitem__))
        name = self._module.functions.fresh_name("composite")
        body = self._module.functions.add(Function(name, [Block(arguments, nodes, ordered=True)]))
        tensors.set_results(body, [cloner.values[value] for value in results])
        self._copied |= members
        fields = [tensors.fields_of(value) for value in end.outputs[:-1]]
        end.op, end.origin, end.inputs = opcodes.COMPOSITE, None, list(begin.inputs)
        end.outputs.pop()
        end.attrs = Attributes(
            {
                "composite_name": interface.name,
                "decomposition": FunctionRef(name),
                "composite_attributes": dict(interface.attributes),
            }
        )
        for value, kept in zip(end.outputs, fields, strict=True):
            tensors.set_fields(value, **kept)
        self._remarks.count("composites kept")

    def finish(self) -> None:
        body, sources = self._function.body, dict[Value, Value]()
        nodes = []
        for node in body.nodes:
            node.inputs = [sources.get(value, value) for value in node.inputs]
            if _is_marker(node, BEGIN) or _is_marker(node, END):
                sources.update(zip(node.outputs, node.inputs, strict=True))
            else:
                nodes.append(node)
        tensors.set_results(self._function, [sources.get(value, value) for value in body.results])
        roots = [node for node in nodes if node not in self._copied]
        needed = ancestors([*roots, *(value.node for value in body.results)])
        body.nodes = [node for node in nodes if node in needed]
        tensors.drop_unused_tensors(self._function)
