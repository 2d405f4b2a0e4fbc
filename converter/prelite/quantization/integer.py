"""Making a file's ops compute in integers."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from prelite.quantization.calibration import Ranges
from prelite.quantization.editor import Editor
from prelite.quantization.kernels import KERNELS, Kernel
from prelite.quantization.layers import Place
from prelite.quantization.numbers import Encoding, stored_weights, weight_scales
from prelite.tflite.flatbuffer import builtin_code
from prelite.tflite.fused_lstm import CELL, HIDDEN
from prelite.tflite.subgraph import Subgraph

_Op = schema.BuiltinOperator
_CELL_HEADROOM, _LARGEST_CELL = 4.0, 32.0
"""The calibrator sees a fused op's cell only at the ends, and the kernel takes no coarser scale."""
_LARGEST_BIAS = 2.0**30


@dataclass(frozen=True)
class Calibrated:
    dtype: str
    ranges: Ranges
    means: Mapping[tuple[int, int], NDArray[Any]] = field(default_factory=dict)
    """Of each channel of a weighted op's input, to correct its bias by."""
    without: Collection[int] = ()
    """The ops whose integer kernels the runtime lacks."""
    floats: frozenset[tuple[int, int]] = frozenset()
    """Tensors whose writers a remedy has added, and which only help as floats."""

    def encoding(self, *keys: tuple[int, int]) -> Encoding:
        ends = [end for key in keys for end in self.ranges.get(key, (0, 0))]
        return Encoding.of_range(self.dtype, min(ends), max(ends))


def quantizable(model: schema.ModelT, found: Calibrated) -> set[Place]:
    """The ops on floats that have an integer kernel, and whose tensors calibration has seen."""
    places = set()
    for number, graph in enumerate(model.subgraphs):
        editor = Editor(Subgraph(model, graph))
        for position, op in enumerate(graph.operators or ()):
            kernel = KERNELS.get(code := builtin_code(model, op))
            tensors = [each for each in (*op.inputs, *op.outputs) if editor.is_real(each)]
            if not (kernel and tensors and kernel.versions[found.dtype == "int16"]):
                continue
            if code in found.without or (number, op.outputs[0]) in found.floats:
                continue
            constants = [editor.constant(each) for each in tensors]
            unseen = (math.nan,) if kernel.kind not in ("loop", "lstm") else ()
            seen = (
                found.ranges.get((number, each), unseen)
                if values is None
                else (values.min(initial=0), values.max(initial=0))
                for each, values in zip(tensors, constants, strict=True)
            )
            parameters = [each for each in op.inputs[1:] if editor.is_real(each)]
            parameters = (
                [op.inputs[1], *op.inputs[3:]] if code == _Op.TRANSPOSE_CONV else parameters
            )
            has_weights = all(each < 0 or editor.constant(each) is not None for each in parameters)
            if all(np.isfinite(each).all() for each in seen) and (
                kernel.kind != "weighs" or has_weights
            ):
                places.add((number, position))
    return places


def to_integers(model: schema.ModelT, found: Calibrated, chosen: Collection[Place]) -> None:
    """Every other op stays float, and so do the ports."""
    carried = _loop_encodings(model, found, chosen)
    conditions = {
        op.builtinOptions.condSubgraphIndex
        for graph in model.subgraphs
        for op in Subgraph(model, graph).ops(_Op.WHILE)
    }
    for number, graph in enumerate(model.subgraphs):
        own = carried.get(number, {})
        _Quantizer(Subgraph(model, graph), number, found, carried).run(
            chosen, own, {} if number in conditions else own
        )


def _loop_encodings(
    model: schema.ModelT, found: Calibrated, chosen: Collection[Place]
) -> dict[int, dict[int, Encoding]]:
    """By subgraph and position: a value keeps one encoding all round, so no step converts it."""
    carried = {}
    for number, graph in enumerate(model.subgraphs):
        for position, op in enumerate(graph.operators or ()):
            if (number, position) in chosen and builtin_code(model, op) == _Op.WHILE:
                body = model.subgraphs[inner := op.builtinOptions.bodySubgraphIndex]
                carried[inner] = carried[op.builtinOptions.condSubgraphIndex] = {
                    at: found.encoding(
                        (number, start), (inner, body.inputs[at]), (inner, body.outputs[at])
                    )
                    for at, start in enumerate(op.inputs)
                    if graph.tensors[start].type == schema.TensorType.FLOAT32
                }
    return carried


