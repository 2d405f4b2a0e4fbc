"""Giving a layer's weights one scale, where the runtime has no kernel for one in each channel."""

from collections.abc import Iterable

from prelite_passes.ir import Node
from prelite_passes.ir.tfl import tensors
from prelite_passes.quantization.encoding import trained_scales, weight_scales
from prelite_passes.quantization.ranges import ONE_SCALE
from prelite_passes.targets import RuntimeTable
from prelite_passes.targets.cmsis_nn import has_channel_scales_or_int32_bias


def prefer_one_scale(nodes: Iterable[Node], dtype: str, runtime: RuntimeTable) -> None:
    """Mark the dense layers that need a single scale, if no channel loses more than a bit by it.

    `legalize` rewrites the others.
    """
    for node in nodes:
        if node.op != "tfl.fully_connected":
            continue
        weights = tensors.float_array(node.inputs[1])
        is_taken = runtime.takes(node.op, f"quantized {dtype}", has_channel_scales_or_int32_bias)
        if not is_taken and weights is not None and trained_scales(weights, 0) is None:
            scales = weight_scales(weights, 0)
            if scales.max() <= 2 * scales.min():
                node.attrs[ONE_SCALE] = True
