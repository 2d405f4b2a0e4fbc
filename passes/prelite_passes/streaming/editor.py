"""This module holds the graph edits that the streaming rules share, such as adding a state."""

import re
from dataclasses import dataclass

import numpy as np

from prelite_passes.ir import Attributes, Builder, DType, Node, Rewriter, ShapeAttr, Type, Value
from prelite_passes.ir.types import BOOL, FLOAT32, INT32
from prelite_passes.ops.evaluation import slice_operands
from prelite_passes.streaming.probe import Probe


@dataclass(frozen=True)
class State:
    """A state is a tensor that one call outputs and the next call takes as an input."""

    name: str
    owner: Node
    """This is the node that needs the state."""
    input: Value
    output: Value
    was_variable: bool = False
    """This says whether the source model already kept the state in a variable between calls."""


class NodeEditor:
    """An editor builds new nodes ahead of one node, and rewires that node's operands to them.

    In its methods, `position` is the index of an operand and `axis` is that operand's time axis.
    """

    def __init__(
        self, node: Node, rewriter: Rewriter, probe: Probe, states: list[State], batch: Value
    ) -> None:
        self.builder: Builder = rewriter.before(node)
        self.rewriter = rewriter
        self._node, self._probe, self._states = node, probe, states
        self._batch = batch
        self.original_inputs = list(node.inputs)
        self._awaiting_update: dict[Value, tuple[str, Value]] = {}

    def prepend_past(self, position: int, axis: int, count: int) -> None:
        """Prepend the previous `count` steps to an operand, and keep them in a new state."""
        shape = self._probe.open_shape(self.original_inputs[position], axis, count)
        inputs = self._node.inputs
        inputs[position] = self._with_past(inputs[position], shape, axis, "past")

    def delay(self, position: int, axis: int, count: int) -> None:
        """Delay an operand by `count` steps."""
        self.prepend_past(position, axis, count)
        self.cut(position, axis, 0, -count)

    def cut(self, position: int, axis: int, start: int, stop: int) -> None:
        """Replace an operand with its steps from `start` to `stop`. A `stop` of 0 means the end."""
        self._node.inputs[position] = self.sliced(self._node.inputs[position], axis, start, stop)

    def zero_warm_up(self, position: int, axis: int, lag: int) -> None:
        """Zero the first `lag` steps of an operand, so that they can act as the model's padding."""
        if lag > 0:
            b, value = self.builder, self._node.inputs[position]
            rank = len(self._probe.shape(self.original_inputs[position]))
            is_valid = self.along(self.valid_steps(value, axis, lag), axis, rank)
            dtype = value.type.dtype
            assert isinstance(dtype, DType)
            zero = np.zeros((), dtype.numpy)
            self._node.inputs[position] = b.op("SelectV2", is_valid, value, zero, to=dtype)

    def valid_steps(self, value: Value, axis: int, lag: int, past: int = 0) -> Value:
        """Return a mask that is false for the stream's first `lag` steps, and for any before them.

        It covers the chunk and the `past` steps before it. It is made by delaying a signal of ones,
        because a step counter would not survive quantization.
        """
        b = self.builder
        ones = b.fill([self.size(value, axis)], np.ones((), np.float32))
        delayed = self.sliced(self._with_past(ones, (past + lag,), 0, "started"), 0, 0, -lag)
        return b.op("Greater", delayed, 0.5, to=BOOL)

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """Reshape a vector so that it lies along `axis` of a tensor of this rank."""
        return self.builder.op("Reshape", vector, [-1 if at == axis else 1 for at in range(rank)])

    def new_state(self, like: Value, shape: tuple[int | None, ...], role: str) -> Value:
        """Add a state input, which is zeros in the first call. `update_state` must follow.

        The state has the element type of `like`, except that booleans are stored as floats.
        """
        b, dtype = self.builder, like.type.dtype
        scopes = [part for part in self._node.name.split("/") if not _NON_LAYER_SCOPE.match(part)]
        name = f"{(scopes[-2:] or ['steps'])[0]}_{role}"
        given = placeholder(b.names.fresh(name), Type(FLOAT32 if dtype == BOOL else dtype, shape))
        value = b.op("Greater", given, 0.5, to=BOOL, shape=shape) if dtype == BOOL else given
        self._awaiting_update[value] = name, given
        return value

    def update_state(self, state: Value, value: Value) -> None:
        """Output `value` as what `state` will be in the next call."""
        b, (name, given) = self.builder, self._awaiting_update.pop(state)
        value = b.op("Cast", value, to=FLOAT32) if value.type.dtype == BOOL else value
        self._states.append(State(name, self._node, given, b.identity(value)))

    def size(self, value: Value, axis: int) -> Value:
        """Return the length of an axis, computed at run time."""
        return self.builder.take(self.builder.op("Shape", value, to=INT32), axis, shape=())

    def sizes(self, value: Value, axis: int) -> Value:
        """Return the shape of one of the model's values, with -1 for its time axis."""
        sizes: list[Value | int] = []
        for at, size in enumerate(self._probe.shape(value)):
            if (factor := self._probe.batch_factor(size)) and at != axis:
                sizes.append(self.builder.op("Mul", self._batch, factor, shape=()))
            else:
                sizes.append(-1 if at == axis else size)
        return self.builder.vector(sizes)

    def sliced(self, value: Value, axis: int, start: int, stop: int) -> Value:
        """Return the steps from `start` to `stop`. A `stop` of 0 means the end."""
        if not (start or stop):
            return value
        bounds, masks = slice_operands([*[slice(None)] * axis, slice(start or None, stop or None)])
        return self.builder.node("StridedSlice", [value, *bounds], [_bare(value)], **masks).output

    def _with_past(
        self, value: Value, shape: tuple[int | None, ...], axis: int, role: str
    ) -> Value:
        """Return `value` behind its previous steps, which a new state of this shape holds."""
        if not (count := shape[axis]):
            return value
        b, is_boolean = self.builder, value.type.dtype == BOOL
        steps = b.op("Cast", value, to=FLOAT32) if is_boolean else value
        given = self.new_state(steps, shape, role)
        joined = b.op("ConcatV2", given, steps, axis)
        self.update_state(given, self.sliced(joined, axis, -count, 0))
        return b.op("Greater", joined, 0.5, to=BOOL) if is_boolean else joined


_NON_LAYER_SCOPE = re.compile(r"(Stateful)?PartitionedCall|Conv2D$|Pad$")
"""A state is named after its layer, so these parts of a node's name are skipped."""


def placeholder(name: str, type: Type) -> Value:
    attrs = Attributes({"shape": ShapeAttr(type.shape)})
    return Node("Placeholder", name, (), [type], attrs).output


def _bare(value: Value) -> Type:
    return Type(value.type.dtype)
