"""Suggesting the `--feed` or `--fetch` flags that cut off what cannot run on a device."""

import shlex
from collections.abc import Collection, Iterable

from prelite.driver.preparation import PreparedSavedModel
from prelite.formats.graphdef.writer import short_name
from prelite.formats.mlir.to_graph import DEFAULT_SIGNATURE
from prelite.formats.saved_model.cutting import Places
from prelite_passes.analysis.flow import invocations
from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType, Function, Module, Node, Signature, Value, walk
from prelite_passes.ir.opcodes import CONTROL_FLOW, IDENTITIES
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import RESOURCE, STRING, VARIANT

_WEIGHTED_OPS = ("Conv", "DepthwiseConv", "MatMul", "BatchMatMul", "Einsum", "ResourceGather")
"""How the names of the ops begin that make a layer with weights."""


def with_cut(
    error: PreliteError, prepared: PreparedSavedModel, ops: Collection[str], *, has_layers: bool
) -> PreliteError:
    """Add a hint to the error if these ops stand before all the model's weights, or after them.

    With no ops, what reads the inputs of text is taken to be at fault. A GraphDef is cut only at
    nodes, so for it `has_layers` is false.
    """
    if prepared.source.inlined is None:
        return error
    _, module = prepared.source.inlined()
    for name in sorted(module.signatures, key=lambda name: name != DEFAULT_SIGNATURE):
        if flags := _Cuts(module, module.signatures[name], ops, has_layers).flags():
            if name != DEFAULT_SIGNATURE and len(prepared.signatures) > 1:
                flags += ["--signature", name]
            hint = f"do that part in the app, and cut it off with {shlex.join(flags)}"
            error.hint = ", or ".join(filter(None, [hint, error.hint]))
            break
    return error


class _Cuts:
    """The cuts of one signature that remove every op that is refused, and no weights."""

    def __init__(
        self, module: Module, signature: Signature, ops: Collection[str], has_layers: bool
    ) -> None:
        self._signature, self._has_layers = signature, has_layers
        self._places = places = Places(module, signature)
        self._computed = [n for n in places.nodes if not places.varying.isdisjoint(n.inputs)]
        held = {node: list(_with_inner_nodes(module, node)) for node in places.nodes}
        self._refused = {node for node in held if any(each.op in ops for each in held[node])}
        if not ops:
            texts = {value for value in signature.inputs.values() if value.type.dtype == STRING}
            self._refused = {node for node in self._computed if texts.intersection(node.inputs)}
        self._weighted = {n for n in self._computed if any(map(self._has_weights, held[n]))}

    def flags(self) -> list[str]:
        if not self._refused:
            return []
        feeds = (self._has_layers and self._feeds(by_layer=True)) or self._feeds(by_layer=False)
        flag = "--feed" if feeds else "--fetch"
        return [word for name in feeds or self._fetches() for word in (flag, name)]

    def _has_weights(self, node: Node) -> bool:
        if node.op in ("Gather", "GatherV2"):
            table = node.inputs[0]
            return table not in self._places.varying and _is_floating(table)
        return node.op.startswith(_WEIGHTED_OPS)

    def _feeds(self, *, by_layer: bool) -> list[str]:
        """The cut moves on until it is behind all text and handles, and behind whole layers."""
        places, inputs = self._places, set(self._signature.inputs.values())
        front, layers = set(self._refused), dict[str, None]()
        while True:
            for node in (n for n in self._computed if n in front and by_layer):
                around = places.layers_around(node).items()
                if found := next((e for e in around if self._weighted.isdisjoint(e[1])), None):
                    layers[found[0]] = None
                    front.update(found[1])
            before = ancestors(front, lambda node: (value.node for value in node.inputs))
            values = places.leaving(before)
            opaque = set(filter(_is_opaque, values))
            readers = {n for n in self._computed if not opaque.isdisjoint(n.inputs)} - before
            if not readers:
                break
            front |= readers
        given = {name: set(places.find(name, "feed").values()) for name in layers}
        whole = {name: each for name, each in given.items() if each <= set(values)}
        rest = [v for v in values if v not in inputs.union(*whole.values())]
        if opaque or not self._is_useful(self._needed(self._signature.outputs.values(), values)):
            return []
        return [*whole, *map(self._name, rest)]

    def _fetches(self) -> list[str]:
        after = set(self._refused)
        for node in self._computed:
            if any(value.node in after for value in node.inputs):
                after.add(node)
        outputs = self._signature.outputs
        values = self._places.leaving(node for node in self._places.nodes if node not in after)
        if not self._weighted or any(map(_is_opaque, values)):
            return []
        names = {value: name for name, value in outputs.items()}
        is_useful = self._is_useful(self._needed(values, ()))
        return [names.get(value) or self._name(value) for value in values] if is_useful else []

    def _needed(self, outputs: Iterable[Value], fed: Collection[Value]) -> set[Node]:
        cut = set(fed)
        roots = (value.node for value in outputs if value not in cut)
        return ancestors(roots, lambda node: (v.node for v in node.inputs if v not in cut))

    def _is_useful(self, kept: set[Node]) -> bool:
        computes = any(node in kept and node.op not in IDENTITIES for node in self._computed)
        return computes and kept >= self._weighted and kept.isdisjoint(self._refused)

    def _name(self, value: Value) -> str:
        """In the source, the result of a loop or a dataset may have only the name of its copy."""
        readers = [node for node in self._computed if value in node.inputs]
        is_copied = value.node.op == "IteratorGetNext" or value.node.op in CONTROL_FLOW
        if is_copied and [node.op for node in readers] == ["Identity"]:
            value = readers[0].output
        return self._places.name_of(value) if self._has_layers else short_name(value)


def _with_inner_nodes(module: Module, node: Node) -> Iterable[Node]:
    """The node, and those of the loop or the branches that it runs."""
    found, seen = [node], set[Function]()
    for each in found:
        functions = {inner.function for inner in invocations(module, each) or ()} - seen
        seen |= functions
        found += [inner for function in functions for inner in walk(function)]
    return found


def _is_opaque(value: Value) -> bool:
    """Whether an app has no use for it as a port."""
    return value.type.dtype in (STRING, RESOURCE, VARIANT)


def _is_floating(value: Value) -> bool:
    return isinstance(value.type.dtype, DType) and value.type.dtype.is_floating
