"""Writes to a part of a variable, and the steps of optimizers."""

from typing import Any

from prelite_passes.ir.types import FLOAT32, INT32, INT64
from prelite_passes.lowering.scatter import slice_masks
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    fixed,
    integers,
    lowers,
)

_WEIGHTS, _GRAD = fixed(4, 3, variable=True), fixed(4, 3)
_SQUARES = fixed(4, 3, low=0.1, variable=True)
_CLOSE: dict[str, Any] = {"absolute": 1e-6}
_SCATTERS = "Update", "Add", "Sub", "Max", "Min"


def _read(b: Builder, handle: Expr, like: Expr) -> Expr:
    return b.op("ReadVariableOp", handle, dtype=like.dtype)


def _write(b: Builder, *pairs: tuple[Expr, Expr]) -> list[Expr]:
    for handle, value in pairs:
        b.results("AssignVariableOp", handle, value)
    return []


@lowers(
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    because="the converter would compute in the variable's type, which TFLite cannot",
    needs="a type other than float32, int32 and int64",
    examples=[],
)
def accumulate(b: Builder, handle: Expr, step: Expr) -> list[Expr] | None:
    if step.dtype in (FLOAT32, INT32, INT64):
        return None
    old = _read(b, handle, step)
    return _write(b, (handle, old + step if "Add" in b.node.op else old - step))


@lowers(
    "ResourceStridedSliceAssign",
    because=LACKING,
    examples=[
        example(
            _WEIGHTS, integers(1, high=4, batched=False), [0], [1], fixed(3), shrink_axis_mask=1
        )
    ],
)
def assign_slice(
    b: Builder, handle: Expr, begin: Expr, end: Expr, strides: Expr, value: Expr
) -> list[Expr]:
    old = _read(b, handle, value)
    new = b.op("TensorStridedSliceUpdate", old, begin, end, strides, value, **slice_masks(b))
    return _write(b, (handle, new))


@lowers(
    *(f"ResourceScatter{nd}{kind}" for nd in ("", "Nd") for kind in _SCATTERS),
    because=LACKING,
    examples=[
        *(
            example(_WEIGHTS, [3, 0], fixed(2, 3), op=f"ResourceScatter{kind}")
            for kind in _SCATTERS
        ),
        example(
            _WEIGHTS,
            integers(5, 2, high=3, batched=False),
            fixed(5),
            op="ResourceScatterNdAdd",
            **_CLOSE,
        ),
    ],
)
def scatter_into(b: Builder, handle: Expr, indices: Expr, updates: Expr) -> list[Expr]:
    old, kind = _read(b, handle, updates), b.node.op.removeprefix("ResourceScatter")
    if not kind.startswith("Nd"):
        updates = (
            updates if updates.rank else b.broadcast_to(updates, [*indices.sizes, *old.sizes[1:]])
        )
        indices = b.expand(indices, -1)
    return _write(
        b, (handle, b.op(f"TensorScatter{kind.removeprefix('Nd')}", old, indices, updates))
    )


@lowers(
    "ResourceApplyGradientDescent",
    because=LACKING,
    examples=[example(_WEIGHTS, 0.1, _GRAD, **_CLOSE)],
)
def gradient_descent(b: Builder, weights: Expr, rate: Expr, grad: Expr) -> list[Expr]:
    return _write(b, (weights, _read(b, weights, grad) - rate * grad))


@lowers(
    "ResourceApplyMomentum",
    "ResourceApplyKerasMomentum",
    because=LACKING,
    examples=[
        example(_WEIGHTS, _WEIGHTS, 0.1, _GRAD, 0.9, use_nesterov=each, **_CLOSE)
        for each in (False, True)
    ],
)
def with_momentum(
    b: Builder,
    weights: Expr,
    velocity_handle: Expr,
    rate: Expr,
    grad: Expr,
    momentum: Expr,
    *,
    use_nesterov: bool,
) -> list[Expr]:
    is_keras = "Keras" in b.node.op  # Keras includes the learning rate in the velocity.
    increment = -rate * grad if is_keras else grad
    velocity = _read(b, velocity_handle, grad) * momentum + increment
    step = velocity * momentum + increment if use_nesterov else velocity
    return _write(
        b,
        (velocity_handle, velocity),
        (weights, _read(b, weights, grad) + (step if is_keras else -rate * step)),
    )


@lowers(
    "ResourceApplyAdam",
    because=LACKING,
    examples=[
        example(
            _WEIGHTS,
            _WEIGHTS,
            _SQUARES,
            0.8,
            0.9,
            0.1,
            0.9,
            0.99,
            1e-7,
            _GRAD,
            use_nesterov=each,
            **_CLOSE,
        )
        for each in (False, True)
    ],
)
def adam(
    b: Builder,
    weights: Expr,
    mean_handle: Expr,
    square_handle: Expr,
    *operands: Expr,
    use_nesterov: bool,
) -> list[Expr]:
    beta1_power, beta2_power, rate, beta1, beta2, epsilon, grad = operands
    mean, square = _read(b, mean_handle, grad), _read(b, square_handle, grad)
    mean, square = (
        mean + (grad - mean) * (1.0 - beta1),
        square + (b.square(grad) - square) * (1.0 - beta2),
    )
    step = mean * beta1 + (1.0 - beta1) * grad if use_nesterov else mean
    step = (
        step * (rate * b.sqrt(1.0 - beta2_power) / (1.0 - beta1_power)) / (b.sqrt(square) + epsilon)
    )
    return _write(
        b, (mean_handle, mean), (square_handle, square), (weights, _read(b, weights, grad) - step)
    )
