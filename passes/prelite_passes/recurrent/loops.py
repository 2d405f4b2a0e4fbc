"""Finding a recurrent layer in a plain loop, by proof: nothing is taken from names or op counts."""

from prelite_passes.analysis.counters import counter_starts
from prelite_passes.analysis.flow import invocations
from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Function, Node, Uses, Value
from prelite_passes.ir.types import BOOL, FLOAT32, VARIANT
from prelite_passes.ops.effects import Effect
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.ops.facts import Dim
from prelite_passes.recurrent.algebra import Affine, Atom, Source
from prelite_passes.recurrent.body import Body, Formula, Masked
from prelite_passes.recurrent.counting import trip_count
from prelite_passes.recurrent.matching import Match, match_cell
from prelite_passes.recurrent.naming import layer_name
from prelite_passes.recurrent.projections import with_own_kernel
from prelite_passes.recurrent.recurrence import (
    Mask,
    NotRecurrentError,
    Output,
    Recurrence,
    check_state_size,
)


def carries_state(loop: Node, analysis: Analysis) -> bool:
    if not (inner := invocations(analysis.module, loop)):
        return False
    body = inner[0].function
    return any(
        before is not after and before.type.dtype == FLOAT32
        for before, after in zip(body.arguments, body.body.results, strict=True)
    )


def reads_a_sequence(loop: Node, analysis: Analysis) -> bool:
    """Whether the loop takes steps from the model's data, as a layer does but not a generator."""
    body = (invocations(analysis.module, loop) or [])[0].function
    pairs = zip(body.arguments, body.body.results, strict=True)
    fixed = (before for before, after in pairs if before is after)
    data = {v for v in fixed if v.type.dtype in (FLOAT32, VARIANT) and not analysis[v].constant}
    return any(
        node.op in ("TensorListGetItem", "GatherV2", "StridedSlice", "Slice")
        and node.inputs[0] in data
        and not analysis[node.inputs[1]].constant
        for node in body.body.nodes
    )


def from_loop(function: Function, loop: Node, analysis: Analysis, uses: Uses) -> Recurrence:
    """Return the recurrent layer that a loop computes.

    The loop must have been simplified. If it is not a layer, `NotRecurrentError` gives the reason
    from the match that came closest.
    """
    return with_own_kernel(_Finder(function, loop, analysis, uses).find(), analysis)


