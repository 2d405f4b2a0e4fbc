"""Inlining each composite between two markers, so that it can be outlined after conversion."""

from dataclasses import dataclass

from prelite_passes.analysis.flow import Readers, inference_functions, invocations, live_nodes
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.interfaces import INTERFACE_ATTRIBUTES, has_fused_op, is_composite
from prelite_passes.analysis.markers import BEGIN, Interface
from prelite_passes.analysis.storage import LARGE_BYTES
from prelite_passes.functions.inline import InlineFunctions, Inliner
from prelite_passes.ir import (
    Array,
    DType,
    Function,
    FunctionRef,
    Module,
    Node,
    NodeList,
    Rewriter,
    Type,
)
from prelite_passes.ir.calls import CallGraph, callee_name, retarget
from prelite_passes.ir.clone import clone_function
from prelite_passes.ir.graph import Value, argument
from prelite_passes.ir.node_list import add_function
from prelite_passes.ir.opcodes import DERIVED_ATTRIBUTES, IDENTITIES
from prelite_passes.ir.types import RESOURCE, VARIANT
from prelite_passes.ops.effects import VARIABLE_READS
from prelite_passes.ops.facts import Fact
from prelite_passes.pipeline import Context, Pass, option
from prelite_passes.rewrite.unshare import unshare_functions

_INLINE = InlineFunctions(level="aggressive", xla="inline")
_VALUE_READS = VARIABLE_READS - {"VariableShape", "VarIsInitializedOp"}
_INTERFACE = "_prelite_interface"
"""An attribute that a composite has while this pass runs. Its copies have it too."""


@dataclass(frozen=True)
class MarkComposites(Pass):
    """Inline each composite that has no fused op, between markers that outlast the converter.

    Its body is then lowered like any other code, and `outline-composites` makes one op of it
    again. The variables that it reads become operands. It is inlined with no markers, and with a
    warning, if it writes a variable or takes a table or a list. Run `select-implementation` first.
    """

    name = "mark-composites"

    objection: str = option("", "a reason to inline them all with no markers")

    def run(self, module: Module, context: Context) -> None:
        for function in inference_functions(module):
            if is_composite(function) and not (has_fused_op(function) or function.is_declaration):
                interface = Interface.of(function)
                function.attrs = function.attrs.without("_implements", *INTERFACE_ATTRIBUTES)
                function.attrs[_INTERFACE] = interface.marker_name

        def spare_composites(call: Node, callee: Function) -> str | None:
            return "" if _INTERFACE in callee.attrs else _INLINE.objection(call, callee)

        Inliner(module, context, spare_composites).run()
        unshare_functions(module)
        analysis = analyze(module, context)
        order = {name: at for at, name in enumerate(CallGraph(module).bottom_up)}
        for function in sorted(analysis.functions, key=lambda each: order[each.name]):
            with Rewriter(module, function) as rewriter:
                for call in live_nodes(module, function):
                    callee = module.functions.get(callee_name(call) or "")
                    if callee and _INTERFACE in callee.attrs:
                        self._mark(_Call(analysis, rewriter, call, callee), context)
        for function in module.functions:
            function.attrs.pop(_INTERFACE, None)
        _INLINE.run(module, context)

    def _mark(self, call: "_Call", context: Context) -> None:
        if reason := self.objection or call.obstacle():
            name = Interface.from_marker_name(call.marker_name).name
            context.remarks.warn(f"the composite {name!r} is inlined: {reason}")
        else:
            call.mark()


