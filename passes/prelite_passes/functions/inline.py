"""Replacing calls by the bodies of their callees."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Literal

from prelite_passes.analysis.effects import Effects
from prelite_passes.analysis.interfaces import awaits_selection, is_composite, is_guarded
from prelite_passes.functions.instantiate import Instantiator
from prelite_passes.ir import Function, Module, Node, Rewriter, walk
from prelite_passes.ir.calls import (
    CallGraph,
    bindings,
    callee_name,
    check_call,
    named_functions,
    resolve,
)
from prelite_passes.ir.opcodes import CALLS, FRAME_OPS, MERGES, SWITCHES
from prelite_passes.ir.traversal import ancestors, dependencies, nested_blocks
from prelite_passes.ops.effects import Effect
from prelite_passes.pipeline import Context, Pass, option
from prelite_passes.rewrite.growth import Growth
from prelite_passes.rewrite.splice import Splicer

_XLA_MARKS = ("_XlaMustCompile", "_XlaCompile", "_xla_compile_id", "_tpu_replicate")


@dataclass(frozen=True)
class InlineFunctions(Pass):
    """Replace each call by the body of its callee. Composites stay whole.

    Placeholders such as `$T` are bound, and nodes with no device take the call's. The body waits
    for what the call waited for, and whatever followed the call follows the body's side effects. A
    fetched call leaves an identity under its name.

    A call stays, with a remark, if its callee is a composite, a tagged LSTM, recursive,
    `_noinline`, compiled by XLA, a twin that has not been chosen, or may return a dead tensor; or
    if the module would pass the [growth limit](limits.md). Nothing is inlined into a composite
    either.
    """

    name = "inline-functions"

    level: Literal["default", "aggressive"] = option(
        "default", "aggressive also inlines _noinline functions"
    )
    composites: Literal["keep", "inline"] = option("keep", "inline gives up their fused ops")
    xla: Literal["keep", "inline"] = option("keep", "inline gives up compiling such calls")

    def run(self, module: Module, context: Context, growth: Growth | None = None) -> None:
        nodes = (node for each in module.all_functions() for node in walk(each))
        differentiates = module.gradients and any(n.op == "SymbolicGradient" for n in nodes)

        def objection(call: Node, callee: Function) -> str | None:
            if differentiates and callee.name in module.gradients:
                return "a SymbolicGradient may still need the gradient that the library gives it"
            return self.objection(call, callee)

        Inliner(module, context, objection, growth, keep_guarded=self.composites == "keep").run()

    def objection(self, call: Node, callee: Function) -> str | None:
        marked = callee.attrs.get("_noinline") or call.attrs.get("_noinline")
        own = "it is marked _noinline" if marked and self.level == "default" else None
        return standing_objection(call, callee, self.composites, self.xla) or own


def standing_objection(call: Node, callee: Function, composites: str, xla: str) -> str | None:
    """The reasons to leave a call as it is, for inlining and specializing alike."""
    if is_guarded(callee) and composites == "keep":
        return "it is a composite" if is_composite(callee) else "TFLite can fuse it"
    if awaits_selection(call, callee):
        return "its twins have not been chosen between; run select-implementation first"
    marks = (each.attrs.get(mark) for each in (call, callee) for mark in _XLA_MARKS)
    return "it is compiled by XLA" if xla == "keep" and any(marks) else None


class Inliner:
    """Inlines calls from the callers down, so that each node of the result is copied once.

    `objection` returns the reason to leave a call, "" to leave it without a remark, or None to
    inline it. With `only`, just those calls are inlined, and the calls in their bodies.
    """

    def __init__(
        self,
        module: Module,
        context: Context,
        objection: Callable[[Node, Function], str | None],
        growth: Growth | None = None,
        *,
        keep_guarded: bool = True,
        only: Collection[Node] | None = None,
    ) -> None:
        self._only = only
        self._module = module
        self._context = context
        self._objection = objection
        self._keep_guarded = keep_guarded
        self._graph = CallGraph(module)
        self._effects = Effects(module, context.ops)
        self._growth = growth or Growth(module)
        self._instantiator = Instantiator(module, context.ops)
        self._obstacle = cache(self._find_obstacle)
        self._sizes: dict[str, int] = {}
        self._still_named: set[str] = set()
        self._too_large: set[str] = set()

    def run(self) -> None:
        module, graph = self._module, self._graph
        for name in filter(None, graph.bottom_up):
            self._sizes[name] = self._expanded_size(module.functions[name])
        named = {name for callees in graph.callees.values() for name in callees}
        self._inline_in(module.graph)
        for name in filter(None, reversed(graph.bottom_up)):
            function = module.functions[name]
            # A function that was inlined everywhere is not worth improving.
            is_root = function.public or name not in named or name in graph.recursive
            if is_root or (name in self._still_named and name not in self._too_large):
                self._inline_in(function)

    def _expanded_size(self, function: Function) -> int:
        size = 0
        for node in walk(function):
            callee = self._module.functions.get(callee_name(node) or "")
            size += 1
            if callee and callee.name not in self._graph.recursive:
                size += self._sizes[callee.name] if self._objection(node, callee) is None else 0
        return size

    def _inline_in(self, function: Function) -> None:
        frozen = self._keep_guarded and is_guarded(function)
        frozen = frozen or bool(self._instantiator.placeholders(function))  # Until it is bound.
        pending = [
            (node, block.ordered, False)
            for block in nested_blocks(function.blocks)
            for node in block.nodes
        ][::-1]
        with Rewriter(self._module, function) as rewriter:
            splicer = Splicer(rewriter, self._effects)
            fenced = cache(
                lambda: rewriter.has_frames or self._effects.of_function(function) == Effect.WRITES
            )
            while pending:
                node, ordered, paid = pending.pop()
                is_candidate = node.op in CALLS and not frozen
                callee = self._admit(function, node, ordered, paid) if is_candidate else None
                if callee is None:
                    self._still_named.update(named_functions(node.attrs))
                    continue
                copies = splicer.splice(
                    node, callee.body, node.inputs, ordered=ordered, fenced=not ordered and fenced()
                )
                self._context.remarks.count("calls inlined")
                inner = nested_blocks(b for c in copies for region in c.regions for b in region)
                pending += [(n, block.ordered, True) for block in inner for n in block.nodes]
                pending += [(copy, ordered, True) for copy in reversed(copies)]

    def _admit(self, caller: Function, call: Node, ordered: bool, paid: bool) -> Function | None:
        """Return the callee if the call is to be inlined, and otherwise None.

        A `paid` call came with an inlined body, so the growth limit has counted it already.
        """
        callee = resolve(self._module, caller, call, call.attrs.get("f"))
        is_signature = callee.public and caller is self._module.graph and self._module.signatures
        is_left = is_signature if self._only is None else not (paid or call in self._only)
        if call in self._module.housekeeping or is_left:
            return None
        instance = self._instantiator.instance(callee, bindings(call), caller.where(call))
        check_call(caller, call, instance)
        if (reason := self._objection(call, callee)) is None:
            reason = self._obstacle(instance, ordered)
        if reason is None and not paid and not self._growth.allows(self._sizes[callee.name]):
            reason = self._growth.refusal
            self._too_large.add(callee.name)
        if reason:
            message = f"'{callee.name}' is not inlined: {reason}"
            self._context.remarks.remark(message, caller.where(call))
        return instance if reason is None else None

    def _find_obstacle(self, callee: Function, ordered: bool) -> str | None:
        if callee.name in self._graph.recursive:
            return "it is recursive"
        if callee.is_declaration:
            return "it has no body"
        if len(callee.blocks) > 1:
            return "it has several blocks"
        nodes = walk(callee)
        if unknown := next((n for n in nodes if any(v.port is not None for v in n.outputs)), None):
            return f"the outputs of '{unknown.op}' cannot be told apart"
        if any(node.op in FRAME_OPS for node in nodes):
            if ordered:
                return "it has TensorFlow 1 control flow, which needs a graph around it"
            if _may_return_dead(callee):
                return "an unmerged Switch may leave its results dead"
        return None


def _may_return_dead(function: Function) -> bool:
    def until_merged(node: Node) -> list[Node]:
        return [] if node.op in MERGES or node.op.endswith("Exit") else dependencies(node)

    roots = [value.node for value in function.body.results]
    return any(node.op in SWITCHES for node in ancestors(roots, until_merged))
