"""TensorFlow 1 branches: what lies between Switch and Merge becomes an If or a Case."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from prelite_passes.control_flow.extraction import (
    Extractor,
    MalformedError,
    become_copy,
    plain,
    within,
)
from prelite_passes.ir import Attributes, Function, FunctionRef, Node, NodeList, Type, Value
from prelite_passes.ir.names import Names
from prelite_passes.ir.opcodes import MERGES, SWITCHES
from prelite_passes.ir.traversal import dependencies, in_execution_order

Path = tuple[tuple[Value, int], ...]
"""When a node runs: each selector from the outermost in, with the side that it must take."""


class Branches:
    """The branches of a function that has no loop frames."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._order = {node: n for n, node in enumerate(in_execution_order(function.body))}
        self._paths: dict[Node, Path] = {}
        self._selectors: dict[Node, Value] = {}
        for node in self._order:
            self._paths[node] = self._merged(node) if node.op in MERGES else self._deepest(node)
            if node.op in SWITCHES:
                if len(node.inputs) != 2:
                    raise MalformedError(node, "needs a value and a predicate")
                self._selectors[node] = self._original(node.inputs[1])

    def is_conditional(self, value: Value) -> bool:
        return bool(self._path_of(value))

    def runs_always(self, node: Node) -> bool:
        return not self._paths.get(node)

    def collapse(self, extractor: Extractor, finish: Callable[[Function], None]) -> int:
        """Replace the outermost branches, and return their number.

        `finish` gets each new function, which still holds the branches nested in it.
        """
        body, names = self._function.body, Names(node.name for node in self._order)
        inside = {node for node in self._order if self._paths[node]}
        read = {value for node in self._order for value in node.inputs}.union(body.results)
        groups, made = self._groups(inside), NodeList(names)
        for merges in groups:
            self._collapse(merges, inside, read, made, extractor, finish)
        gone = inside | {node for node in self._order if node.op in SWITCHES}
        body.nodes = [*(node for node in body.nodes if node not in gone), *made.nodes]
        for node in body.nodes:
            waited = (self._stand_ins(each) if each in gone else [each] for each in node.controls)
            node.controls = list(dict.fromkeys(each for some in waited for each in some))
        body.control_results = [node for node in body.control_results if node not in gone]
        return len(groups)

    def _stand_ins(self, switch: Node) -> list[Node]:
        return [
            each for each in dependencies(switch) if each in self._order and self.runs_always(each)
        ]

    def _path_of(self, value: Value) -> Path:
        path, selector = self._paths.get(value.node, ()), self._selectors.get(value.node)
        return (*path, (selector, value.index)) if selector else path

    def _original(self, value: Value) -> Value:
        """Trace a predicate back through its copies, since each Switch on it gets its own."""
        while value.node.op == "Identity":
            value = value.node.inputs[0]
        return self._original(value.node.inputs[0]) if value.node in self._selectors else value

    def _deepest(self, node: Node) -> Path:
        paths = [*map(self._path_of, node.inputs), *(self._paths.get(n, ()) for n in node.controls)]
        deepest = max(paths, key=len, default=())
        if any(path != deepest[: len(path)] for path in paths):
            raise MalformedError(node, "has inputs from different branches")
        return deepest

    def _merged(self, merge: Node) -> Path:
        paths = [self._path_of(value) for value in merge.inputs]
        ends = {(path[:-1], path[-1][0]) if path else None for path in paths}
        sides = sorted(path[-1][1] for path in paths if path)
        if len(ends) != 1 or len(paths) < 2 or sides != list(range(len(paths))):
            raise MalformedError(merge, "does not join the sides of one Switch")
        return paths[0][:-1]

    def _groups(self, inside: set[Node]) -> list[list[Node]]:
        """Group the outermost Merge nodes that share work. Each group becomes one If."""
        merges = [node for node in self._order if node.op in MERGES and node not in inside]
        shared = {node for node in inside if not _is_free_to_copy(node)}
        links = defaultdict(list)
        for node in (*merges, *shared):
            for other in shared.intersection(dependencies(node)):
                links[node].append(other)
                links[other].append(node)
        seen, groups = set[Node](), []
        for start in (merge for merge in merges if merge not in seen):
            seen.add(start)
            for node in (members := [start]):
                members += (
                    fresh := [each for each in dict.fromkeys(links[node]) if each not in seen]
                )
                seen.update(fresh)
            groups.append(sorted(set(members) - inside, key=self._order.__getitem__))
        return groups

    def _collapse(
        self,
        merges: Sequence[Node],
        inside: set[Node],
        read: set[Value],
        made: NodeList,
        extractor: Extractor,
        finish: Callable[[Function], None],
    ) -> None:
        first = merges[0]
        selector = self._path_of(first.inputs[0])[0][0]
        sides = [sorted(merge.inputs, key=lambda v: self._path_of(v)[0][1]) for merge in merges]
        results = [list(each) for each in zip(*sides, strict=True)]
        found = (within((value.node for value in each), inside) for each in results)
        nodes = [sorted(each, key=self._order.__getitem__) for each in found]
        everything = [*merges, *(node for each in nodes for node in each)]
        outer = {v: _outer(v) for n in everything for v in n.inputs if v.node not in inside}
        operands = {value: position for position, value in enumerate(dict.fromkeys(outer.values()))}
        bound = {value: operands[source] for value, source in outer.items()}
        types = [plain(value.type) for value in operands]
        base = first.name.rpartition("/")[0] or first.name or "cond"
        switches = [v.node for v in outer if v.node.op in SWITCHES]
        is_case = len(nodes) > 2 or any(node.op == "_SwitchN" for node in switches)
        roles = map(str, range(len(nodes))) if is_case else ("false", "true")
        functions = [
            extractor.function(f"{base}_{role}", own, types, bound, ends)
            for role, own, ends in zip(roles, nodes, results, strict=True)
        ]
        for function in functions:
            finish(function)
        targets = tuple(FunctionRef(function.name) for function in functions)
        attrs = {"else_branch": targets[0], "then_branch": targets[1]}
        op = ("" if extractor.has_effects(functions) else "Stateless") + (
            "Case" if is_case else "If"
        )
        node = Node(
            op,
            made.names.fresh(f"{base}/{op}"),
            [selector, *operands],
            [Type(plain(merge.output.type).dtype) for merge in merges],
            Attributes({"branches": targets} if is_case else attrs),
            first.device,
            location=first.location,
        )
        awaited = [control for each in (*everything, *switches) for control in each.controls]
        awaited += [each.inputs[1].node for each in switches if each.inputs[1].node.controls]
        node.wait_for(each for each in awaited if each not in inside)
        made.nodes.append(node)
        for merge, output in zip(merges, node.outputs, strict=True):
            if merge.outputs[1] in read:
                raise MalformedError(merge, "is asked which input it took, which is not supported")
            become_copy(merge, output)


def _outer(value: Value) -> Value:
    return value.node.inputs[0] if value.node.op in SWITCHES else value


def _is_free_to_copy(node: Node) -> bool:
    """Whether the node is a constant or a pivot, which each branch can have its own copy of.

    Optimizers share these between branches that have nothing else in common.
    """
    if node.op == "Const":
        return all(map(_is_free_to_copy, node.controls))
    return node.op == "Identity" and node.inputs[0].node.op in SWITCHES and not node.controls
