"""This module opens the time axis of a graph, and makes each state an input and an output.

A recurrent layer's state input is the difference from its initial state, so every stream starts
from zeros.
"""

import itertools
import math
import re
from collections.abc import Mapping

from prelite_passes.analysis.inference import analyze
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module, Node, Rewriter, ShapeAttr, Type, Uses, Value
from prelite_passes.ir.module import Signature, Stream
from prelite_passes.ir.names import Names
from prelite_passes.ir.opcodes import HELD_LAYER
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import FLOAT32, VARIANT
from prelite_passes.ops.facts import Fact, as_dims
from prelite_passes.pipeline import Context
from prelite_passes.recurrent.held_layers import layer_of, state_slots
from prelite_passes.rewrite.builder import Builder
from prelite_passes.streaming.attention.cache import Windows
from prelite_passes.streaming.attention.relative_shift import is_shift_of_open_length
from prelite_passes.streaming.dependence import NotStreamable, Pairs, PerStep, Summary
from prelite_passes.streaming.editor import NodeEditor, State, placeholder
from prelite_passes.streaming.sizes import batch_factor, depends_on_length, set_shape
from prelite_passes.streaming.time_analysis import TimeAnalysis
from prelite_passes.streaming.time_axes import drop_masks, find_time

_HINT = "convert it without --streaming"
_HINT_FOR_A_SHIFT = f"for shifted relative positions, export it with a fixed length, or {_HINT}"


