"""Grouping a file's ops into layers, by the names of its tensors."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from prelite_passes.ir import Function, Module, Node
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.tfl.signatures import signatures_of

_CALLS = re.compile(r"((Stateful)?PartitionedCall(_\d+)?[/:]?\d*)+")
_UNNAMED = "arith."
"""The converter names a constant after its op if it knows no better name."""
_MOST_OPS_IN_A_LAYER = 12
"""The most ops in a layer. A scope with more is a block of layers."""

_Scope = tuple[str, ...]


def layers_of(module: Module) -> dict[str, list[Node]]:
    """The ops of each layer, by its name. A loop is one layer with all that it runs."""
    loops = {
        inner: (function, node)
        for function in module.functions
        for node in function.body.nodes
        if node.op == opcodes.WHILE
        for inner in opcodes.subgraphs_of(module, node)
    }
    owners = {function: _outermost_loop(function, loops) for function in module.functions}
    paths = {
        node: _path(node, position)
        for function in module.functions
        for position, node in enumerate(opcodes.operators(function))
    }
    own_paths = (paths[n] for f in module.functions if not owners[f] for n in opcodes.operators(f))
    sizes = Counter(path[:depth] for path in own_paths for depth in range(1, len(path) + 1))
    layers: dict[str, list[Node]] = {}
    for function in module.functions:
        for node in opcodes.operators(function):
            layers.setdefault(_layer_name(paths[owners[function] or node], sizes), []).append(node)
    return layers


def _outermost_loop(
    function: Function, loops: Mapping[Function, tuple[Function, Node]]
) -> Node | None:
    loop, passed = None, set()
    while function in loops and function not in passed:
        passed.add(function)
        function, loop = loops[function]
    return loop


def _layer_name(path: _Scope, sizes: Mapping[_Scope, int]) -> str:
    """The outermost scope that is small enough for a layer, without the model's own name."""
    scopes = (path[:depth] for depth in range(2 if len(path) > 2 else 1, len(path) + 1))
    own = next((each for each in scopes if sizes[each] <= _MOST_OPS_IN_A_LAYER), path)
    return "/".join(own[1:] if len(path) > 2 else own)


def _path(node: Node, position: int) -> _Scope:
    """Return the name scopes of an op.

    An output has lost its name to the signature, so then the op's last operand stands in.
    """
    for value in (*node.outputs[:1], *reversed(node.inputs)):
        name = _CALLS.sub("", tensors.name_of(value).partition(";")[0])
        if name and not name.startswith(_UNNAMED):
            is_own = value.node is node or tensors.is_constant(value)
            return (*name.split("/"),) if is_own else (f"after {name}",)
    return (f"op {position}",)


def merged_layers(name: str, nodes: Sequence[Node]) -> list[str]:
    """Return the other layers that the converter has merged into this one, as its ops name them."""
    others = (each for node in nodes for each in node.name.split(";")[1:])
    scopes = ("/".join(_CALLS.sub("", each).split("/")[1:-1]) for each in others)
    found = [name]
    for scope in sorted(set(filter(None, scopes))):
        if not any(f"{scope}/".startswith(f"{e}/") or e.startswith(f"{scope}/") for e in found):
            found.append(scope)
    return found[1:]


def name_last_layers(module: Module, sources: Mapping[str, Mapping[str, str]]) -> None:
    """Name the weights of each output's op after the source's node, if they have no names.

    Older converters leave weights nameless. `sources` has the node behind each output.
    """
    for key, entry in signatures_of(module).items():
        for port, value in entry.outputs.items():
            source = sources.get(key, {}).get(port)
            operands = [each for each in value.node.inputs[1:] if not tensors.is_absent(each)]
            if source and all(each.node.name.startswith(_UNNAMED) for each in operands):
                for number, each in enumerate(operands):
                    each.node.name = f"{source};{number}"
