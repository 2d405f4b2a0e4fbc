"""Giving a SavedModel other inputs and outputs, by the names of its layers or nodes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from prelite.formats.graphdef.writer import short_name
from prelite.formats.saved_model.serving import declare, placeholder_for
from prelite_passes.analysis.inference import Analysis
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module, Node, Rewriter, Signature, Value
from prelite_passes.ir.opcodes import VARIABLES
from prelite_passes.ir.traversal import ancestors, in_execution_order
from prelite_passes.pipeline.base import nearest

_CALL_SCOPES = re.compile(r"((Stateful)?PartitionedCall(_\d+)?/)+")
_DATA_SOURCES = "IteratorGetNext", "QueueDequeue"


class Places:
    """The named places of one signature's graph, whose calls have been inlined."""

    def __init__(self, module: Module, signature: Signature) -> None:
        self._module = module
        self._signature = signature
        needed = ancestors(value.node for value in signature.outputs.values())
        self.nodes = [node for node in in_execution_order(module.graph.body) if node in needed]
        self.varying = set(signature.inputs.values())
        """The values that depend on the inputs, or on a dataset or a queue."""
        for node in self.nodes:
            if node.op.startswith(_DATA_SOURCES) or not self.varying.isdisjoint(node.inputs):
                self.varying.update(node.outputs)

    def find(self, name: str, role: str) -> dict[str, Value]:
        """The values that a name stands for, each with a name for its port."""
        ports = self._signature.inputs | self._signature.outputs
        node_name, _, index = name.partition(":")
        if name in ports and name not in self._layers:
            return {name: ports[name]}
        nodes = [node for node in self.nodes if node_name in (node.name, own_name(node))]
        if nodes:
            values = [v for v in nodes[-1].outputs if str(v.index) == (index or "0")]
        else:
            values = self.leaving(self._layers.get(name, ()))
        if not values:
            known = [*self._layers, *map(own_name, self.nodes)]
            message = f"the {role} '{name}' names no layer or node that computes from the inputs"
            raise PreliteError(message, hint=nearest(name, known))
        key = name.removesuffix(":0")
        return {f"{key}_{n}" if n else key: value for n, value in enumerate(values)}

    def leaving(self, nodes: Iterable[Node]) -> list[Value]:
        """What these nodes compute from the inputs for the others. A mask comes last."""
        inside = set(nodes)
        read = [value for node in self.nodes if node not in inside for value in node.inputs]
        found = dict.fromkeys([*read, *self._signature.outputs.values()])
        values = [value for value in found if value.node in inside and value in self.varying]
        return sorted(values, key=lambda value: str(value.type.dtype) == "bool")

    def layers_around(self, node: Node) -> dict[str, list[Node]]:
        """The layers that hold the node, with their nodes. The outermost comes first."""
        return {scope: self._layers[scope] for scope in self._scopes(node)[1:]}

    def name_of(self, value: Value) -> str:
        """The shortest name under which `find` gives the value."""
        full = short_name(value)
        short = without_calls(full)
        return short if list(self.find(short, "feed").values()) == [value] else full

    @cached_property
    def _layers(self) -> dict[str, list[Node]]:
        layers = defaultdict(list)
        for node in self.nodes:
            scopes = self._scopes(node)
            for name in {*scopes, *("/".join(scopes[: n + 1]) for n in range(len(scopes)))}:
                layers[name].append(node)
        return dict(layers)

    def _scopes(self, node: Node) -> list[str]:
        scopes = own_name(node).split("/")[:-1]
        return [_unnumbered(scope) for scope in scopes] if self._is_numbered else scopes

    @cached_property
    def _is_numbered(self) -> bool:
        """Whether the scopes add a number to the layers' names.

        Some versions of Keras 3 run the layer `dense` in the scope `dense_1`.
        """
        handles = (node for node in self.nodes if node.op in VARIABLES)
        owners = {
            part for n in handles for part in (n.attrs.get("debug_name") or n.name).split("/")
        }
        computing = (node for node in self.nodes if not self.varying.isdisjoint(node.outputs))
        scopes = {scope for node in computing for scope in own_name(node).split("/")[:-1]}
        return len(owners & set(map(_unnumbered, scopes))) > len(owners & scopes)


def own_name(node: Node) -> str:
    return without_calls(node.name)


def without_calls(name: str) -> str:
    """A node's name without the calls that it was inlined from."""
    return _CALL_SCOPES.sub("", name)


def _unnumbered(scope: str) -> str:
    return re.sub(r"_\d+$", "", scope)


def cut(analysis: Analysis, name: str, feeds: Sequence[str], fetches: Sequence[str]) -> None:
    """Give the signature `name` these feeds as inputs and these fetches as outputs.

    An input that the outputs no longer need is dropped.
    """
    module = analysis.module
    signature = module.signatures[name]
    places = Places(module, signature)
    fed = {key: value for each in feeds for key, value in places.find(each, "feed").items()}
    fetched = {key: value for each in fetches for key, value in places.find(each, "fetch").items()}
    with Rewriter(module, module.graph) as rewriter:
        for key, value in fed.items():
            if value not in signature.inputs.values():
                fed[key] = placeholder_for(value, analysis[value].shape, module, rewriter)
        outputs = {key: rewriter.current(v) for key, v in (fetched or signature.outputs).items()}
    _forget_order_after_inputs(module, set(signature.inputs.values()), outputs.values())
    needed = ancestors(value.node for value in outputs.values())
    if idle := [key for key in feeds if key in fed and fed[key].node not in needed]:
        raise PreliteError(f"no output depends on the feed '{idle[0]}'")
    inputs = {key: v for key, v in (fed | signature.inputs | fed).items() if v.node in needed}
    for value in outputs.values():
        value.type = value.type.with_shape(value.type.shape or analysis[value].shape)
    module.signatures[name] = Signature(inputs, outputs)
    declare(module, name)


def _forget_order_after_inputs(
    module: Module, inputs: set[Value], outputs: Iterable[Value]
) -> None:
    """Drop the control edges that come from the part that was cut off.

    They would keep that part, and so the old input.
    """
    needed = ancestors(
        (value.node for value in outputs), lambda node: (v.node for v in node.inputs)
    )
    cut_off = {value.node for value in inputs} - needed
    for node in in_execution_order(module.graph.body):
        if node not in needed and not cut_off.isdisjoint(value.node for value in node.inputs):
            cut_off.add(node)
        node.controls = [each for each in node.controls if each not in cut_off]