class _Quantizer:
    def __init__(
        self,
        subgraph: Subgraph,
        number: int,
        found: Calibrated,
        carried: dict[int, dict[int, Encoding]],
    ) -> None:
        self._editor = Editor(subgraph)
        self._model, self._graph, self._number = subgraph.model, subgraph.graph, number
        self._found = found
        self._carried = carried
        self._is_wide = found.dtype == "int16"
        self._readers: defaultdict[int, list[Any]] = defaultdict(list)
        self._wanted: dict[int, Encoding] = {}
        """What a tensor's reader needs, so that the op which makes it can give just that."""

    def run(
        self, chosen: Collection[Place], inputs: dict[int, Encoding], outputs: dict[int, Encoding]
    ) -> None:
        editor, graph = self._editor, self._graph
        ops = [
            (op, self._kernel(op) if (self._number, n) in chosen else None)
            for n, op in enumerate(graph.operators or ())
        ]
        for op, kernel in ops:
            for each in op.inputs:
                self._readers[each].append(kernel)
        self._wanted = {graph.outputs[at]: encoding for at, encoding in outputs.items()}
        for op, kernel in reversed(ops):
            self._pass_wishes_back(op, kernel)
        for at, encoding in inputs.items():
            editor.encode(graph.inputs[at], encoding)
        for op, kernel in ops:
            if (
                editor.tensors[state := (op.outputs or [-1])[0]].isVariable
                and state in self._wanted
            ):
                op.inputs[0] = editor.form(op.inputs[0], self._wanted[state])  # A fused op's reset.
                editor.keep(op, 4)
            elif kernel and not editor.tensors[state].isVariable:
                getattr(self, f"_{kernel.kind}")(op, kernel)
                editor.keep(op, kernel.versions[self._is_wide] or 1)
            else:
                op.inputs = [editor.form(each, None) for each in op.inputs]
                editor.keep(op)
        self._deliver(outputs)
        editor.finish()

    def _kernel(self, op: schema.OperatorT) -> Kernel:
        return KERNELS[builtin_code(self._model, op)]

    def _deliver(self, outputs: dict[int, Encoding]) -> None:
        graph, before = self._graph, list(self._graph.outputs or ())
        graph.outputs = [self._editor.form(each, outputs.get(at)) for at, each in enumerate(before)]
        for old, new in zip(before, graph.outputs, strict=True):
            graph.tensors[old].name, graph.tensors[new].name = (
                graph.tensors[new].name,
                graph.tensors[old].name,
            )
        moved = dict(zip(before, graph.outputs, strict=True))
        ports = (
            p
            for s in self._model.signatureDefs or ()
            if s.subgraphIndex == self._number
            for p in s.outputs
        )
        for port in dict.fromkeys(ports):  # Aliases may share them.
            port.tensorIndex = moved[port.tensorIndex]

    def _pass_wishes_back(self, op: schema.OperatorT, kernel: Kernel | None) -> None:
        wishes: dict[int, Encoding] = {}
        if kernel and kernel.kind == "lstm":
            self._wanted |= self._state_encodings(op)
        elif kernel and kernel.kind == "loop":
            wishes = {
                op.inputs[at]: each
                for at, each in self._carried[op.builtinOptions.bodySubgraphIndex].items()
            }
        elif kernel and (kernel.kind == "joins" or builtin_code(self._model, op) == _Op.RESHAPE):
            is_selection = builtin_code(self._model, op) in (_Op.MAXIMUM, _Op.MINIMUM)
            wishes = {} if is_selection else dict.fromkeys(op.inputs, self._own(op.outputs[0]))
        self._wanted |= {
            k: v
            for k, v in wishes.items()
            if len(self._readers[k]) == 1 and k not in self._graph.outputs
        }

    def _own(self, tensor: int) -> Encoding:
        """The encoding that suits a tensor."""
        if known := self._editor.encodings.get(tensor) or self._wanted.get(tensor):
            return known
        if (values := self._editor.constant(tensor)) is not None:
            return Encoding.of_range(
                self._found.dtype, values.min(initial=0), values.max(initial=0)
            )
        low, high = self._found.ranges.get((self._number, tensor), (0, 0))
        limits = [each and each.saturates for each in self._readers[tensor]]
        if limits and all(limits) and not self._is_wide and tensor not in self._graph.outputs:
            low, high = max(low, -max(limits)), min(high, max(limits))
        return Encoding.of_range(self._found.dtype, low, high)

    def _set(
        self, op: schema.OperatorT, operands: Encoding | None, results: Encoding | None
    ) -> None:
        """None leaves each tensor its own."""
        editor = self._editor
        op.inputs = [
            editor.form(t, operands or self._own(t)) if editor.is_real(t) else t for t in op.inputs
        ]
        for each in filter(editor.is_real, op.outputs):
            editor.encode(each, results or self._own(each))

    def _rescales(self, op: schema.OperatorT, kernel: Kernel) -> None:
        self._set(op, None, kernel.fixed and kernel.fixed[self._is_wide])
        if hasattr(op.builtinOptions, "potScaleInt16"):
            op.builtinOptions.potScaleInt16 = False

    def _moves(self, op: schema.OperatorT, kernel: Kernel) -> None:
        encoding = self._own(next(filter(self._editor.is_real, op.inputs)))
        self._set(op, encoding, encoding)

    def _joins(self, op: schema.OperatorT, kernel: Kernel) -> None:
        encoding = self._own(op.outputs[0])
        self._set(op, encoding, encoding)

    def _loop(self, op: schema.OperatorT, kernel: Kernel) -> None:
        for at, encoding in self._carried[op.builtinOptions.bodySubgraphIndex].items():
            op.inputs[at] = self._editor.form(op.inputs[at], encoding)
            self._editor.encode(op.outputs[at], encoding)

    def _weighs(self, op: schema.OperatorT, kernel: Kernel) -> None:
        editor, code = self._editor, builtin_code(self._model, op)
        data, bias_at = (2, 3) if code == _Op.TRANSPOSE_CONV else (0, 2)
        op.inputs = [*op.inputs, -1][: bias_at + 1]
        weights, own = editor.constant(op.inputs[1]), editor.constant(op.inputs[bias_at])
        assert weights is not None
        bias = np.zeros(weights.shape[kernel.channels]) + (0 if own is None else own)
        encoding, scales = self._own(op.inputs[data]), weight_scales(weights, kernel.channels)
        if not self._is_wide:  # Tiny weights beside a large bias would overflow its 32 bits.
            scales = np.maximum(
                scales, np.abs(bias).reshape(scales.shape) / encoding.scale / _LARGEST_BIAS
            )
        stored = stored_weights(weights, scales := scales.astype(np.float32))
        mean = self._found.means.get((self._number, op.inputs[data]))
        if mean is not None and code != _Op.TRANSPOSE_CONV and len(mean) == weights.shape[-1]:
            others = tuple(axis for axis in range(weights.ndim) if axis != kernel.channels)
            bias = bias + ((weights - stored * scales) * mean).sum(others)
        steps = scales.ravel().astype(float) * encoding.scale
        counts = np.rint(bias / steps).astype(np.int64 if self._is_wide else np.int32)
        op.inputs[bias_at] = editor.stored(op.inputs[1], counts, steps)
        op.inputs[1] = editor.stored(op.inputs[1], stored, scales, kernel.channels)
        op.inputs[data] = editor.form(op.inputs[data], encoding)
        editor.encode(op.outputs[0], self._own(op.outputs[0]))

    def _state_encodings(self, op: schema.OperatorT) -> dict[int, Encoding]:
        tensors = op.outputs[0], op.inputs[HIDDEN]
        hidden = self._found.encoding(*((self._number, each) for each in tensors))
        seen = self._found.ranges.get((self._number, op.inputs[CELL]), (0, 0))
        bound = min(_CELL_HEADROOM * max(1, *map(abs, seen)), _LARGEST_CELL)
        cell = Encoding("int16", 2.0 ** (math.ceil(math.log2(bound)) - 15))
        return dict.fromkeys((*tensors, op.intermediates[-1]), hidden) | {op.inputs[CELL]: cell}

    def _lstm(self, op: schema.OperatorT, kernel: Kernel) -> None:
        editor, steps = self._editor, self._own(op.inputs[0])
        for tensor, encoding in self._state_encodings(op).items():
            editor.encode(tensor, encoding)
        for gate in range(4):
            for at in 5 + gate, 1 + gate:
                weights = editor.constant(op.inputs[at])
                assert weights is not None
                scale = weight_scales(weights, None)
                op.inputs[at] = editor.stored(op.inputs[at], stored_weights(weights, scale), scale)
            bias, step = editor.constant(op.inputs[12 + gate]), scale.item() * steps.scale
            counts = np.rint(np.asarray(bias, float) / step).clip(-_LARGEST_BIAS, _LARGEST_BIAS)
            op.inputs[12 + gate] = editor.stored(
                op.inputs[12 + gate], counts.astype(np.int32), step
            )
        op.inputs[0] = editor.form(op.inputs[0], steps)
