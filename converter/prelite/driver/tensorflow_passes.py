"""TensorFlow's own MLIR passes, as one step of a pipeline."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Self

from prelite.formats.io import is_mlir
from prelite.formats.mlir.checks import check_safe_for_tensorflow
from prelite.formats.mlir.export import to_mlir
from prelite.formats.mlir.text import PrintOptions, print_mlir, read_mlir
from prelite.workers.process import WorkerCrashError
from prelite.workers.tensorflow import mlir
from prelite_passes.analysis.interfaces import (
    InterfaceIndex,
    awaits_selection,
    is_guarded,
)
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.functions.trim import reachable_from
from prelite_passes.ir import Attributes, Function, FunctionRef, Module, Node, walk
from prelite_passes.ir.calls import callee_name, references, runs_functions
from prelite_passes.ir.clone import clone_function
from prelite_passes.ir.module import Library
from prelite_passes.ir.tfl.opcodes import SCHEMA_VERSION
from prelite_passes.ir.verifier import verify
from prelite_passes.pipeline import Context, Pass
from prelite_passes.pipeline.syntax import Step

WELL_KNOWN = (
    *("canonicalize", "cse", "inline", "sccp", "symbol-dce", "tf-standard-pipeline", "tf-optimize"),
    *("tf-shape-inference", "tf-executor-island-coarsening", "tf-executor-graph-pruning"),
    *("tf-executor-to-functional-conversion", "tf-functional-to-executor-conversion"),
    *("tf-functional-control-flow-to-regions", "tf-region-control-flow-to-functional"),
)
"""These are suggested for a mistyped name, since TensorFlow does not list its passes."""

_KEEP_FUNCTIONS_OP = "PreliteKeepFunctions"
_WAS_FUNC_CALL = "_prelite_func_call"


class UnknownPassError(UsageError):
    """TensorFlow has no pass of that name."""


@dataclass(frozen=True)
class TensorFlowPasses(Pass):
    """Run TensorFlow's own passes. Composites, and twins that await selection, stay unchanged."""

    name = "tensorflow"

    pipeline: str

    @classmethod
    def of(cls, step: Step) -> Self:
        return cls(_runnable(step))

    def merged_with(self, following: Pass) -> Pass | None:
        if not isinstance(following, TensorFlowPasses):
            return None
        return TensorFlowPasses(f"{self.pipeline},{following.pipeline}")

    def __str__(self) -> str:
        return self.pipeline

    def run(self, module: Module, context: Context) -> None:
        if SCHEMA_VERSION in module.graph.attrs:
            hint = "prelite-opt --list-passes shows the passes for TFLite files"
            raise PreliteError(
                f"TensorFlow's {self.pipeline} cannot run on a TFLite file", hint=hint
            )
        source = module if is_mlir(module) else to_mlir(module)
        protected = _protected_functions(source)
        # The protected functions are restored afterwards, so their callees must not change either.
        kept = reachable_from(source, [source.functions[name] for name in protected])
        copy = _protected_copy(source, protected, kept)
        check_safe_for_tensorflow(copy, "run its passes")
        text = print_mlir(copy, PrintOptions(debug_info=True, names_as_locations=True))
        try:
            text = mlir.run_passes(text, self.pipeline)
        except WorkerCrashError:
            raise
        except PreliteError as error:
            message = f"TensorFlow's {self.pipeline} failed: {error.message}"
            raise PreliteError(message, self._locate(copy) or error.where) from None
        result = read_mlir(text, f"<output of {self.pipeline}>")
        result.origin.names_as_attributes = source.origin.names_as_attributes
        _restore_protected(result, source, kept)
        verify(result)
        module.adopt(result)

    def _locate(self, module: Module) -> str:
        """Run the failing passes again, to find the location of the error in the user's file."""
        try:
            mlir.run_passes(
                print_mlir(module, PrintOptions(places_as_locations=True)), self.pipeline
            )
        except PreliteError as error:
            return error.where if re.fullmatch(r".+:[0-9]+:[0-9]+", error.where) else ""
        return ""


@cache
def _runnable(step: Step) -> str:
    """Return the step in TensorFlow's syntax. As in mlir-opt, a function pass is nested."""
    try:
        mlir.run_passes("", str(step))
    except WorkerCrashError:
        raise
    except PreliteError as error:
        if "does not refer to a registered pass" in error.message:
            raise UnknownPassError(error.message) from None
        if "unsupported operation" in error.message or "restricted to" in error.message:
            return f"func.func({step})"
        if "option" in error.message.lower():
            raise UsageError(error.message.rpartition(">: ")[2], step.name) from None
    return str(step)


def _protected_functions(module: Module) -> list[str]:
    index = InterfaceIndex(module)
    names = [function.name for function in module.functions if is_guarded(function)]
    named = {name for function in module.all_functions() for _, name in references(function)}
    names += [each.name for each in module.functions if each.is_declaration and each.name in named]
    for function in module.all_functions():
        for node, name in references(function):
            if runs_functions(node) and name in index:
                undecided = awaits_selection(node, module.functions[name])
                names += [name, *index.twins(name)] if undecided else []
    return list(dict.fromkeys(names))


def _protected_copy(module: Module, protected: list[str], kept: set[str]) -> Module:
    """Return a copy in which TensorFlow cannot inline `protected` functions or drop `kept` ones."""
    if not kept:
        return module
    copy = Module(
        clone_function(module.graph, ""), gradients=module.gradients, origin=module.origin
    )
    targets = tuple(map(FunctionRef, sorted(kept)))
    copy.graph.body.nodes.append(Node(_KEEP_FUNCTIONS_OP, attrs=Attributes({"functions": targets})))
    for original in module.functions:
        function = copy.functions.add(clone_function(original, original.name))
        function.public = original.public
        if function.name in protected:
            function.attrs["_noinline"] = True
        if function.name in protected and function.is_declaration:
            _add_opaque_body(function)
        for node in walk(function):
            # MLIR inlines a func.call whatever its callee's attributes say.
            if node.op == "func.call" and callee_name(node) in protected:
                _change_call_op(node, "StatefulPartitionedCall", {_WAS_FUNC_CALL: True})
    return copy


def _add_opaque_body(declaration: Function) -> None:
    """Give a declaration an opaque body, since TensorFlow crashes on a callee without one."""
    types = [result.type for result in declaration.results]
    unknown = Node(_KEEP_FUNCTIONS_OP, inputs=declaration.arguments, types=types)
    declaration.body.nodes, declaration.body.results = [unknown], list(unknown.outputs)
    declaration.is_declaration, declaration.origin = False, None


def _restore_protected(result: Module, source: Module, kept: set[str]) -> None:
    result.graph.body.nodes = [
        node for node in result.graph.body.nodes if node.op != _KEEP_FUNCTIONS_OP
    ]
    for function in result.functions if kept else ():
        for node in walk(function):
            if node.attrs.pop(_WAS_FUNC_CALL, False):
                node.attrs = node.attrs.without("config", "config_proto", "executor_type")
                _change_call_op(node, "func.call", {})
    result.functions = Library(
        source.functions[each.name] if each.name in kept else each for each in result.functions
    )


def _change_call_op(call: Node, op: str, extra_attrs: dict[str, bool]) -> None:
    call.op, call.origin, call.attrs = op, None, Attributes({**call.attrs, **extra_attrs})
