"""This module restores dilated convolutions, so that the convolution rule can stream them.

TensorFlow writes one as SpaceToBatchND, an ordinary convolution and BatchToSpaceND.
"""

from prelite_passes.ir import Module, Node, Rewriter, Type
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr
from prelite_passes.streaming.dependence import NotStreamableError
from prelite_passes.streaming.sizes import Sizes

_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")


def restore_dilations(module: Module, sizes: Sizes) -> bool:
    """Replace each such chain with a dilated convolution, and return whether there was any."""
    chains = filter(None, map(_chain, module.graph.body.nodes))
    found = [
        (chain, amounts) for chain in chains if (amounts := _dilations_and_padding(chain, sizes))
    ]
    with Rewriter(module, module.graph) as rewriter:
        for chain, (block, padding) in found:
            b = Builder.before(chain[-1], rewriter, sizes.general_facts)
            rewriter.replace(
                chain[-1], [_dilated_convolution(chain, block, padding, sizes, b).value]
            )
    return bool(found)


def _chain(last: Node) -> list[Node]:
    """Return the nodes from a SpaceToBatchND to `last`, or none if they are not such a chain.

    A 1-D convolution stands between an ExpandDims and a Squeeze.
    """
    chain = [last]
    while last.op == "BatchToSpaceND" and len(chain) < 5 and chain[0].inputs:
        chain.insert(0, chain[0].inputs[0].node)
        ops = ["Conv2D" if each.op in _CONVOLUTIONS else each.op for each in chain[1:-1]]
        if chain[0].op == "SpaceToBatchND":
            return chain if ops in (["Conv2D"], ["ExpandDims", "Conv2D", "Squeeze"]) else []
    return []


def _dilations_and_padding(
    chain: list[Node], sizes: Sizes
) -> tuple[list[int], list[list[int]]] | None:
    """Return the chain's dilations and padding, or None if it is not a dilated convolution.

    The padding excludes what only rounds the length up to a multiple of the dilation.
    """
    first, middle, last = chain[0], chain[len(chain) // 2], chain[-1]
    try:
        block, padding, output_block, crops = map(
            sizes.listed, (*first.inputs[1:], *last.inputs[1:])
        )
    except NotStreamableError:
        return None
    is_plain = middle.attrs["padding"] == "VALID" and set(middle.attrs["strides"]) == {1}
    is_plain &= set(middle.attrs.get("dilations") or [1]) == {1}
    is_plain &= middle.attrs.get("data_format", "NHWC") == "NHWC"
    if not (is_plain and block and padding and crops and block == output_block):
        return None
    if len(block) != (1 if len(chain) == 5 else 2):
        return None
    net = [added - removed for added, removed in zip(padding, crops, strict=True)]
    if not all(isinstance(each, int) for each in (*block, *net)) or min(net) < 0:
        return None
    return block, [net[at : at + 2] for at in range(0, len(net), 2)]


def _dilated_convolution(
    chain: list[Node], block: list[int], padding: list[list[int]], sizes: Sizes, b: Builder
) -> Expr:
    value = b.wrap(chain[0].inputs[0])
    if any(map(any, padding)):
        value = b.op("Pad", value, [[0, 0], *padding, [0, 0]])
    dilations = [1, *block, 1]
    for node in chain[1:-1]:
        attrs = dict(node.attrs.without("_output_shapes"))
        if node.op == "ExpandDims":
            dilations.insert(sizes.axes(node.inputs[1], 4)[0], 1)
        elif node.op in _CONVOLUTIONS:
            attrs["dilations"] = tuple(dilations)
        (value,) = b.unchecked(node.op, [value, *node.inputs[1:]], [Type(value.dtype)], **attrs)
    return value
