"""This module holds the states of attention: a step counter, and the keys of earlier calls.

A cache has the latest earlier steps as its last rows. It starts with rows of zeros, which lie
before position 0 and so are hidden, as the warm-up steps are.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType, Value
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.ops.formulas import Exact
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr, Size
from prelite_passes.streaming.attention.subgraph import Role
from prelite_passes.streaming.dependence import Timing
from prelite_passes.streaming.editor import NodeEditor

_STREAM_FILL = -1e30


@dataclass
class Window:
    """A window is the positions of one call: its queries, and the keys that they may see.

    Everything in it is built when it is first asked for, and then shared by all layers.
    """

    start: Value
    """This is the position of the chunk's first step. It is negative during the warm-up."""
    steps: int | Value
    has_warm_up: bool
    length: int | None
    """No position reaches this."""
    left_context: int | None
    grows: bool
    _shared: dict[Hashable, Value] = field(default_factory=dict)
    _first_cache: tuple[Value, int] | None = None

    def shared(self, b: Builder, key: Hashable, build: Callable[[], Expr]) -> Expr:
        """Return what `build` gives. It is called only the first time that `key` is asked for."""
        if key not in self._shared:
            self._shared[key] = build().value
        return b.wrap(self._shared[key])

    def size(self, b: Builder, role: Role) -> Size:
        steps = self.steps if isinstance(self.steps, int) else b.wrap(self.steps)
        return steps if role == Role.QUERY else self._past_rows(b) + steps

    def positions(self, b: Builder, role: Role) -> Expr:
        """Return positions that the model has too, so that they are safe to look up."""
        return self.shared(b, ("positions", role), lambda: self._safe_positions(b, role))

    def is_visible(self, b: Builder) -> Expr:
        """Return a matrix that says for each query whether it sees each key."""
        return self.shared(b, "is_visible", lambda: self._compare_positions(b))

    def mask(self, b: Builder, dtype: DType) -> Expr:
        """Return the matrix that hides keys when it is added to the scores."""

        def build() -> Expr:
            return b.cast((b.cast(self.is_visible(b), FLOAT32) - 1.0) * -_STREAM_FILL, dtype)

        return self.shared(b, ("mask", dtype), build)

    def cached(
        self, editor: NodeEditor, steps: Expr, shape: Sequence[Exact], axis: int, name: str
    ) -> Expr:
        """Return a chunk of this shape behind its earlier steps, which a new state holds."""
        sizes = [size if isinstance(size, int) else None for size in shape]
        sizes[axis] = None if self.grows and self.left_context != 0 else self._fixed_rows()
        if sizes[axis] == 0:
            return steps
        past, joined = editor.with_past(steps, tuple(sizes), axis, name, self.left_context)
        self._first_cache = self._first_cache or (past.value, axis)
        return joined

    def _safe_positions(self, b: Builder, role: Role) -> Expr:
        positions = self._true_positions(b, role)
        if role == Role.KEY or self.has_warm_up:
            positions = b.maximum(positions, 0)
        if self.length and not self.grows:  # Micro and the GPU do not check an index.
            return b.minimum(positions, self.length - 1)
        if self.length and role == Role.QUERY:  # The lookup fails past the capacity.
            return b.gather(np.arange(self.length, dtype=np.int32), positions)
        return positions

    def _compare_positions(self, b: Builder) -> Expr:
        queries = self._true_positions(b, Role.QUERY)
        if self.length and self.grows:
            # The checked positions are read here, so that their lookup runs in every model.
            checked = self.positions(b, Role.QUERY)
            queries = b.minimum(queries, checked) if self.has_warm_up else checked
        last, keys = b.expand(queries, 1), b.expand(self._true_positions(b, Role.KEY), 0)
        first = 0 if self.left_context is None else b.maximum(last - self.left_context, 0)
        return (keys <= last) & (keys >= first)

    def _fixed_rows(self) -> int:
        limits = [self.left_context, self.length and self.length - 1]
        if (rows := min((each for each in limits if each is not None), default=None)) is None:
            raise PreliteError(
                "cannot stream the attention with states of a fixed size: the model has no fixed "
                "length, position table or limited left context",
                hint="export it with a fixed length, or convert it for the interpreter",
            )
        return rows

    def _past_rows(self, b: Builder) -> Size:
        if self._first_cache is None:
            return 0
        state, axis = self._first_cache
        return b.wrap(state).size(axis)

    def _true_positions(self, b: Builder, role: Role) -> Expr:
        def build() -> Expr:
            first = 0 if role == Role.QUERY else -self._past_rows(b)
            return b.op("Range", first, self.size(b, Role.QUERY), 1) + self.start

        return self.shared(b, ("true_positions", role), build)


@dataclass
class Windows:
    """This holds the windows of one stream, and a step counter for each rate."""

    capacity: int | None
    """The stream takes at most this many input steps."""
    grows: bool
    """This says whether a state may have another size in each call."""
    _counters: dict[Hashable, tuple[Value, int | Value]] = field(default_factory=dict)
    _windows: dict[Hashable, Window] = field(default_factory=dict)

    def window(
        self, editor: NodeEditor, chunk: Expr, axis: int, timing: Timing, left_context: int | None
    ) -> Window:
        """Return the window for the sequences of this timing, of which `chunk` is one."""
        b, key = editor.builder, (timing.rate, timing.lag, left_context)
        if timing.rate not in self._counters:
            counter, steps = (
                editor.new_state(INT32, (1,), "position", is_shared=True),
                chunk.size(axis),
            )
            editor.update_state(counter, counter + steps)
            steps_value = steps if isinstance(steps, int) else steps.value
            self._counters[timing.rate] = counter.value, steps_value
        if key not in self._windows:
            given, count = self._counters[timing.rate]
            start = (b.wrap(given) - timing.lag).value if timing.lag else given
            length = self.capacity and int(self.capacity * timing.rate) - timing.lag
            window = Window(start, count, timing.lag > 0, length, left_context, self.grows)
            self._windows[key] = window
        return self._windows[key]
