"""Making the converter's fused LSTMs compute what the source model did."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array, Attributes, Function, Module, Node, Rewriter, Uses, Value
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.tfl import lstm, opcodes, tensors
from prelite_passes.pipeline import Context
from prelite_passes.recurrent.manifest import MATCH_LIMIT, FusedLayer, Manifest
from prelite_passes.tflite.base import TflitePass


@dataclass(frozen=True)
class RepairFusedLstms(TflitePass):
    """Start each fused LSTM from its initial state on every call, and stop it clipping its cell.

    As the converter writes it, the op keeps its state from one call to the next, and clips its cell
    to ±10. The converter also drops a constant initial state, which this pass takes to be zero.
    `prelite finish --source` restores the true one.
    """

    name = "repair-fused-lstms"

    def rewrite(self, module: Module, context: Context) -> None:
        repair_fused_lstms(module, None)


def fused_lstms(module: Module) -> list[Node]:
    return [node for node in opcodes.all_operators(module) if node.op == opcodes.FUSED_LSTM]


def repair_fused_lstms(module: Module, manifest: Manifest | None) -> None:
    """Repair the state and the cell clipping of every fused LSTM.

    The manifest has each layer's constant initial state, and says which layers are stateful.
    """
    nodes = fused_lstms(module)
    layers: dict[Node, FusedLayer | None] = dict.fromkeys(nodes)
    if manifest is not None:
        layers.update(zip(nodes, _match(list(map(_describe, nodes)), manifest.layers), strict=True))
    for function in module.functions:
        if own := [node for node in function.body.nodes if node in layers]:
            with Rewriter(module, function) as rewriter:
                repair = _Repair(function, rewriter)
                for node in own:
                    repair.apply(node, layers[node])
            tensors.drop_unused_tensors(function)


class _Repair:
    def __init__(self, function: Function, rewriter: Rewriter) -> None:
        self._uses = Uses(function)
        self._rewriter = rewriter

    def apply(self, node: Node, layer: FusedLayer | None) -> None:
        node.attrs["cell_clip"] = 0.0
        constants = (layer.hidden, layer.cell) if layer else (None, None)
        for slot, constant in zip(lstm.STATES, constants, strict=True):
            if layer and layer.stateful:
                self._keep_state(node, slot)
            elif _is_computed(node.inputs[slot]):
                self._start_from_computed(node, slot)
            else:
                self._start_from_constant(node, slot, constant)

    def _is_shared(self, value: Value) -> bool:
        return len(self._uses.readers(value)) + self._uses.is_returned(value) > 1

    def _add(self, before: Node, value: Value) -> Value:
        value.node.name = self._rewriter.names.fresh(f"prelite/{value.node.name}")
        self._rewriter.before(before).nodes.append(value.node)
        return value

    def _keep_state(self, node: Node, slot: int) -> None:
        """Give a stateful op a variable tensor of its own.

        The converter gives equal constant states one tensor, which each op then overwrites.
        """
        state = node.inputs[slot]
        is_variable = state.node.op == opcodes.UNWRITTEN and tensors.is_variable(state)
        if self._is_shared(state) or not is_variable:
            own = tensors.new_operator(opcodes.UNWRITTEN, "state", (), state.type)
            tensors.set_fields(own, is_variable=True, shape=tensors.fields_of(state).get("shape"))
            node.inputs[slot] = self._add(node, own)

    def _start_from_computed(self, node: Node, slot: int) -> None:
        state = node.inputs[slot]
        if not lstm.is_reset(state) or self._is_shared(state):
            tensors.set_fields(state, is_variable=None)
            self._reset(node, slot, state)

    def _start_from_constant(self, node: Node, slot: int, constant: Any) -> None:
        """Make the op start from a constant state on every call.

        If `constant` is None, a file that is already repaired keeps its own, and others get 0.
        """
        state = node.inputs[slot]
        initial = tensors.constant_like("initial_state", state, 0 if constant is None else constant)
        if not (earlier := lstm.initial_constant(state)):
            self._reset(node, slot, self._add(node, initial))
            if state.node.op == opcodes.UNWRITTEN:
                # The converter empties a constant state even if other ops read an equal constant.
                state.node.op, state.type = initial.node.op, initial.type
                state.node.attrs = Attributes({"value": initial.node.attrs["value"]})
        elif constant is not None and not _are_equal(earlier, initial):
            state.node.inputs[0] = self._add(state.node, initial)

    def _reset(self, node: Node, slot: int, source: Value) -> None:
        """Copy `source` into a variable tensor of the op's own, on every call.

        SLICE does that in every runtime and for every type. ADD and RESHAPE work in place and crash
        without XNNPACK, and CONCATENATION of a constant runs only once.
        """
        state = node.inputs[slot]
        sizes = np.array(tensors.default_shape(state), np.int32)
        begin = self._add(node, tensors.new_constant("begin", np.zeros_like(sizes)))
        size = self._add(node, tensors.new_constant("size", sizes))
        copy = tensors.new_operator("tfl.slice", "state", [source, begin, size], state.type)
        tensors.set_fields(copy, is_variable=True, shape=tensors.fields_of(state).get("shape"))
        node.inputs[slot] = self._add(node, copy)


def _are_equal(first: Value, second: Value) -> bool:
    ours, theirs = (np.asarray(tensors.stored_array(each)) for each in (first, second))
    return np.array_equal(ours, theirs)


def _is_computed(state: Value) -> bool:
    """Whether the initial state is computed at run time.

    A float16 constant is the result of a DEQUANTIZE, and still counts as a constant.
    """
    if state.node.op in opcodes.PSEUDO_OPS or state.node.op == ARGUMENT:
        return state.node.op == ARGUMENT
    return lstm.initial_constant(state) is None and tensors.real_array(state) is None


def _describe(node: Node) -> FusedLayer:
    """The layer as far as the file tells it, with zeros for a constant initial state."""
    kernel, recurrent_kernel, bias = (
        _weights(node, gates) for gates in (lstm.KERNELS, lstm.RECURRENT_KERNELS, lstm.BIASES)
    )
    if recurrent_kernel.ndim == 1:  # These are the diagonals of an IndyLSTM, gate after gate.
        recurrent_kernel = recurrent_kernel.reshape(4, -1).T
    hidden, cell = (
        None if _is_computed(state) else np.zeros(tensors.default_shape(state))
        for state in (node.inputs[slot] for slot in lstm.STATES)
    )
    return FusedLayer.describe(node.name, kernel, recurrent_kernel, bias, hidden, cell)


def _weights(node: Node, gates: range) -> Array:
    parts = []
    for value in (node.inputs[at] for at in gates):
        part = tensors.real_array(value)
        if part is None and tensors.is_variable(value):
            # It equals an initial state, so the converter emptied it. The repair fills it again.
            part = np.zeros(tensors.default_shape(value), np.float32)
        if part is None:
            raise PreliteError("a fused LSTM lacks constant weights", f"tensor {node.name}")
        parts.append(part)
    return np.concatenate(parts).T


def _match(found: Sequence[FusedLayer], expected: Sequence[FusedLayer]) -> list[FusedLayer]:
    """Return the manifest's entry for each op that was found.

    The nearest pairs are matched first.
    """
    pairs = sorted(
        (distance, op, entry)
        for op, candidate in enumerate(found)
        for entry, layer in enumerate(expected)
        if (distance := layer.distance(candidate)) <= MATCH_LIMIT
    )
    matched: dict[int, FusedLayer] = {}
    unmatched = dict(enumerate(expected))
    for _, op, entry in pairs:
        if op not in matched and entry in unmatched:
            matched[op] = unmatched.pop(entry)
    problems = [f"no fused op fits {_summary(layer)}" for layer in unmatched.values()]
    problems += [
        f"no layer fits the fused op {_summary(candidate)}"
        for op, candidate in enumerate(found)
        if op not in matched
    ]
    if problems:
        raise PreliteError(
            f"the file's fused LSTMs are not those of the manifest: {', '.join(problems)}",
            hint="the file and the manifest must come from the same prepared model",
        )
    return [matched[op] for op in range(len(found))]


def _summary(layer: FusedLayer) -> str:
    hidden, cell = ("computed" if s is None else "constant" for s in (layer.hidden, layer.cell))
    return f"'{layer.name}' ({layer.features} features, {layer.units} units, {hidden} h, {cell} c)"
