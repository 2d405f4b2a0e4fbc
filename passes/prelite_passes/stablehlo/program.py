"""A StableHLO module as one block, with its calls inlined and its unused ops dropped."""

from collections.abc import Collection, Hashable, Sequence

from prelite_passes.ir import Block, Module, Node, Tensor, Value
from prelite_passes.ir.graph import argument
from prelite_passes.ir.traversal import operands
from prelite_passes.rewrite.rule import require

MAX_OPS = 1_000_000
"""The limit on ops after inlining, which can double their number at each level of calls."""
MAX_DEPTH = 64
"""The limit on how deeply calls and regions may be nested."""

_CALLEE_KEYS = {"stablehlo.call": "callee", "stablehlo.composite": "decomposition"}
_NAME_KEYS = {"stablehlo.custom_call": "call_target_name", "stablehlo.composite": "name"}
_COPIES = ("optimization_barrier", "Sharding")
_COMMUTATIVE = ("add", "and", "maximum", "minimum", "multiply", "or")


def name_of(node: Node) -> str:
    """The op without its dialect. A custom call or a composite goes by the name that it states."""
    name = node.attrs[_NAME_KEYS[node.op]] if node.op in _NAME_KEYS else node.op
    return str(name).removeprefix("stablehlo.")


def integers_of(node: Node, key: str) -> list[int]:
    """Return a list attribute, or an empty list if this version of the op lacks it."""
    tensor = node.attrs.get(key)
    return [] if tensor is None else [int(each) for each in tensor.array.flat]


def region_of(node: Node, index: int = 0) -> Block:
    return node.regions[index][0]


def main_block(module: Module, known: Collection[str]) -> Block:
    """Return the body of `main`, with its calls inlined and its unused ops dropped.

    A composite becomes its decomposition, unless its name is in `known`. The functions that a
    custom call names become its regions.
    """
    inliner = _Inliner(module, known)
    block = inliner.block(inliner.body_of("main"), {}, 0)
    _drop_unused(block)
    return block


class _Inliner:
    def __init__(self, module: Module, known: Collection[str]) -> None:
        self._module = module
        self._known = known
        self._count = 0

    def body_of(self, name: str) -> Block:
        require(name in self._module.functions, f"its StableHLO has no function {name!r}")
        return self._module.functions[name].body

    def block(self, block: Block, copies: dict[Value, Value], depth: int) -> Block:
        copy = Block([argument("", value.type) for value in block.arguments], ordered=True)
        copy.results = self._splice(block, copy.arguments, copies, copy.nodes, depth)
        return copy

    def _splice(
        self,
        block: Block,
        arguments: Sequence[Value],
        copies: dict[Value, Value],
        nodes: list[Node],
        depth: int,
    ) -> list[Value]:
        self._count += len(block.nodes)
        require(self._count <= MAX_OPS, f"its StableHLO has more than {MAX_OPS:,} ops")
        require(depth <= MAX_DEPTH, f"its calls and regions are more than {MAX_DEPTH} deep")
        copies.update(zip(block.arguments, arguments, strict=True))
        for node in block.nodes:
            results, name = [copies[value] for value in node.inputs], name_of(node)
            if name == "return":
                return results
            if node.op in _CALLEE_KEYS and name not in self._known:
                callee = self.body_of(node.attrs[_CALLEE_KEYS[node.op]])
                results = self._splice(callee, results, {}, nodes, depth + 1)
            elif name not in _COPIES:
                types = (value.type for value in node.outputs)
                nodes.append(copy := Node(node.op, "", results, types, node.attrs))
                inner = [region[0] for region in node.regions]
                inner += map(self.body_of, node.attrs.get("called_computations", ()))
                copy.regions = [[self.block(each, copies, depth + 1)] for each in inner]
                results = copy.outputs
            copies.update(zip(node.outputs, results, strict=True))
        return [copies[value] for value in block.results]


def _drop_unused(block: Block) -> bool:
    """Remove the block's unused nodes, and return whether what is left has an effect."""
    needed, kept, has_effect = {value.node for value in block.results}, [], False
    for node in reversed(block.nodes):
        inner = [_drop_unused(region[0]) for region in node.regions]
        if (acts := any(inner) or _has_effect(node)) or node in needed:
            has_effect |= acts
            needed.update(value.node for value in operands(node))
            kept.append(node)
    block.nodes = kept[::-1]
    return has_effect


def _has_effect(node: Node) -> bool:
    """Whether the node has a side effect.

    An assertion on shapes does not count, as it only says which inputs are allowed.
    """
    if any("token" in value.type.spelling for value in node.outputs):
        return True
    return bool(node.attrs.get("has_side_effect")) and name_of(node) != "shape_assertion"


def formula_of(value: Value, leaves: dict[Value, Hashable], depth: int = 0) -> Hashable:
    """How a value follows from the `leaves`, in a form that is equal for equal computations.

    It is for the small regions of a reduction or a sort.
    """
    node, name = value.node, name_of(value.node)
    if value in leaves or not (node.inputs or name == "constant") or depth > MAX_DEPTH:
        return leaves.get(value, value)
    if name == "constant" and isinstance(tensor := node.attrs["value"], Tensor):
        return value if tensor.array is None else (str(tensor.dtype), tensor.array.tobytes())
    parts = [formula_of(each, leaves, depth + 1) for each in node.inputs]
    if name == "compare":
        is_total = node.attrs["compare_type"] == "TOTALORDER"
        name = f"{'total ' * is_total}{node.attrs['comparison_direction']}"
    elif name in ("convert", "bitcast_convert"):
        parts.append(value.type.dtype)
    elif node.attrs or node.regions:
        return value
    leaves[value] = (name, frozenset(parts)) if name in _COMMUTATIVE else (name, *parts)
    return leaves[value]
