"""Folding a constant factor or shift into the weights of the layers next to it."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from prelite_passes.ir import Array, Module, Node, Type, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.tfl.signatures import entry_functions
from prelite_passes.ops.tfl import ACTIVATIONS, activation_of, is_quantized, named
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import (
    Edit,
    Editor,
    copy_of,
    each_node,
    edit_functions,
    elements,
    with_dims,
)
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.axes import LAYERS, RESHAPES
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, require
from prelite_passes.targets import Target

_ARITHMETIC = named("add div mul sub")
_DEPTHWISE = "tfl.depthwise_conv_2d"
_MOST_SWEEPS = 4
"""Each sweep folds one op into a layer. A norm ahead of attention's queries needs all four."""
_MOST_SPREAD = 4
"""How much noisier factors for the input channels may make weights that are later rounded."""
_LARGEST_SHIFT = 4
"""A larger shift centres the data, and without it the layer's sums would cancel."""
_RANGE_IN_FLOAT16 = 2.0**-8, 2.0**12
"""The allowed range of a layer's largest weight. Below it, the smaller weights lose bits."""


class _Affine(NamedTuple):
    """`x * factor + shift`, where each constant spans the last axes of `x` or is one number."""

    x: Value
    factor: Array
    shift: Array

    @property
    def is_scaling(self) -> bool:
        return self.factor.size == 1 and not self.shift.any()


def _has_a_constant(node: Node) -> bool:
    if node.op not in _ARITHMETIC or is_quantized(node):
        return False
    inner = (
        each for v in node.inputs if v.node.op == node.op == "tfl.mul" for each in v.node.inputs
    )
    return any(tensors.float_array(each) is not None for each in (*node.inputs, *inner))


@rewrites_graph(
    because="the weights can hold a constant factor or shift, which saves a pass over the tensor"
)
def folded_scales(module: Module, context: Context, target: Target, budget: SizeBudget) -> int:
    if len(entry_functions(module)) > 1:
        return 0  # Signatures share their weights in the file only while those stay equal.
    count = 0
    for _ in range(_MOST_SWEEPS):
        found = edit_functions(module, context, target, budget, *each_node(_has_a_constant, _fold))
        count += found
        if not found:
            break
    return count


def _fold(edit: Edit, node: Node) -> None:
    editor = edit.editor
    if not editor.is_large(node.output):
        return
    if affine := _affine_of(editor, node):
        if path := _path_to_a_layer(editor, affine):
            _fold_back(edit, node, affine, path)
        elif editor.dims(affine.x) == editor.dims(node.output):
            _fold_forward(edit, node, affine)
    elif node.op == "tfl.mul" and editor.target.table.has_xnnpack:
        _fold_gamma(edit, node)


def _affine_of(editor: Editor, node: Node) -> _Affine | None:
    one, zero, dims = np.ones(1, np.float32), np.zeros(1, np.float32), editor.dims(node.output)
    for at in 1, 0:
        x, array = node.inputs[1 - at], tensors.float_array(node.inputs[at])
        if array is None or not np.isfinite(array).all() or not array.size:
            continue
        sizes = array.shape[next((n for n, s in enumerate(array.shape) if s != 1), array.ndim) :]
        if dims[len(dims) - len(sizes) :] != sizes or len(editor.dims(x)) != len(dims):
            continue
        array = array.ravel()
        match node.op.removeprefix("tfl."), at:
            case "mul", _:
                return _Affine(x, array, zero)
            case "add", _:
                return _Affine(x, one, array)
            case "sub", _:
                return _Affine(x, one, -array) if at else _Affine(x, -one, array)
            case "div", 1 if np.abs(array).min() >= np.finfo(np.float32).tiny:
                return _Affine(x, 1 / array, zero)
    return None


def _takes_folding(editor: Editor, layer: Node, *, is_scaling: bool) -> bool:
    """Whether a factor or a shift can be folded into the layer.

    No other op may read its weights. Quantized weights take only a factor, in their scales.
    """
    if layer.op not in LAYERS or not editor.is_movable(layer):
        return False
    weights, bias = layer.inputs[1], tensors.operand(layer, 2)
    return (
        tensors.is_float(layer.output)
        and layer.attrs.get("weights_format", "DEFAULT") == "DEFAULT"
        and tensors.stored_array(weights) is not None
        and (is_scaling or tensors.is_float(weights))
        and len(editor.uses.readers(weights)) == 1
        and (bias is None or tensors.float_array(bias) is not None)
    )


def _path_to_a_layer(editor: Editor, affine: _Affine) -> list[Node]:
    """Return the nodes from a layer with no activation to the one that computes `affine.x`.

    The list is empty if there is no such layer.
    """
    passes = RESHAPES | (named("batch_matmul transpose") if affine.is_scaling else set())
    paths: list[tuple[Value, list[Node]]] = [(affine.x, [])]
    for value, path in paths:
        if (node := editor.sole_source(value, passes | LAYERS)) is None:
            continue
        if node.op in passes and not is_quantized(node):
            operands = node.inputs if node.op == "tfl.batch_matmul" else node.inputs[:1]
            is_second_product = len(operands) > 1 and any(n.op == node.op for n in path)
            paths += [] if is_second_product else [(each, [node, *path]) for each in operands]
        elif _takes_folding(editor, node, is_scaling=affine.is_scaling):
            sizes = {affine.factor.size, affine.shift.size} - {1, editor.dims(node.output)[-1]}
            if activation_of(node) == "NONE" and not sizes:
                return [node, *path]
    return []