class Streamer:
    """A streamer analyzes the time axis when it is created, and changes the graph in `rewrite`."""

    def __init__(self, module: Module, context: Context, *, states_may_grow: bool) -> None:
        self._module, self._context, self._states_may_grow = module, context, states_may_grow
        self._layers = [node for node in module.graph.body.nodes if node.op == HELD_LAYER]
        self._uses = Uses(module.graph)
        is_stateful = all(self._assignment(n.inputs[1], n.outputs[2]) for n in self._layers)
        self._inputs = {name: each.inputs for name, each in module.signatures.items()}
        self._time = find_time(module, context, is_stateful=is_stateful)
        self._time, self._dropped_masks = drop_masks(module, context, self._time)
        self._axes = self._time.axes
        self._uses, self._analysis = Uses(module.graph), analyze(module, context)
        self._states: list[State] = []
        self._multiple = self._step_multiple()
        steps = self._time.sizes.steps
        if steps and steps % self._multiple and all(map(self._slides, module.signatures.values())):
            # The latest window has to end where a chunk ends.
            offset = -steps % self._multiple
            self._time = TimeAnalysis(module, self._time.sizes, self._axes, offset)
        self._dependences = self._time.dependences

    def rewrite(self) -> None:
        """Make the graph stream and add the states to its signatures, or raise `PreliteError`."""
        module = self._module
        self._check_streamable()
        needed_by = {name: _needed(each) for name, each in module.signatures.items()}
        for name, signature in module.signatures.items():
            signature.stream = self._describe(name, needed_by[name])
        original = set(module.graph.body.nodes)
        with_batch_multiple = set(filter(self._has_multiple_of_open_batch, original))
        lengths = {n: self._length_axes(n.inputs[0]) for n in original if n.op == "Shape"}
        with Rewriter(module, module.graph) as rewriter:
            for node in self._layers:
                for suffix, position, final in state_slots(node):
                    self._expose_state(
                        node, position, final, f"{layer_of(node).name}_{suffix}", rewriter
                    )
            self._open_time_axis()
            self._apply_edits(needed_by, rewriter)
            module.graph.body.nodes += [state.input.node for state in self._states]
        self._check_lengths_unused(original, lengths)
        if found := next((s.name for s in self._states if s.owner in with_batch_multiple), None):
            cause = f"the size of the state '{found}' is a multiple of the batch, which is open"
            raise PreliteError(f"cannot stream the model: {cause}", hint="give --batch-size")
        if not self._states and self._multiple == 1:
            message = (
                "the model has nothing to stream: no LSTM, GRU or simple RNN, "
                "no window over time and no attention"
            )
            raise PreliteError(message, hint=_HINT)
        names = Names(k for s in module.signatures.values() for k in (*s.inputs, *s.outputs))
        for state in self._states:
            key = names.fresh(re.sub(r"\W", "_", state.name, flags=re.ASCII))
            module.feeds.append(state.input)
            module.anchors.update([state.input.node, state.output.node])
            for name, signature in module.signatures.items():
                if signature.stream and state.owner in needed_by[name]:
                    signature.inputs[key], signature.outputs[key] = state.input, state.output
                    signature.stream.states[key] = state.was_variable
                    if state.growing_axis is not None:
                        signature.stream.growing_axes[key] = state.growing_axis

    def _describe(self, name: str, needed: set[Node]) -> Stream:
        signature = self._module.signatures[name]
        attentions = [each for node, each in self._time.attentions.items() if node in needed]
        fills = (each.weakest_fill for each in attentions if each.weakest_fill is not None)
        dropped = (pair for pair in self._inputs[name].items() if pair[1] in self._dropped_masks)
        inputs = {key: v for key, v in signature.inputs.items() if v in self._axes}
        dependences = {
            key: self._dependences.get(value) for key, value in signature.outputs.items()
        }
        sequences = {key: each for key, each in dependences.items() if isinstance(each, PerStep)}
        histories = [each.history for each in dependences.values() if isinstance(each, Summary)]
        histories += [each.timing.history for each in sequences.values()]
        return Stream(
            {key: self._axes[value] for key, value in inputs.items()},
            {key: each.axis for key, each in sequences.items()},
            {key: value.type.shape for key, value in inputs.items()},
            warm_up={key: each.timing.lag for key, each in sequences.items()},
            delay={key: each.timing.delay for key, each in sequences.items()},
            step_multiple=self._multiple,
            history=math.ceil(max(histories, default=0)),
            slides=self._slides(signature),
            capacity=self._capacity(needed),
            has_attention=bool(attentions),
            dropped_masks={key: str(value.type.dtype) for key, value in dropped},
            mask_fill=max(fills, default=None),
            differs_at_padding=any(each.may_hide_all_keys for each in attentions),
        )

    def _capacity(self, needed: set[Node]) -> int | None:
        limits = [steps for node, steps in self._time.capacities.items() if node in needed]
        return min(limits) // self._multiple * self._multiple if limits else None

    def _slides(self, signature: Signature) -> bool:
        """Return whether every output is the model's answer for the latest window."""
        dependences = (self._time.dependences.get(value) for value in signature.outputs.values())
        return all(isinstance(each, Summary) and each.slides for each in dependences)

    def _step_multiple(self) -> int:
        """Return the smallest chunk size that gives every sequence a whole number of steps."""
        dependences = self._time.dependences.values()
        rates = (each.timing.rate for each in dependences if isinstance(each, PerStep))
        return math.lcm(self._time.sizes.multiple, *(rate.denominator for rate in rates))

    def _check_streamable(self) -> None:
        """Raise an error that names the first layer or output that cannot stream."""
        subjects = [(f"the layer '{layer_of(n).name}'", n.output) for n in self._layers]
        signatures = self._module.signatures.values()
        subjects += [(f"the output '{k}'", v) for s in signatures for k, v in s.outputs.items()]
        for subject, value in subjects:
            if isinstance(dependence := self._dependences.get(value), NotStreamable):
                cause = f"{dependence.node.op} '{dependence.node.name}' {dependence.reason}"
                is_shift = is_shift_of_open_length(dependence.node, self._time.sizes)
                hint = _HINT_FOR_A_SHIFT if is_shift else _HINT
                raise PreliteError(f"cannot stream {subject}: {cause}", hint=hint)
            if isinstance(dependence, Pairs):
                origin = f"{dependence.origin.op} '{dependence.origin.name}'"
                cause = f"{origin} gives it an entry for each pair of steps"
                raise PreliteError(f"cannot stream {subject}: {cause}", hint=_HINT)
            if isinstance(dependence, PerStep) and dependence.timing.lag < 0:
                raise PreliteError(f"cannot stream {subject}: it starts with padding", hint=_HINT)
        dependences = (self._dependences.get(node.output) for node in self._layers)
        if self._axes and self._layers and not any(isinstance(t, PerStep) for t in dependences):
            raise PreliteError("no layer runs along the time axis of an input", hint=_HINT)

    def _apply_edits(self, needed_by: Mapping[str, set[Node]], rewriter: Rewriter) -> None:
        """Run the edits that the rules listed, for the nodes that some output needs.

        Nodes share a step counter if the same signatures need them.
        """
        windows: dict[tuple[str, ...], Windows] = {}
        for node, edits in self._time.edits.items():
            users = tuple(name for name, needed in needed_by.items() if node in needed)
            if not (edits and users):
                continue
            if users not in windows:
                capacity = self._capacity(set.intersection(*(needed_by[name] for name in users)))
                windows[users] = Windows(capacity, self._states_may_grow)
            own = self._module.signatures[users[0]].inputs.values()
            source = next(value for value in self._axes if value in own)
            facts, batch_axis = self._time.sizes.general_facts, (source, 1 - self._axes[source])
            editor = NodeEditor(node, rewriter, facts, self._states, batch_axis, windows[users])
            for edit in edits:
                edit(editor)

    def _has_multiple_of_open_batch(self, node: Node) -> bool:
        """Return whether a sequence operand has an axis that is several times an open batch."""
        sizes = self._time.sizes
        return any(
            batch_factor(size) > 1
            for value in node.inputs
            if isinstance(dependence := self._dependences.get(value), PerStep)
            for axis, size in enumerate(sizes.facts[value].dims or ())
            if axis != dependence.axis
        )

    def _is_streamed(self, layer: Node) -> bool:
        return self._dependences.get(layer.output) == PerStep(0)

    def _assignment(self, state: Value, final: Value) -> Node | None:
        """Return the node, if any, that stores `final` in the variable that `state` came from."""
        if (
            state.node.op != "ReadVariableOp"
            or state.node.inputs[0].node.name not in self._module.variables
        ):
            return None
        operands = [state.node.inputs[0], final]
        return next((node for node in self._uses.readers(final) if node.inputs == operands), None)

    def _expose_state(
        self, node: Node, position: int, final: Value, key: str, rewriter: Rewriter
    ) -> None:
        """Make one state of a streamed or stateful layer an input and an output."""
        module, initial = self._module, node.inputs[position]
        assignment = self._assignment(initial, final)
        if not assignment and not self._is_streamed(node):
            return
        b = Builder.before(node, rewriter, self._analysis)
        is_filled = initial.node.op == "Fill"
        constant = self._analysis[initial.node.inputs[1] if is_filled else initial].array
        if assignment:
            rewriter.substitute(assignment, [], [])
            saved = module.variables[initial.node.inputs[0].node.name]
            constant, initial = saved.array, b.from_tensor(saved).value
        shape = self._analysis[final].shape
        given = placeholder(rewriter.names.fresh("state"), Type(FLOAT32, shape))
        with Builder.at_end(module.graph, self._analysis, rewriter.names) as after:
            if initial.node.op == "ZerosLike" or (constant is not None and not constant.any()):
                node.inputs[position], returned = given, after.op("Identity", final)
            else:
                node.inputs[position] = (b.wrap(initial) + given).value
                returned = after.wrap(final) - initial
        self._states.append(State(key, node, given, returned.value, bool(assignment)))

    def _open_time_axis(self) -> None:
        """Remove the number of steps from every type, attribute and fact that states it.

        This has to precede the edits, or their new nodes would take on the model's fixed length.
        """
        sizes = self._time.sizes
        for value, dependence in self._dependences.items():
            if isinstance(dependence, PerStep) and value.type.dtype != VARIANT:
                node, shape = value.node, sizes.facts[value].shape
                if shape is not None:
                    shape = (*shape[: dependence.axis], None, *shape[dependence.axis + 1 :])
                self._analysis.assume(value, Fact(as_dims(shape)))
                node.attrs = node.attrs.without("_output_shapes")
                if node.op in ("Placeholder", "EnsureShape"):
                    node.attrs["shape"] = ShapeAttr(shape)

    def fix_chunk_size(self, steps: int | None) -> None:
        """Set each open time axis to `steps`, and give the states the inputs' batch size.

        `steps` is rounded up to a multiple of the strides. If it is None, the axes stay open.
        """
        batches, multiple = set(), self._multiple
        for value, axis in self._axes.items():
            shape = list(value.type.shape or ())
            shape[axis] = length = shape[axis] or (steps and multiple * math.ceil(steps / multiple))
            if length and length % multiple:
                raise PreliteError(
                    f"a chunk of {length} steps does not fit the model's strides",
                    hint=f"give it {multiple} steps, or {2 * multiple} or another multiple",
                )
            batches.add(shape[1 - axis])
            set_shape(value, tuple(shape))
        for state in self._states if len(batches) == 1 else ():
            batch, known = next(iter(batches)), state.input.type.shape
            sizes = enumerate((None, None) if known is None else known)
            filled = (None if at == state.growing_axis else size or batch for at, size in sizes)
            set_shape(state.input, tuple(filled))

    def _length_axes(self, value: Value) -> list[int]:
        """Return the axes of a value whose size may be another for a chunk than for the signal."""
        dependence, dims = self._dependences.get(value), self._time.sizes.facts[value].dims
        if isinstance(dependence, PerStep):
            return [dependence.axis]
        if isinstance(dependence, Pairs):  # The stream does not compute it as the model does.
            return [*range(len(dims or ()))]
        if not isinstance(dependence, NotStreamable):
            return []
        if dims is None:
            return [0]
        if dependence.is_first_step:
            return [at for at, dim in enumerate(dims) if depends_on_length(dim)]
        is_open = self._time.sizes.steps is None  # Otherwise any number may be the length.
        known = [batch_factor(dim) or (is_open and isinstance(dim, int)) for dim in dims]
        return [at for at, is_known in enumerate(known) if not is_known]

    def _check_lengths_unused(self, original: set[Node], lengths: Mapping[Node, list[int]]) -> None:
        """Refuse the model if an `original` node that is still needed reads the number of steps.

        `lengths` gives the axes that must not be read from each Shape.
        """
        uses, sizes = Uses(self._module.graph), self._time.sizes
        needed = original & set().union(*map(_needed, self._module.signatures.values()))

        def readers(node: Node) -> list[Node]:
            return [each for v in node.outputs for each in uses.readers(v) if each in needed]

        for node in (each for each in self._module.graph.body.nodes if each in needed):
            for axis, reader in itertools.product(lengths.get(node, ()), readers(node)):
                if not sizes.reads_other_size(reader, axis):
                    # The op to name is the one that applies the length to the signal.
                    while self._dependences.keys().isdisjoint(reader.outputs) and readers(reader):
                        reader = readers(reader)[0]
                    cause = f"{reader.op} '{reader.name}' uses the length of the whole sequence"
                    raise PreliteError(f"cannot stream the model: {cause}", hint=_HINT)


def _needed(signature: Signature) -> set[Node]:
    """Return the nodes that the signature's outputs depend on."""
    return set(ancestors(value.node for value in signature.outputs.values()))