class _Finder:
    def __init__(self, function: Function, loop: Node, analysis: Analysis, uses: Uses) -> None:
        self._function, self._loop, self._analysis, self._uses = function, loop, analysis, uses
        inner = [each.function for each in invocations(analysis.module, loop) or ()]
        if not inner or any(each.name not in analysis.owned for each in inner):
            raise NotRecurrentError("its body is shared with other code")
        if analysis.effects.of(loop) == Effect.WRITES or loop in analysis.module.anchors:
            raise NotRecurrentError("it has side effects, or is fetched whole")
        body, condition = inner
        self._arguments, self._results = body.arguments, body.body.results
        for before, after in zip(self._arguments, self._results, strict=True):
            check_state_size(analysis[before].shape if before is not after else ())
        starts = counter_starts(loop, body, analysis)
        self._steps, self._stops_at = trip_count(loop, condition, starts, analysis)
        self._body = Body(loop, body, starts, analysis)
        if not self._body.states:
            raise NotRecurrentError("its state is not a float32 vector for each row of the batch")

    def find(self) -> Recurrence:
        formulas = {s: self._body.formula(self._results[at]) for at, s in self._body.states.items()}
        mask, updates, held = _unmasked(formulas)
        if self._stops_at and (mask is not self._stops_at or held):
            raise NotRecurrentError("its condition may stop it early")
        match = match_cell(updates)
        dims = self._analysis[match.step.value].dims or ()
        time_axis = match.step.time_axis or 0
        steps, batch = dims[time_axis], dims[1 - time_axis]
        if steps != self._steps:
            raise NotRecurrentError("it is not known to take as many steps as its input has")
        self._check_shapes([*match.states, *filter(None, [held])], batch, mask)
        hidden = updates[match.states[0]]
        if held and not _is_output(formulas[held], hidden, mask, held):
            raise NotRecurrentError("it carries a value that is not part of its cell")
        readers, holds = self._readers(match, hidden, mask, held)
        return Recurrence(
            layer_name(self._function, self._loop),
            match.cell,
            match.step.value,
            steps if isinstance(steps, int) else None,
            batch if isinstance(batch, int) else None,
            [state.value for state in match.states],
            [self._analysis[state.value].constant for state in match.states],
            readers,
            time_major=time_axis == 0,
            has_constant_input=self._analysis[match.step.value].constant is not None,
            mask=Mask(mask, held.value if held and holds else None) if mask else None,
        )

    def _check_shapes(self, states: list[Source], batch: Dim, mask: Value | None) -> None:
        sizes = [(self._analysis[state.value].dims or [None])[0] for state in states]
        if mask and mask.type.dtype != BOOL:
            sizes.append((self._analysis[mask].dims or [None])[0])
        elif mask:
            steps, rows, _ = self._analysis[mask].dims or [None] * 3
            sizes.append(rows)
            if isinstance(steps, int) and steps != self._steps:
                raise NotRecurrentError("its mask is not as long as its input")
        if any(
            size != batch and (isinstance(size, int) or isinstance(batch, int)) for size in sizes
        ):
            raise NotRecurrentError("its state or mask is not known to have its input's batch size")

    def _readers(
        self, match: Match, hidden: Affine, mask: Value | None, held: Source | None
    ) -> tuple[dict[Value, Output], bool]:
        """Return the role of each used result, and whether masked steps repeat the last output."""
        roles = dict(zip(match.states, (Output.HIDDEN, Output.CELL), strict=False))
        readers: dict[Value, Output] = {}
        holds = set()
        for position, output in enumerate(self._loop.outputs):
            if not self._is_used(output):
                continue
            if state := self._body.states.get(position):
                readers[output] = roles.get(state, Output.LAST)
                holds |= {True} if state is held else set()
                continue
            emitted, is_whole = self._written_items(position)
            keeps = held is not None and _is_output(emitted, hidden, mask, held)
            if not keeps and not _is_output(emitted, hidden, mask, None):
                raise NotRecurrentError("it emits something other than its new hidden state")
            holds.add(keeps)
            readers |= self._stack_readers(output, is_whole=is_whole)
        if len(holds) > 1:
            raise NotRecurrentError("it emits two different things for a masked step")
        return readers, True in holds

    def _is_used(self, value: Value) -> bool:
        return self._uses.is_used(value) or value in self._analysis.module.fetches

    def _written_items(self, position: int) -> tuple[Formula, bool]:
        """Return what each step writes to a list, and whether the list keeps more than the last."""
        write, first = self._results[position].node, self._loop.inputs[position]
        items = self._analysis[first].items
        is_filled = write.op == "TensorListSetItem" and write.inputs[0] is self._arguments[position]
        if not is_filled or items is None or first.node.op != "TensorListReserve":
            raise NotRecurrentError("it has a result that is neither a state nor its outputs")
        grows = write.attrs.get("resize_if_index_out_of_bounds") and items.length == 0
        is_whole = items.length == self._steps or (grows and not self._stops_at)
        if write.inputs[1] in self._body.step_counters and is_whole:
            return self._body.formula(write.inputs[2]), True
        is_one = items.length == 1 and not self._stops_at
        if is_one and self._analysis[write.inputs[1]].scalar() == 0:
            return self._body.formula(write.inputs[2]), False
        raise NotRecurrentError("it does not write each step's output to that step's place")

    def _stack_readers(self, handle: Value, *, is_whole: bool) -> dict[Value, Output]:
        stacks = self._uses.readers(handle)
        if self._uses.is_returned(handle) or any(node.op != "TensorListStack" for node in stacks):
            raise NotRecurrentError("its list of outputs is used other than by stacking it")
        readers: dict[Value, Output] = {}
        for stack in (node.output for node in stacks):
            lasts = [node for node in self._uses.readers(stack) if self._takes_last(node)]
            readers |= {node.output: Output.LAST for node in lasts}
            is_seen = self._uses.is_returned(stack) or stack.node in self._analysis.module.anchors
            if is_seen or len(lasts) < len(self._uses.readers(stack)):
                readers[stack] = Output.SEQUENCE if is_whole else Output.LAST_AS_SEQUENCE
        return readers

    def _takes_last(self, node: Node) -> bool:
        if node.op != "StridedSlice":
            return False
        bounds = [self._analysis[value].array for value in node.inputs[1:]]
        listed = [array.tolist() for array in bounds if array is not None]
        return len(listed) == 3 and slice_key(node, *listed) == (-1,)


def _unmasked(
    formulas: dict[Source, Formula],
) -> tuple[Value | None, dict[Source, Affine], Source | None]:
    """Split masked formulas into the mask, the updates where it is true, and the held output.

    The held output is the loop value, if any, that only keeps the output for masked steps.
    """
    plain = {state: each for state, each in formulas.items() if isinstance(each, Affine)}
    if len(plain) == len(formulas):
        return None, plain, None
    masked = {state: each for state, each in formulas.items() if isinstance(each, Masked)}
    masks = {each.mask for each in masked.values()}
    if len(masked) != len(formulas) or len(masks) != 1:
        raise NotRecurrentError("its states do not all follow one mask")
    read = _sources([each.taken for each in masked.values()])
    held = [state for state in masked if state not in read]
    updates = {state: each.taken for state, each in masked.items() if state in read}
    if len(held) > 1 or not all(masked[state].skipped.is_just(state) for state in updates):
        raise NotRecurrentError("a masked step does not leave its states as they are")
    return masks.pop(), updates, next(iter(held), None)


def _sources(formulas: list[Affine]) -> set[Source]:
    seen: set[Atom] = set()
    for formula in formulas:
        for atom in formula.terms.keys() - seen:
            seen.add(atom)
            formulas += [part for part in vars(atom).values() if isinstance(part, Affine)]
    return {atom for atom in seen if isinstance(atom, Source)}


def _is_output(formula: Formula, hidden: Affine, mask: Value | None, held: Source | None) -> bool:
    """Whether this is the new hidden state, and on a masked step `held` or else zeros."""
    if mask is None:
        return isinstance(formula, Affine) and formula.equals(hidden)
    if not isinstance(formula, Masked) or formula.mask is not mask:
        return False
    skipped = formula.skipped
    fits = skipped.is_just(held) if held else not skipped.terms and not skipped.bias.any()
    return fits and formula.taken.equals(hidden)
