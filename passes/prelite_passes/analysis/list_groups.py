"""The values that are one and the same TensorList, as it passes through ops and functions."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import reduce

from prelite_passes.analysis.flow import invocations, live_nodes
from prelite_passes.analysis.inference import Analysis
from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.ir import DType, Function, Node, Shape, Value
from prelite_passes.ir.opcodes import IDENTITIES, WHILES
from prelite_passes.ir.types import VARIANT
from prelite_passes.ops.facts import Dims, Joiner, refined, shape_of
from prelite_passes.ops.lists import declared_dims

CREATORS = ("TensorListReserve", "EmptyTensorList", "TensorListFromTensor", "TensorListScatterV2")
WRITERS = ("TensorListSetItem", "TensorListPushBack", "TensorListScatterIntoExistingList")
CONCATS = ("TensorListConcat", "TensorListConcatV2")
READERS = ("TensorListGetItem", "TensorListStack", "TensorListGather", *CONCATS)


@dataclass
class ListGroup:
    values: list[tuple[Function, Value]] = field(default_factory=list)
    nodes: list[tuple[Function, Node]] = field(default_factory=list)
    """The nodes that make or read the list, other than those that only hand it on."""
    carriers: list[Node] = field(default_factory=list)
    """The nodes that only hand the list on: calls, branches, loops and identities."""
    escapes: bool = False
    """Whether the list is seen outside the module, or by a function that others call too."""

    def item_dtype(self) -> DType | None:
        for _, node in self.nodes:
            items = node.outputs if node.op in READERS else ()
            items = node.inputs[-1:] if node.op in WRITERS else items
            items = node.inputs[-2:] if node.op == WRITERS[2] else items
            for value in node.inputs[:1] if node.op in CREATORS[2:] else items:
                if isinstance(value.type.dtype, DType):
                    return value.type.dtype
        return None

    def item_dims(self, analysis: Analysis) -> Dims:
        """What the written items have in common, and what the model declares of them.

        A GraphDef often declares their shape only on the op that stacks or concatenates them.
        """
        known = [items for _, value in self.values if (items := analysis[value].items)]
        if len(known) != len(self.values):
            return None
        dims = [items.dims for items in known if items.written] or [known[0].dims]
        declared = (_declared_item_shape(node, analysis) for _, node in self.nodes)
        return reduce(refined, declared, reduce(Joiner().join_dims, dims))


def _declared_item_shape(node: Node, analysis: Analysis) -> Shape:
    """What an op that reads the whole list says of each item."""
    if node.op == "TensorListStack":
        return (shape := analysis[node.output].shape) and shape[1:]
    if node.op == "TensorListConcatV2":
        return shape_of(declared_dims(analysis[node.inputs[1]]))
    return None


def list_groups(analysis: Analysis) -> list[ListGroup]:
    module = analysis.module
    links: defaultdict[Value, list[Value]] = defaultdict(list)
    users: defaultdict[Value, list[tuple[Function, Node]]] = defaultdict(list)
    carriers: defaultdict[Value, list[Node]] = defaultdict(list)
    owners: dict[Value, Function] = {}
    escaping = {*module.feeds, *(v for s in module.signatures.values() for v in s.outputs.values())}
    for end in module.fetches:
        escaping.update([end] if isinstance(end, Value) else end.outputs)

    def link(first: list[Value], second: list[Value]) -> None:
        for a, b in zip(first, second, strict=False):
            if a.type.dtype == VARIANT:
                links[a].append(b)
                links[b].append(a)

    for function in analysis.functions:
        if function.name not in analysis.owned or function.public or is_guarded(function):
            escaping.update(function.arguments, function.body.results)
        owners |= {value: function for value in function.arguments if value.type.dtype == VARIANT}
        for node in live_nodes(module, function):
            owners |= {value: function for value in node.outputs if value.type.dtype == VARIANT}
            if (inner := invocations(module, node)) or node.op in IDENTITIES:
                for value in (v for v in (*node.inputs, *node.outputs) if v.type.dtype == VARIANT):
                    carriers[value].append(node)
            if inner:
                for each in inner:
                    link(each.operands, each.function.arguments)
                    link(each.function.body.results if each.gives_outputs else [], node.outputs)
                link(node.inputs if node.op in WHILES else [], node.outputs)
            elif node.op in IDENTITIES:
                link(node.inputs, node.outputs)
            else:
                link(node.inputs[:1] if node.op in WRITERS else [], node.outputs)
                inside = [v for region in node.regions for b in region for v in b.results]
                for value in (*node.inputs, *node.outputs, *inside):
                    if value.type.dtype == VARIANT:
                        users[value].append((function, node))
    groups = []
    unvisited = dict(owners)
    for start in owners:
        if unvisited.pop(start, None) is not None:
            members = [start]
            for value in members:
                members += [v for v in links[value] if unvisited.pop(v, None) is not None]
            nodes = list(dict.fromkeys(user for value in members for user in users[value]))
            values = [(owners[value], value) for value in members]
            passing = list(dict.fromkeys(node for value in members for node in carriers[value]))
            groups.append(ListGroup(values, nodes, passing, not escaping.isdisjoint(members)))
    return groups
