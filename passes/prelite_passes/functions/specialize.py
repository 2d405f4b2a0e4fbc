"""Giving the calls that stay their own copies of their callees."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from prelite_passes.analysis.constants import identity_chain, tensor_of
from prelite_passes.analysis.effects import Effects
from prelite_passes.analysis.flow import live_nodes
from prelite_passes.analysis.interfaces import INTERFACE_ATTRIBUTES, is_guarded
from prelite_passes.functions.inline import standing_objection
from prelite_passes.functions.instantiate import Instantiator
from prelite_passes.ir import Function, FunctionRef, Module, Node, Rewriter, Tensor, Uses, walk
from prelite_passes.ir.calls import CallGraph, bindings, check_call, references, resolve
from prelite_passes.ir.clone import clone_function
from prelite_passes.ir.node_list import NodeList
from prelite_passes.ir.opcodes import CALLS, DERIVED_ATTRIBUTES, FRAME_OPS
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ops.effects import Effect
from prelite_passes.pipeline import Context, Pass, option
from prelite_passes.rewrite.growth import FUNCTION_WEIGHT, Growth

_OF_THE_ORIGINAL = (
    *INTERFACE_ATTRIBUTES,
    *("_implements", "forward_function_name", "backward_function_name"),
    *("_input_shapes", "entry_function", "tf_saved_model.exported_names", "gradient"),
)


@dataclass(frozen=True)
class SpecializeFunctions(Pass):
    """Copy a callee for its call: types bound, constants pushed in, unused results dropped.

    Fed constants and fetched results are kept. Calls that would get equal copies share one. A
    copy implements no interface. Composites, undecided twins and recursive functions are not
    copied.
    """

    name = "specialize-functions"

    level: Literal["default", "aggressive"] = option(
        "default", "aggressive also specializes _nospecialize functions"
    )
    composites: Literal["keep", "inline"] = option("keep", "inline gives up their fused ops")

    def run(self, module: Module, context: Context, growth: Growth | None = None) -> None:
        _Specializer(self, module, context, growth or Growth(module)).run()


class _Specializer:
    def __init__(
        self, options: SpecializeFunctions, module: Module, context: Context, growth: Growth
    ) -> None:
        self._options = options
        self._module = module
        self._remarks = context.remarks
        self._growth = growth
        self._effects = Effects(module, context.ops)
        self._instantiator = Instantiator(module, context.ops)
        self._graph = CallGraph(module)
        self._copies: dict[Hashable, Function] = {}

    def run(self) -> None:
        """Work from the roots down, so that no work goes into a function that no call keeps."""
        module = self._module
        named = {name for callees in self._graph.callees.values() for name in callees}
        roots = [each for each in module.functions if each.public]
        if not module.graph.body.nodes and not roots:
            roots = [each for each in module.functions if each.name not in named]
        pending = [module.graph, *roots]
        seen = set(pending)
        for function in pending:
            if not (is_guarded(function) and self._options.composites == "keep"):
                self._specialize_in(function)
            for _, name in references(function):
                if (callee := module.functions.get(name)) and callee not in seen:
                    seen.add(callee)
                    pending.append(callee)

    def _specialize_in(self, function: Function) -> None:
        calls = [node for node in live_nodes(self._module, function) if node.op in CALLS]
        if not calls or self._instantiator.placeholders(function):
            return
        uses = Uses(function)
        has_frames = any(node.op in FRAME_OPS for node in walk(function))
        for call in calls:
            callee = resolve(self._module, function, call, call.attrs.get("f"))
            if callee.public and self._module.signatures and function is self._module.graph:
                continue
            instance = self._instantiator.instance(callee, bindings(call), function.where(call))
            check_call(function, call, instance)
            constants = self._constants(call)
            is_fetched = call in self._module.anchors
            kept = [v.index for v in call.outputs if is_fetched or uses.is_used(v)]
            if instance is callee and not constants and len(kept) == len(call.outputs):
                continue
            values = [(position, _content_key(tensor)) for position, tensor in constants.items()]
            key = (instance, tuple(values), tuple(kept))
            if reason := self._objection(call, callee, is_new=key not in self._copies):
                message = f"'{callee.name}' is not specialized: {reason}"
                self._remarks.remark(message, function.where(call))
                continue
            if key not in self._copies:
                self._copies[key] = self._copy(instance, constants, kept)
            self._repoint(call, callee, self._copies[key], constants, kept, has_frames=has_frames)
            self._remarks.count("calls specialized")

    def _constants(self, call: Node) -> dict[int, Tensor]:
        tensors = (tensor_of(value, self._module) for value in call.inputs)
        return {at: t for at, t in enumerate(tensors) if t is not None and t.array is not None}

    def _objection(self, call: Node, callee: Function, *, is_new: bool) -> str | None:
        if reason := standing_objection(call, callee, self._options.composites, xla="keep"):
            return reason
        marked = callee.attrs.get("_nospecialize") or call.attrs.get("_nospecialize")
        if marked and self._options.level == "default":
            return "it is marked _nospecialize"
        if callee.name in self._graph.recursive:
            return "it is recursive"
        if callee.is_declaration or len(callee.blocks) > 1:
            return "its body is not one block"
        if is_new and not self._growth.allows(len(walk(callee)) + FUNCTION_WEIGHT):
            return self._growth.refusal
        return None

    def _copy(self, instance: Function, constants: dict[int, Tensor], kept: list[int]) -> Function:
        module = self._module
        copy = clone_function(instance, module.functions.fresh_name(f"{instance.name}_specialized"))
        copy.attrs = copy.attrs.without(*_OF_THE_ORIGINAL)
        body = copy.body
        with Rewriter(module, copy) as rewriter:
            made = NodeList(rewriter.names)
            for position, tensor in constants.items():
                value = body.arguments[position]
                rewriter.substitute(value.node, [made.constant(tensor)], [])
            body.nodes[:0] = made.nodes
        body.arguments = [v for at, v in enumerate(body.arguments) if at not in constants]
        body.results = [body.results[position] for position in kept]
        copy.results = [copy.results[position] for position in kept]
        if not any(node.op in FRAME_OPS for node in body.nodes):
            writers = [node for node in body.nodes if self._effects.of(node) == Effect.WRITES]
            live = ancestors([*writers, *body.control_results, *(v.node for v in body.results)])
            body.nodes = [node for node in body.nodes if node in live]
        return module.functions.add(copy)

    def _repoint(
        self,
        call: Node,
        callee: Function,
        copy: Function,
        constants: dict[int, Tensor],
        kept: list[int],
        *,
        has_frames: bool,
    ) -> None:
        for value in (call.inputs[position] for position in constants):
            # The constant may have been what held the call back, or what put it in a frame.
            if has_frames or any(v.node.controls for v in identity_chain(value, self._module)):
                call.wait_for([value.node])
        call.inputs = [value for at, value in enumerate(call.inputs) if at not in constants]
        call.outputs = [call.outputs[position] for position in kept]
        for position, value in enumerate(call.outputs):
            value.index = position
        bound = (*self._instantiator.placeholders(callee), *callee.defaults)
        call.attrs = call.attrs.without(*DERIVED_ATTRIBUTES, *bound)
        call.attrs["f"] = FunctionRef(copy.name)


def _content_key(tensor: Tensor) -> Hashable:
    array = tensor.array
    assert array is not None
    return (
        tensor.dtype,
        array.shape,
        tuple(array.flat) if array.dtype == object else array.tobytes(),
    )