def _fold_back(edit: Edit, node: Node, affine: _Affine, path: list[Node]) -> None:
    editor, (layer, *others), activation = edit.editor, path, activation_of(node)
    require(editor.dims(affine.x) == editor.dims(node.output), "the constant widens it")
    is_linear_after = all(each.op != "tfl.batch_matmul" for each in others)
    require(activation == "NONE" or (is_linear_after and activation in ACTIVATIONS), "it clips")
    b, rank = edit.before(node, layer), len(editor.dims(layer.inputs[1]))
    factors = affine.factor.reshape(-1, *[1] * (0 if layer.op == _DEPTHWISE else rank - 1))
    bias = _bias_of(editor, layer) * affine.factor + affine.shift
    operands = [layer.inputs[0], _scaled(b, layer.inputs[1], factors), b.expr(bias)]
    y, old = copy_of(b, layer, operands, fused_activation_function=activation), layer.output
    for each in others:
        operands = [y if value is old else value for value in each.inputs]
        y, old = with_dims(copy_of(b, each, operands), editor.dims(each.output)), each.output
    edit.replace(node.output, y)


def _fold_gamma(edit: Edit, node: Node) -> None:
    """Fold a norm's gamma into the layers that follow.

    Keras writes a norm as `centred * (rsqrt(variance) * gamma)`.
    """
    editor = edit.editor
    for centred, gain in node.inputs, node.inputs[::-1]:
        product = editor.sole_source(gain, ["tfl.mul"])
        is_plain = product and activation_of(product) == "NONE"
        if product and is_plain and (affine := _affine_of(editor, product)):
            require(editor.dims(centred) == editor.dims(node.output), "gamma widens it")
            normalized = copy_of(edit.before(node), node, [centred, affine.x])
            _fold_forward(edit, node, affine._replace(x=normalized.value))
            edit.removed.add(product)
            return


def _fold_forward(edit: Edit, node: Node, affine: _Affine) -> None:
    editor, layers = edit.editor, edit.editor.uses.readers(node.output)
    require(activation_of(node) == "NONE" and not editor.uses.is_returned(node.output), "it stays")
    channels, sizes = elements(editor.dims(node.output)[-1:]), np.abs(affine.factor)
    require({sizes.size, affine.shift.size} <= {1, channels} and sizes.all(), "not by channel")
    for layer in layers:
        fits = _takes_folding(editor, layer, is_scaling=affine.is_scaling)
        require(fits and editor.dims(layer.inputs[1])[-1] == channels, "a reader cannot take it")
        has_border = layer.attrs.get("padding") == "SAME" and editor.dims(layer.inputs[1])[1:3] != (
            1,
            1,
        )
        require(not (has_border and affine.shift.any()), "its padding would not be shifted")
    require(affine.is_scaling or not editor.target.integers, "the rounding would be noisier")
    spread = sizes.max() * math.sqrt(np.mean(sizes.astype(float) ** -2))
    require(spread <= _MOST_SPREAD and np.abs(affine.shift).max() <= _LARGEST_SHIFT, "it is uneven")
    for layer in layers:
        b, bias = edit.before(layer), _bias_of(editor, layer)
        if affine.shift.any():
            shifted = np.asarray(tensors.float_array(layer.inputs[1])) * affine.shift
            axes = (0, 1, 2) if layer.op == _DEPTHWISE else tuple(range(1, shifted.ndim))
            bias = bias + shifted.sum(axes, dtype=float)
        operands = [affine.x, _scaled(b, layer.inputs[1], affine.factor), b.expr(bias)]
        edit.replace(layer.output, copy_of(b, layer, operands))
        is_kept = (affine.factor == 1).all()
        edit.removed |= {node, layer} if is_kept else {node, layer, layer.inputs[1].node}


def _bias_of(editor: Editor, layer: Node) -> Array:
    bias = tensors.float_array(tensors.operand(layer, 2))
    return np.zeros(elements(editor.dims(layer.output)[-1:]), np.float32) if bias is None else bias


def _scaled(b: TfliteBuilder, weights: Value, factors: Array) -> Expr:
    if (factors == 1).all():
        return b.wrap(weights)
    if scale := weights.type.quantization:
        require(factors.item() > 0 and not scale.block_shape, "its scales cannot hold the factor")
        scale = replace(scale, scales=np.asarray(scale.scales * factors.item(), np.float32))
        type = Type(weights.type.dtype, weights.type.shape, quantization=scale)
        return b.unchecked(weights.node.op, (), [type], value=weights.node.attrs["value"])[0]
    require(tensors.is_float(weights), "its weights are not floats")
    with np.errstate(over="ignore"):
        array = np.asarray(tensors.float_array(weights)) * factors
    limits = np.finfo(np.float32)
    low, high = (
        _RANGE_IN_FLOAT16 if b.target.table.computes_in_float16 else (limits.eps**3, limits.max)
    )
    require(low <= max(array.max(), -array.min()) <= high, "the weights would leave their range")
    return b.expr(array)
