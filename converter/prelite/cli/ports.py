"""A port as text."""

from prelite.api.inspect import QuantizedTensor, Tensor
from prelite.driver.report import Input


def tensor_text(tensor: Tensor | Input) -> str:
    shape = "of any rank" if tensor.shape is None else str(list(tensor.shape))
    text = f"{tensor.dtype} {shape.replace('None', '?')}"
    if isinstance(tensor, QuantizedTensor):
        text += f", scale {tensor.scale:.9g}, zero point {tensor.zero_point}"
    return text
