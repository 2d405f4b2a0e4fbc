"""`jax.image.resize`, which is a product with a matrix of weights for each axis."""

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.ir.types import FLOAT32
from prelite_passes.rewrite.rules import Expr
from prelite_passes.stablehlo.translator import Translator

_ROUNDING = 1e-6
"""The error allowed in a weight. JAX computes each position in float32, as the resize op does."""


def _bilinear_weights(before: int, after: int) -> Array:
    positions = np.clip((np.arange(after) + 0.5) * before / after - 0.5, 0, before - 1)
    weights: Array = np.maximum(1 - abs(positions - np.arange(before)[:, None]), 0)
    return weights


def as_resize(
    t: Translator, x: Expr, own: str, matrix: Expr, pair: str, result: str
) -> Expr | None:
    """The einsum `own,pair->result` as a bilinear upsampling, if the matrix is that of one."""
    summed = [letter for letter in pair if letter in own]
    if (x.rank, len(pair), len(result), len(summed)) != (4, 2, 4, 1) or x.dtype != FLOAT32:
        return None
    if (moved := x.operands_of("Transpose")) and (order := moved[1].constant) is not None:
        x, own = moved[0], "".join(own[at] for at in np.argsort(order))
    axis, is_flipped = own.index(summed[0]), pair[0] != summed[0]
    before, after = (size or 0 for size in matrix.shape[:: -1 if is_flipped else 1])
    if axis not in (1, 2) or None in x.shape[1:3] or after <= before or matrix.constant is None:
        return None
    weights = matrix.constant.T if is_flipped else matrix.constant
    if not np.allclose(weights, _bilinear_weights(before, after), rtol=0, atol=_ROUNDING * before):
        return None
    sizes = [after if at == axis else x.shape[at] for at in (1, 2)]
    earlier = x.made_by("ResizeBilinear")
    if earlier and earlier.attrs.get("half_pixel_centers"):
        source = x.operands_of("ResizeBilinear")[0]
        x = source if source.shape[axis] == before else x
    y = t.b.op("ResizeBilinear", x, sizes, half_pixel_centers=True)
    y = t.with_sizes(y, [t.sizes(x)[0], None, None, None])
    own = own.replace(summed[0], pair[not is_flipped])
    return t.transposed(y, [own.index(letter) for letter in result])
