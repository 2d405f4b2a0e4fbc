"""Refusing a model that would have effects outside its graph when it is loaded or run."""

from collections import defaultdict
from collections.abc import Iterator

from prelite.formats.graphdef.op_registry import OPS
from prelite.formats.saved_model.reader import initializers
from prelite.formats.saved_model.serving import asset_paths
from prelite_passes.analysis.flow import invocations
from prelite_passes.analysis.interfaces import implemented_api
from prelite_passes.errors import PreliteError
from prelite_passes.functions.trim import reachable_from
from prelite_passes.ir import Block, Function, Module, Node, Value, walk
from prelite_passes.ir.calls import references
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ops.trust import action

_PASS_ON = ("Identity", "IdentityN")


def check_harmless(module: Module) -> None:
    """Raise if loading the SavedModel, or calling a signature, would have outside effects."""
    paths = _Paths(module)
    for function, node in _runnable_nodes(module, paths.restore):
        if (what := action(node, OPS)) and not paths.is_own_file(function, node):
            raise PreliteError(
                f"the model holds {node.op}, which {what}, and converting it would run that",
                function.where(node),
                "pass --trust if you know where the model came from",
            )


def _runnable_nodes(module: Module, restore: list[Node]) -> Iterator[tuple[Function, Node]]:
    outputs = [value.node for s in module.signatures.values() for value in s.outputs.values()]
    needed = ancestors([*outputs, *initializers(module), *restore])
    nodes = [node for node in module.graph.body.nodes if node in needed]
    yield from ((module.graph, node) for node in nodes)
    # The loader calls into the object graph, and TensorFlow may swap in any twin.
    roots = [each for each in module.functions if each.public or implemented_api(each)]
    for name in sorted(reachable_from(module, [Function("", [Block(nodes=nodes)]), *roots])):
        yield from ((module.functions[name], node) for node in walk(module.functions[name]))


class _Paths:
    """Tells whether an op's path is the one that the loader gives it."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._meta_graph = module.origin.meta_graph
        saver = self._meta_graph.saver_def
        self._checkpoint = saver.filename_tensor_name.partition(":")[0]
        self._assets = asset_paths(module).keys()
        self.restore = [n for n in module.graph.body.nodes if n.name == saver.restore_op_name]
        outputs = [value.node for s in module.signatures.values() for value in s.outputs.values()]
        self._serving = ancestors([*outputs, *initializers(module)])
        self._callers: defaultdict[str, list[tuple[Function, Node]]] = defaultdict(list)
        for function in module.all_functions():
            for node, name in references(function):
                self._callers[name].append((function, node))

    def is_own_file(self, function: Function, node: Node) -> bool:
        if node.op in ("RestoreV2", "RestoreSlice", "Restore") and node.inputs:
            # Only the saver feeds this name: a signature would run with the value in the graph.
            return all(
                each and each.name == self._checkpoint and each not in self._serving
                for each in self._origins(function, node.inputs[0], asset_counts=False)
            )
        if node.op.startswith("InitializeTableFromTextFile") and len(node.inputs) == 2:
            origins = self._origins(function, node.inputs[1], asset_counts=True)
            return all(each and each.name in self._assets for each in origins)
        return False

    def _origins(
        self, function: Function, value: Value, *, asset_counts: bool
    ) -> Iterator[Node | None]:
        """The graph's nodes that the value is a copy of; None for any other source."""
        pending, seen = [(function, value)], set()
        while pending:
            function, value = pending.pop()
            if value in seen:
                continue
            seen.add(value)
            node = value.node
            if node.op in _PASS_ON or node.op == "ReadVariableOp":
                pending.append((function, node.inputs[value.index]))
            elif node.op == "VarHandleOp" and (stored := self._stored_in(node)):
                pending += [(self._module.graph, each) for each in stored]
            elif node.op != ARGUMENT:
                yield None if function.name else node
            else:
                from_end = function.arguments.index(value) - len(function.arguments)
                if function.public and not (asset_counts and self._binds_asset(function, from_end)):
                    yield None
                for caller, call in self._callers[function.name]:
                    if invocations(self._module, call) and "While" not in call.op:
                        pending.append((caller, call.inputs[from_end]))
                    else:
                        yield None

    def _stored_in(self, handle: Node) -> list[Value]:
        """Return the values assigned to a variable, unless the checkpoint holds it.

        TensorFlow 2 keeps an asset's path in such a variable.
        """
        if handle.name in self._module.variables:
            return []
        nodes = self._module.graph.body.nodes
        return [
            n.inputs[1] for n in nodes if n.op == "AssignVariableOp" and n.inputs[0].node is handle
        ]

    def _binds_asset(self, function: Function, from_end: int) -> bool:
        objects = self._meta_graph.object_graph_def
        if function.name not in objects.concrete_functions:
            return False
        bound = list(objects.concrete_functions[function.name].bound_inputs)
        is_bound = -from_end <= len(bound) and 0 <= bound[from_end] < len(objects.nodes)
        return is_bound and bool(objects.nodes[bound[from_end]].WhichOneof("kind") == "asset")
