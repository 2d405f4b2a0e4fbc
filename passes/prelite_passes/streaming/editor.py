"""This module holds the graph edits that the streaming rules share, such as adding a state."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Attributes, DType, Node, Rewriter, ShapeAttr, Type, Value
from prelite_passes.ir.types import BOOL, FLOAT32
from prelite_passes.ops.formulas import Exact
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.emitter import Operand
from prelite_passes.rewrite.expr import Expr, Size
from prelite_passes.streaming.sizes import batch_factor

if TYPE_CHECKING:
    from prelite_passes.streaming.attention.cache import Windows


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
    growing_axis: int | None = None
    """If this is set, the state gets longer along it from call to call."""


class NodeEditor:
    """An editor builds new nodes ahead of one node, and rewires that node's operands to them.

    In its methods, `position` is the index of an operand and `axis` is that operand's time axis.
    """

    def __init__(
        self,
        node: Node,
        rewriter: Rewriter,
        facts: Analysis,
        states: list[State],
        batch_axis: tuple[Value, int],
        windows: "Windows",
    ) -> None:
        """New states are added to `states`. `batch_axis` is a model input and its batch axis."""
        self.builder = Builder.before(node, rewriter, facts)
        self.windows = windows
        self._node, self._rewriter = node, rewriter
        self._states, self._batch_axis = states, batch_axis
        self._awaiting_update: dict[Expr, tuple[str, Value, int | None]] = {}

    def input(self, position: int) -> Expr:
        """Return an operand of the node, as the edits so far have left it."""
        return self.builder.wrap(self._node.inputs[position])

    def set_input(self, position: int, operand: Operand) -> None:
        self._node.inputs[position] = self.builder.expr(operand).value

    def replace_node(self, result: Expr) -> None:
        self._rewriter.replace(self._node, [result.value])

    def prepend_past(self, position: int, axis: int, shape: tuple[int | None, ...]) -> None:
        """Prepend an operand's previous steps, and keep them in a new state of this shape."""
        if shape[axis]:
            _, joined = self.with_past(self.input(position), shape, axis, "past")
            self.set_input(position, joined)

    def cut(self, position: int, axis: int, start: int, stop: int) -> None:
        """Replace an operand with its steps from `start` to `stop`. A `stop` of 0 means the end."""
        self.set_input(position, sliced(self.input(position), axis, start, stop))

    def zero_warm_up(self, position: int, axis: int, lag: int) -> None:
        """Zero the first `lag` steps of an operand, so that they can act as the model's padding."""
        if lag > 0:
            steps = self.input(position)
            is_valid = self.along(self.valid_steps(steps, axis, lag), axis, steps.rank)
            zero = np.zeros((), steps.dtype.numpy)
            self.set_input(position, self.builder.where(is_valid, steps, zero))

    def valid_steps(self, value: Expr, axis: int, lag: int, past: int = 0) -> Expr:
        """Return a mask that is false for the stream's first `lag` steps, and for any before them.

        It covers the chunk and the `past` steps before it. It is made by delaying a signal of ones,
        because a step counter would not survive quantization.
        """
        ones = self.builder.full([value.size(axis)], 1.0, FLOAT32)
        if past + lag:
            _, ones = self.with_past(ones, (past + lag,), 0, "started")
        return sliced(ones, 0, 0, -lag) > 0.5

    def along(self, vector: Expr, axis: int, rank: int) -> Expr:
        """Reshape a vector so that it lies along `axis` of a tensor of this rank."""
        return self.builder.reshape(vector, [-1 if at == axis else 1 for at in range(rank)])

    def new_state(
        self,
        dtype: DType,
        shape: tuple[int | None, ...],
        role: str,
        growing_axis: int | None = None,
        *,
        is_shared: bool = False,
    ) -> Expr:
        """Add a state input, which is zeros in the first call. `update_state` must follow.

        A boolean state is stored as floats. A state that all layers share is named for its role.
        """
        scopes = [part for part in self._node.name.split("/") if not _NON_LAYER_SCOPE.match(part)]
        name = role if is_shared else f"{(scopes[-2:] or ['steps'])[0]}_{role}"
        stored = Type(FLOAT32 if dtype == BOOL else dtype, shape)
        given = self.builder.wrap(placeholder(self._rewriter.names.fresh(name), stored))
        state = given > 0.5 if dtype == BOOL else given
        self._awaiting_update[state] = name, given.value, growing_axis
        return state

    def update_state(self, state: Expr, value: Expr) -> None:
        """Output `value` as what `state` will be in the next call."""
        b, (name, given, growing_axis) = self.builder, self._awaiting_update.pop(state)
        stored = b.cast(value, FLOAT32) if value.dtype == BOOL else value
        output = b.op("Identity", stored).value
        self._states.append(State(name, self._node, given, output, growing_axis=growing_axis))

    def sizes(self, shape: tuple[Exact, ...], steps: Mapping[int, Size]) -> list[Size]:
        """Build a shape with `steps` on its time axes. The others are fixed or batch multiples."""
        source, batch_axis = self._batch_axis
        sizes: list[Size] = []
        for at, size in enumerate(shape):
            if at in steps:
                sizes.append(steps[at])
            elif isinstance(size, int):
                sizes.append(size)
            else:
                sizes.append(self.builder.wrap(source).size(batch_axis) * batch_factor(size))
        return sizes

    def with_past(
        self,
        value: Expr,
        shape: tuple[int | None, ...],
        axis: int,
        role: str,
        most_steps: int | None = None,
    ) -> tuple[Expr, Expr]:
        """Return a new state of this shape, and `value` behind the previous steps that it holds.

        If the shape leaves `axis` open, the state grows with each call, up to `most_steps`.
        """
        b, is_boolean = self.builder, value.dtype == BOOL
        steps = b.cast(value, FLOAT32) if is_boolean else value
        past = self.new_state(steps.dtype, shape, role, axis if shape[axis] is None else None)
        joined = b.concat([past, steps], axis)
        self.update_state(past, sliced(joined, axis, -(shape[axis] or most_steps or 0), 0))
        return past, joined > 0.5 if is_boolean else joined


_NON_LAYER_SCOPE = re.compile(r"(Stateful)?PartitionedCall|Conv2D$|Pad$|einsum(_\d+)?$")
"""A state is named after its layer, so these parts of a node's name are skipped."""


def placeholder(name: str, type: Type) -> Value:
    attrs = Attributes({"shape": ShapeAttr(type.shape)})
    return Node("Placeholder", name, (), [type], attrs).output


def sliced(value: Expr, axis: int, start: int, stop: int) -> Expr:
    """Return the steps from `start` to `stop`. A `stop` of 0 means the end."""
    return value.along(axis, slice(start or None, stop or None)) if start or stop else value