class _Call:
    """One call of a composite, whose own calls have been inlined or marked."""

    def __init__(
        self, analysis: Analysis, rewriter: Rewriter, node: Node, callee: Function
    ) -> None:
        self._analysis, self._module, self._rewriter = analysis, analysis.module, rewriter
        # The callee is copied, since its arguments change and a SavedModel may still refer to it.
        name = self._module.functions.fresh_name(callee.name)
        self._node, self._callee = node, clone_function(callee, name)
        self.marker_name: str = callee.attrs[_INTERFACE]
        readers = Readers(self._module)
        self._handle_readers = {
            position: [use and use[0] for use in readers.of(self._callee, value, IDENTITIES)]
            for position, value in enumerate(self._callee.arguments)
            if value.type.dtype == RESOURCE
        }
        """The readers of each resource argument. None stands for a place where it is returned."""

    def obstacle(self) -> str | None:
        node = self._node
        if not (node.inputs and node.outputs):
            return "the op needs an operand and a result"
        if any(value.type.dtype == VARIANT for value in (*node.inputs, *node.outputs)):
            return "the op cannot take or give a list"
        for position, readers in self._handle_readers.items():
            if not all(map(self._only_reads, readers)) or not self._stored_type(position):
                return "it writes a variable, or uses a table"
            target = self._analysis[node.inputs[position]].target
            if not (self._can_take_value(position) or (target and target.constant)):
                return "it gathers from a variable that changes, or reads one in a loop or branch"
        return None

    def _only_reads(self, node: Node | None) -> bool:
        is_plain = node and (node.op in VARIABLE_READS or node.op in IDENTITIES)
        return bool(is_plain or (node and invocations(self._module, node)))

    def _stored_type(self, position: int) -> DType | None:
        readers = filter(None, self._handle_readers[position])
        reads = (node for node in readers if node.op in _VALUE_READS)
        dtype = next((node.output.type.dtype for node in reads), None)
        return dtype if isinstance(dtype, DType) else None

    def _can_take_value(self, position: int) -> bool:
        """Whether the callee can take the variable's value in place of its handle."""
        handle = self._callee.arguments[position]
        return all(
            node and node.op == "ReadVariableOp" and node.inputs[0] is handle
            for node in self._handle_readers[position]
        )

    def mark(self) -> None:
        old, made = self._node, self._rewriter.before(self._node)
        operands, arguments = list(old.inputs), list(old.inputs)
        facts = [self._analysis[value] for value in operands]
        reads = []
        for position in self._handle_readers:
            facts[position] = fact = facts[position].target or Fact()
            type = Type(self._stored_type(position), fact.shape)
            reads.append(
                made.node("ReadVariableOp", [operands[position]], [type], dtype=type.dtype)
            )
            reads[-1].wait_for(old.controls)
            operands[position] = reads[-1].output
            if self._can_take_value(position):
                self._take_value(position, type)
                arguments[position] = operands[position]
        begun = self._marker(made, BEGIN, operands)
        for position, fact in enumerate(facts):
            if arguments[position] is operands[position]:
                folded = _folded_into_body(fact)
                arguments[position] = begun[position] if folded is None else made.constant(folded)
        call = made.node(old.op, arguments, [value.type for value in old.outputs])
        call.attrs = old.attrs.without(*DERIVED_ATTRIBUTES, "name")
        retarget(call, self._module.functions.add(self._callee).name)
        call.wait_for(old.controls)
        ended = self._marker(made, self.marker_name, [*call.outputs, begun[0]])
        self._rewriter.substitute(old, ended[:-1], [call, *reads])

    def _take_value(self, position: int, type: Type) -> None:
        callee = self._callee
        callee.arguments[position] = value = argument(callee.arguments[position].node.name, type)
        with Rewriter(self._module, callee) as rewriter:
            for read in filter(None, self._handle_readers[position]):
                rewriter.substitute(read, [value], read.controls)

    def _marker(self, made: NodeList, name: str, values: list[Value]) -> list[Value]:
        types = [value.type for value in values]
        function = add_function(
            self._module, "composite_marker", types, lambda body, xs: list(map(body.identity, xs))
        )
        function.attrs["_implements"] = FunctionRef(name, {"tfl_fusable_op": True})
        return made.node("PartitionedCall", values, types, f=FunctionRef(function.name)).outputs


def _folded_into_body(operand: Fact) -> Array | None:
    """Return the operand's constant if the body should get a copy, since lowering may need it.

    Large floats remain only operands, since the converter would store a transposed copy of them.
    """
    if (array := operand.array) is None:
        return None
    return None if array.dtype.kind == "f" and array.nbytes >= LARGE_BYTES else array
