"""Replacing SymbolicGradient by the ops that compute it."""

from dataclasses import dataclass

from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.errors import PreliteError
from prelite_passes.functions.inline import Inliner
from prelite_passes.functions.instantiate import Instantiator
from prelite_passes.functions.trim import reachable_from
from prelite_passes.ir import Attributes, Function, FunctionRef, Module, Node, walk
from prelite_passes.ir.calls import resolve
from prelite_passes.ir.clone import clone_function
from prelite_passes.ir.opcodes import CALLS, DIRECT_CALL
from prelite_passes.pipeline import Context, Pass
from prelite_passes.rewrite.growth import Growth

_MAX_ROUNDS = 16
"""The most rounds of inlining.

Several may be needed, since a derived gradient has a SymbolicGradient for each function in it that
has its own gradient.
"""


@dataclass(frozen=True)
class InlineSymbolicGradients(Pass):
    """Replace the SymbolicGradient of a function by the ops of its gradient.

    The gradient is the one in the library's table. Without an entry TensorFlow derives it, and an
    op that has no gradient is an error.
    """

    name = "inline-symbolic-gradients"

    def run(self, module: Module, context: Context, growth: Growth | None = None) -> None:
        for _ in range(_MAX_ROUNDS):
            if not _Round(module, context).run(growth or Growth(module)):
                return


class _Round:
    def __init__(self, module: Module, context: Context) -> None:
        self._module = module
        self._context = context
        self._instantiator = Instantiator(module, context.ops)
        self._derived: dict[Function, Function] = {}

    def run(self, growth: Growth) -> bool:
        module = self._module
        calls = {
            node
            for function in module.all_functions()
            if not is_guarded(function)
            for node in walk(function)
            if node.op == "SymbolicGradient" and self._make_call(function, node)
        }
        if not calls:
            return False

        def objection(call: Node, callee: Function) -> str | None:
            if call not in calls:
                return ""
            return "it is a composite" if is_guarded(callee) else None

        Inliner(module, self._context, objection, growth).run()
        needed = reachable_from(module, module.functions.except_for(self._derived_names()))
        needed |= reachable_from(module, [module.graph])
        for name in self._derived_names() - needed:
            module.functions.remove(module.functions[name])
        self._context.remarks.count("gradients inlined", len(calls))
        return True

    def _derived_names(self) -> set[str]:
        return {function.name for function in self._derived.values()}

    def _make_call(self, function: Function, node: Node) -> bool:
        """Turn the node into a call of the gradient function."""
        module, target, where = self._module, node.attrs.get("f"), function.where(node)
        is_op = isinstance(target, FunctionRef) and target.name not in module.functions
        if is_op and self._context.ops.get(target.name):
            message = f"the gradient of '{target.name}' stays: it is an op, not a function"
            self._context.remarks.remark(message, where)
            return False
        forward = resolve(module, function, node, target)
        if self._instantiator.is_open(forward, target.attrs):
            return False
        if name := module.gradients.get(forward.name):
            gradient = FunctionRef(name, target.attrs)
        else:
            instance = self._instantiator.instance(forward, target.attrs, where)
            if instance not in self._derived:
                self._derived[instance] = self._derive(instance, where)
            gradient = FunctionRef(self._derived[instance].name)
        node.op, node.origin = "StatefulPartitionedCall", None
        node.attrs = Attributes({"f": gradient})
        return True

    def _derive(self, forward: Function, where: str) -> Function:
        """Have TensorFlow derive the function's gradient, and add that to the library.

        TensorFlow differentiates ops, so all calls are inlined in a scratch module first.
        """
        module = self._module
        scratch = Module(gradients=module.gradients, origin=module.origin)
        for name in sorted(reachable_from(module, [forward]) - {forward.name}):
            scratch.functions.add(clone_function(module.functions[name], name))
        flat = scratch.functions.add(clone_function(forward, forward.name))
        flat.public = True

        def objection(call: Node, callee: Function) -> str | None:
            return "" if callee.name in module.gradients else None

        quiet = Context(self._context.ops, self._context.tensorflow)
        Inliner(scratch, quiet, objection, keep_guarded=False).run()
        for call in (node for node in walk(flat) if node.op in CALLS):
            # Only for a direct call does TensorFlow look into the library's table of gradients.
            call.op, call.origin, call.attrs = DIRECT_CALL, None, Attributes({"f": call.attrs["f"]})
        try:
            gradient, *helpers = self._context.tensorflow.gradient(scratch, flat)
        except PreliteError as error:
            message = f"TensorFlow cannot derive the gradient of '{forward.name}': {error.message}"
            raise PreliteError(message, where, "name one in the library's gradient table") from None
        for helper in helpers:
            if helper.name not in module.functions:
                module.functions.add(helper)
        gradient.name = module.functions.fresh_name(f"{forward.name}_gradient")
        return module.functions.add(gradient)
