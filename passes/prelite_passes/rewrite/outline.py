"""Turning control flow with regions into control flow with functions."""

from collections.abc import Sequence
from dataclasses import dataclass

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Block, Function, FunctionRef, Module, Node, Result, Value, walk
from prelite_passes.ir.clone import Cloner
from prelite_passes.ir.graph import argument
from prelite_passes.ir.opcodes import REGION_CONTROL_FLOW
from prelite_passes.ir.traversal import nested_blocks, operands
from prelite_passes.pipeline import Context, Pass


@dataclass(frozen=True)
class OutlineRegions(Pass):
    """Turn IfRegion, CaseRegion and WhileRegion into If, Case and While."""

    name = "outline-regions"

    def run(self, module: Module, context: Context) -> None:
        context.remarks.count("regions outlined", outline_regions(module))


def outline_regions(module: Module) -> int:
    count = 0
    for function in module.all_functions():
        for node in reversed(walk(function)):  # The innermost regions go first.
            if node.op in REGION_CONTROL_FLOW:
                _outline(module, function, node)
                count += 1
    return count


def _outline(module: Module, function: Function, node: Node) -> None:
    if any(len(region) != 1 for region in node.regions):
        raise PreliteError(f"each region of {node.op} must be one block", function.where(node))
    blocks = [region[0] for region in node.regions]
    inner = list(nested_blocks(blocks))
    defined = {n for block in inner for n in (*block.nodes, *(v.node for v in block.arguments))}
    used = operands(node)[len(node.inputs) :]
    captured = list(dict.fromkeys(value for value in used if value.node not in defined))
    kind = node.op.removesuffix("Region")

    def outlined(block: Block, role: str, results: Sequence[Value]) -> FunctionRef:
        name = module.functions.fresh_name(f"{function.name or 'graph'}_{kind.lower()}_{role}")
        return FunctionRef(module.functions.add(_function(name, block, captured, results)).name)

    attrs = node.attrs.without("is_stateless", "_then_func_name", "_else_func_name")
    if kind == "While":
        condition, body = blocks
        if condition.results[1:] not in ([], condition.arguments):
            raise PreliteError("a loop's condition changes its values", function.where(node))
        attrs["cond"] = outlined(condition, "cond", condition.results[:1])
        attrs["body"] = outlined(body, "body", [*body.results, *captured])
        node.outputs += [Value(node, len(node.outputs) + i, v.type) for i, v in enumerate(captured)]
    elif kind == "If":
        for block, role in zip(blocks, ("then", "else"), strict=True):
            attrs[f"{role}_branch"] = outlined(block, role, block.results)
    else:
        attrs["branches"] = tuple(outlined(b, str(i), b.results) for i, b in enumerate(blocks))
    node.op = f"Stateless{kind}" if node.attrs.get("is_stateless") else kind
    node.inputs += captured
    node.attrs, node.regions, node.origin = attrs, (), None


def _function(name: str, block: Block, captured: list[Value], results: Sequence[Value]) -> Function:
    outer = [*block.arguments, *captured]
    arguments = [argument(f"arg{position}", value.type) for position, value in enumerate(outer)]
    cloner = Cloner(dict(zip(outer, arguments, strict=True)))
    nodes = cloner.clone_nodes(block.nodes)
    values = [cloner.values[value] for value in results]
    declared = [Result(f"result{position}", value.type) for position, value in enumerate(values)]
    return Function(name, [Block(arguments, nodes, values, ordered=block.ordered)], declared)
