"""Finding signatures that compute the same thing, whatever their nodes are named."""

import hashlib
from functools import cache
from typing import Any

from prelite_passes.ir import Block, FunctionRef, Module, Node, Signature, Tensor, Value
from prelite_passes.ir.calls import CallGraph
from prelite_passes.ir.traversal import ancestors, in_execution_order

_COSMETIC = ("_output_shapes", "_user_specified_name", "_construction_context", "config_proto")


def equal_signatures(module: Module) -> dict[str, str]:
    """Map each signature that repeats another to that other's name."""
    if len(module.signatures) < 2:
        return {}
    digests = _Digests(module)
    first: dict[bytes, str] = {}
    # The converter's default signature is the one that keeps its subgraph.
    names = sorted(module.signatures, key=lambda name: name != "serving_default")
    originals = {
        name: first.setdefault(digests.of_signature(module.signatures[name]), name)
        for name in names
    }
    return {name: original for name, original in originals.items() if name != original}


def _digest(*parts: Any) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


class _Digests:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._graph = CallGraph(module)
        self._of_tensor = cache(self._tensor)
        self._functions: dict[str, bytes] = {}
        for name in filter(None, self._graph.bottom_up):
            self._functions[name] = self._function(name)

    def of_signature(self, signature: Signature) -> bytes:
        known = {
            value.node: _digest(name, value.index, value.type)
            for name, value in signature.inputs.items()
        }
        known |= {
            node: _digest(node.name)
            for node in self._module.graph.body.nodes
            if not node.inputs and node.op != "Const" and node not in known
        }
        needed = ancestors(value.node for value in signature.outputs.values())
        self._fill(known, Block(nodes=[n for n in self._module.graph.body.nodes if n in needed]))
        outputs = {name: _value(known, value) for name, value in signature.outputs.items()}
        return _digest([known[value.node] for value in signature.inputs.values()], outputs)

    def _function(self, name: str) -> bytes:
        function = self._module.functions[name]
        if name in self._graph.recursive or len(function.blocks) != 1 or function.is_declaration:
            return _digest(name)
        body = function.body
        known = {value.node: _digest(i, value.type) for i, value in enumerate(body.arguments)}
        self._fill(known, body)
        results = [_value(known, value) for value in body.results]
        return _digest(self._attrs(function.attrs), results, sorted(known.values()))

    def _fill(self, known: dict[Node, bytes], block: Block) -> None:
        for node in in_execution_order(block):
            if node not in known:
                known[node] = _digest(
                    node.op,
                    id(node) if node.regions else None,
                    self._attrs(node.attrs),
                    [_value(known, value) for value in node.inputs],
                    sorted(known.get(each, each.name.encode()) for each in node.controls),
                )

    def _attrs(self, attrs: Any) -> list[Any]:
        return [(key, self._attr(attrs[key])) for key in attrs if key not in _COSMETIC]

    def _attr(self, value: Any) -> Any:
        if isinstance(value, FunctionRef):
            return self._functions.get(value.name, value.name), self._attrs(value.attrs)
        if isinstance(value, Tensor):
            return self._of_tensor(value)
        return [self._attr(each) for each in value] if isinstance(value, tuple) else value

    def _tensor(self, tensor: Tensor) -> Any:
        if (array := tensor.array) is None:
            return id(tensor)
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        return tensor.dtype, array.shape, hashlib.sha256(content).digest()


def _value(known: dict[Node, bytes], value: Value) -> tuple[Any, ...]:
    return known.get(value.node, value.node.name), value.index, value.port
