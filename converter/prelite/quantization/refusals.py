"""The errors for a file that must have no floats, and cannot do without them."""

from prelite.quantization.layers import layers_of
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ops.tfl import named
from prelite_passes.quantization.loop_conditions import condition_floats

_WITHOUT_ARITHMETIC = named("assign_variable dequantize if quantize read_variable while")
"""These ops pass floats on without computing on them, so `--keep-float none` allows them."""
_HINT = "rewrite the model, or leave out --keep-float none"


def refuse_float_conditions(module: Module) -> None:
    """Raise if a loop's condition depends on floats.

    This check needs no run, so it comes before calibration.
    """
    if loops := condition_floats(module).loops:
        layer = next(name for name, nodes in layers_of(module).items() if loops[0] in nodes)
        raise PreliteError(
            f"the condition of the loop '{layer}' depends on floats, and in integers "
            "the loop might never end",
            hint="count the loop's steps in an integer, or leave out --keep-float none",
        )


def refuse_float_ops(module: Module, mode: str | None) -> None:
    """Raise if ops are left in float. The error names each kind, with its first layer."""
    found: dict[str, str] = {}
    for layer, nodes in layers_of(module).items():
        for node in nodes:
            has_floats = any(map(tensors.is_float, (*node.inputs, *tensors.outputs_of(node))))
            if has_floats and node.op not in _WITHOUT_ARITHMETIC:
                found.setdefault(opcodes.operator_name(node), layer)
    if found:
        listed = ", ".join(f"{op} in '{layer}'" for op, layer in sorted(found.items()))
        raise PreliteError(f"these ops have no {mode} kernel: {listed}", hint=_HINT)
