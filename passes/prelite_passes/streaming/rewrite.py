"""Opening the time axis, and making each state an input and an output.

A state input is the difference from the layer's own initial state, so every stream starts from
zeros.
"""

import re

from prelite_passes.analysis.inference import Analysis
from prelite_passes.errors import PreliteError
from prelite_passes.ir import (
    Attributes,
    Builder,
    Node,
    Rewriter,
    Shape,
    ShapeAttr,
    Type,
    Uses,
    Value,
)
from prelite_passes.ir.module import Stream
from prelite_passes.ir.names import Names
from prelite_passes.ir.opcodes import HELD_LAYER
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.streaming.held_layers import layer_of, state_slots
from prelite_passes.streaming.timeline import Tangled, Timed, Timeline, Timing

_HINT = "convert it without --streaming"


class Streamer:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._module = analysis, analysis.module
        self._uses = Uses(self._module.graph)
        self._layers = [node for node in self._module.graph.body.nodes if node.op == HELD_LAYER]
        if not self._layers:
            raise PreliteError("the model has no LSTM, GRU or simple RNN to stream", hint=_HINT)
        self._axes, self._timings = self._find_time()
        self._own_shapes: set[Node] = set()
        self._states: list[Value] = []

    def rewrite(self) -> None:
        module = self._module
        self._refuse_what_looks_ahead()
        for signature in module.signatures.values():
            inputs = {key: v for key, v in signature.inputs.items() if v in self._axes}
            timings = {key: self._timings.get(value) for key, value in signature.outputs.items()}
            signature.stream = Stream(
                {key: self._axes[value] for key, value in inputs.items()},
                {key: timing.axis for key, timing in timings.items() if isinstance(timing, Timed)},
                {key: value.type.shape for key, value in inputs.items()},
            )
        names = Names(k for s in module.signatures.values() for k in (*s.inputs, *s.outputs))
        with Rewriter(module, module.graph) as rewriter:
            for node in self._layers:
                for suffix, position, final in state_slots(node):
                    key = re.sub(r"\W", "_", f"{layer_of(node).name}_{suffix}", flags=re.ASCII)
                    self._expose(node, position, final, names.fresh(key), rewriter)
            self._open_time(rewriter)

    def _find_time(self) -> tuple[dict[Value, int], dict[Value, Timing]]:
        """Time is the second axis of the inputs that reach a layer's steps, or else the first."""

        def data(node: Node) -> list[Node]:
            return [] if node.op in ("Shape", HELD_LAYER) else [value.node for value in node.inputs]

        steps = [value.node for node in self._layers for value in _timed_operands(node)]
        reached = ancestors(steps, data)
        inputs = [
            v for v in self._module.feeds if v.node in reached and len(v.type.shape or ()) > 1
        ]
        tries = [dict.fromkeys(inputs, axis) for axis in (1, 0)]
        found = [(axes, Timeline(self._analysis, axes).timings) for axes in tries]
        for axes, timings in found:
            if any(timings.get(node.inputs[0]) == Timed(0) for node in self._layers):
                return axes, timings
        # A stateful model whose every call is one piece already has no time axis to find.
        is_stateful = all(self._assignment(n.inputs[1], n.outputs[2]) for n in self._layers)
        return ({}, {}) if is_stateful else found[0]

    def _refuse_what_looks_ahead(self) -> None:
        subjects = [(f"the layer '{layer_of(n).name}'", n.output) for n in self._layers]
        signatures = self._module.signatures.values()
        subjects += [(f"the output '{k}'", v) for s in signatures for k, v in s.outputs.items()]
        for subject, value in subjects:
            if isinstance(timing := self._timings.get(value), Tangled):
                cause = f"{timing.node.op} '{timing.node.name}' {timing.reason}"
                raise PreliteError(f"cannot stream {subject}: {cause}", hint=_HINT)
        if self._axes and not any(self._is_streamed(node) for node in self._layers):
            raise PreliteError("no layer runs along the time axis of an input", hint=_HINT)

    def _is_streamed(self, layer: Node) -> bool:
        return isinstance(self._timings.get(layer.output), Timed)

    def _assignment(self, state: Value, final: Value) -> Node | None:
        """The node that stores `final` in the variable that `state` was read from."""
        if (
            state.node.op != "ReadVariableOp"
            or state.node.inputs[0].node.name not in self._module.variables
        ):
            return None
        operands = [state.node.inputs[0], final]
        return next((node for node in self._uses.readers(final) if node.inputs == operands), None)

    def _expose(
        self, node: Node, position: int, final: Value, key: str, rewriter: Rewriter
    ) -> None:
        module, initial = self._module, node.inputs[position]
        assignment = self._assignment(initial, final)
        if not assignment and not self._is_streamed(node):
            return
        builder = rewriter.before(node)
        is_filled = initial.node.op == "Fill"
        constant = self._analysis[initial.node.inputs[1] if is_filled else initial].array
        if assignment:
            rewriter.substitute(assignment, [], [])
            saved = module.variables[initial.node.inputs[0].node.name]
            constant, initial = saved.array, builder.constant(saved)
        shape = self._analysis[final].shape
        given = Node(
            "Placeholder",
            rewriter.names.fresh(key),
            (),
            [Type(FLOAT32, shape)],
            Attributes({"shape": ShapeAttr(shape)}),
        )
        after = Builder(rewriter.names, key)
        if initial.node.op == "ZerosLike" or (constant is not None and not constant.any()):
            node.inputs[position], returned = given.output, after.identity(final)
        else:
            node.inputs[position] = builder.op("AddV2", initial, given.output, shape=shape)
            returned = after.op("Sub", final, initial, shape=shape)
        module.graph.body.nodes += [given, *after.nodes]
        module.feeds.append(given.output)
        self._states.append(given.output)
        module.anchors.update([given, returned.node])
        for signature in module.signatures.values():
            if signature.stream and node in ancestors(v.node for v in signature.outputs.values()):
                signature.inputs[key], signature.outputs[key] = given.output, returned
                signature.stream.states[key] = bool(assignment)

    def _open_time(self, rewriter: Rewriter) -> None:
        """Forget the number of steps, wherever a type or a constant holds it."""
        for value, timing in self._timings.items():
            if not isinstance(timing, Timed):
                continue
            node, shape = value.node, list(self._analysis[value].shape or ())
            shape[timing.axis] = None
            value.type = value.type.with_shape(tuple(shape))
            node.attrs = node.attrs.without("_output_shapes")
            if node.op in ("Placeholder", "EnsureShape"):
                node.attrs["shape"] = ShapeAttr(value.type.shape)
            elif node.op == "Reshape":
                node.inputs[1] = self._open_shape(node, timing, shape, rewriter.before(node))

    def _open_shape(
        self, node: Node, timing: Timed, shape: list[int | None], builder: Builder
    ) -> Value:
        if timing.merged_from:
            return builder.vector([-1, *(size or 0 for size in shape[1:])])
        before = self._timings[node.inputs[0]]
        like = (isinstance(before, Timed) and before.merged_from) or node.inputs[0]
        sizes = builder.op("Shape", like, to=INT32)
        leading = [builder.take(sizes, axis, shape=()) for axis in (0, 1)]
        self._own_shapes.add(sizes.node)
        return builder.vector([*leading, *(size or 0 for size in shape[2:])])

    def close_inputs(self, steps: int | None) -> None:
        """Give the time axes that are still open this many steps, and the states their batch."""
        batches = set()
        for value, axis in self._axes.items():
            shape = list(value.type.shape or ())
            shape[axis] = shape[axis] or steps
            batches.add(shape[1 - axis])
            _set_shape(value, tuple(shape))
        for value in self._states if len(batches) == 1 else ():
            rows, units = value.type.shape or (None, None)
            _set_shape(value, (rows or next(iter(batches)), units))

    def check_lengths_unused(self) -> None:
        """Once the old reshapes' operands are gone, nothing may read the number of steps."""
        uses = Uses(self._module.graph)
        for node in self._module.graph.body.nodes:
            timing = self._timings.get(node.inputs[0]) if node.op == "Shape" else None
            if isinstance(timing, Timed) and node not in self._own_shapes:
                rank = len(node.inputs[0].type.shape or ())
                for reader in uses.readers(node.output):
                    is_index = reader.op == "StridedSlice" and reader.attrs.get("shrink_axis_mask")
                    index = self._analysis[reader.inputs[1]].scalar() if is_index else None
                    if not isinstance(index, int) or index % rank == timing.axis:
                        cause = f"'{reader.name}' uses the length of the whole sequence"
                        raise PreliteError(f"cannot stream the model: {cause}", hint=_HINT)


def _set_shape(placeholder: Value, shape: Shape) -> None:
    placeholder.type = placeholder.type.with_shape(shape)
    placeholder.node.attrs["shape"] = ShapeAttr(shape)


def _timed_operands(layer: Node) -> list[Value]:
    """The steps, and the mask if there is one."""
    count = len(layer_of(layer).states)
    return [layer.inputs[0], *layer.inputs[count + 1 : count + 2]]
