"""Giving the inputs and outputs of a SavedModel other types, with casts inside it."""

from collections.abc import Collection

from prelite.formats.saved_model.serving import declare, keep_for_serving
from prelite_passes.ir import Attributes, DType, Module, Node, Rewriter, ShapeAttr, Type, Value
from prelite_passes.ir.types import FLOAT32

_BFLOAT16 = DType.named("bfloat16")


def retype_ports(
    module: Module, dtype: DType, inputs: Collection[Value], outputs: Collection[Value]
) -> None:
    nodes, taken, given = module.graph.body.nodes, {}, {}
    with Rewriter(module, module.graph) as rewriter:
        for old in outputs:
            name = rewriter.names.fresh(f"{old.node.name}_as_{dtype}")
            given[old] = Node("Cast", name, [old], [Type(dtype, old.type.shape)]).output
            nodes.append(given[old].node)
        for old in inputs:
            shape, name = old.type.shape, rewriter.names.fresh(f"{old.node.name}_{dtype}")
            attrs = Attributes({"shape": ShapeAttr(shape)})
            taken[old] = Node("Placeholder", name, (), [Type(dtype, shape)], attrs).output
            cast = Node("Cast", rewriter.names.fresh(f"{name}/Cast"), [taken[old]], [old.type])
            nodes += [taken[old].node, cast]
            rewriter.redirect(old, cast.output)
        for each in module.signatures.values():
            each.inputs.update({k: taken.get(v, v) for k, v in each.inputs.items()})
            each.outputs.update(
                {k: given.get(v, rewriter.current(v)) for k, v in each.outputs.items()}
            )
    for name in module.signatures:
        declare(module, name)


def widen_bfloat16_ports(module: Module) -> list[str]:
    """Make the bfloat16 ports float32, and return their names.

    LiteRT cannot hand bfloat16 to an app.
    """
    signatures = module.signatures.values()
    inputs = {v: k for s in signatures for k, v in s.inputs.items() if v.type.dtype == _BFLOAT16}
    outputs = {v: k for s in signatures for k, v in s.outputs.items() if v.type.dtype == _BFLOAT16}
    if inputs or outputs:
        retype_ports(module, FLOAT32, inputs, outputs)
        keep_for_serving(module, list(module.signatures))
    return sorted({*inputs.values(), *outputs.values()})
