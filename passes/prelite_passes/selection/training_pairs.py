"""Swapping a forward call and its backward calls together.

A forward function returns its results and then the intermediates that it saves. Its backward
function takes the gradients of those results and then the same intermediates.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from prelite_passes.analysis.interfaces import kind_of
from prelite_passes.ir import Function, Module, Node, Rewriter, Type, Uses, Value
from prelite_passes.ir.calls import callee_name, retarget
from prelite_passes.ir.opcodes import DERIVED_ATTRIBUTES
from prelite_passes.ir.types import types_compatible


class PairError(Exception):
    """Why a pair cannot be swapped."""


def _origin(value: Value) -> Value:
    seen = set()
    while value.node.op == "Identity" and value.node.inputs and value not in seen:
        seen.add(value)
        value = value.node.inputs[0]
    return value


@dataclass(frozen=True)
class TrainingPair:
    module: Module
    function: Function
    forward: Node
    backwards: Sequence[Node]

    @staticmethod
    def around(
        module: Module, function: Function, forward: Node, calls: Sequence[Node]
    ) -> "TrainingPair":
        """Return the pair of one forward call.

        `calls` are all the forward and backward calls in `function`.
        """
        name = callee_name(forward) or ""
        partner = module.functions[name].attrs["backward_function_name"]
        is_alone = sum(callee_name(call) == name for call in calls) == 1
        backwards = [
            call
            for call in calls
            if callee_name(call) == partner
            and (is_alone or any(_origin(value).node is forward for value in call.inputs[-1:]))
        ]
        return TrainingPair(module, function, forward, backwards)

    def swap(self, forward: Function, backward: Function | None, results: int | None) -> None:
        """Point the pair's calls at these functions, or raise `PairError`.

        `results` is how many of the forward call's outputs are not intermediates, if that is known.
        """
        uses = Uses(self.function)
        count = self._count_results(uses) if results is None else results
        saved = self.forward.outputs[count:]
        new_types = [result.type for result in forward.results]
        kept = zip(self.forward.outputs[:count], new_types, strict=False)
        if len(new_types) < count or not all(types_compatible(v.type, type) for v, type in kept):
            raise PairError(f"'{forward.name}' does not begin with the same {count} results")
        routes = [self._route(value, uses) for value in saved]
        for call in self.backwards:
            _check_backward(call, backward, saved, new_types[count:])
        self._retype_forward(count, new_types[count:], routes)
        _repoint(self.forward, forward)
        fresh = self.forward.outputs[count:]
        for call in self.backwards if backward else ():
            first = len(call.inputs) - len(saved)
            for value in call.inputs[first + len(fresh) :]:
                call.wait_for([value.node] if value.node is not self.forward else [])
            call.inputs = [*call.inputs[: first + len(fresh)], *fresh[len(saved) :]]
            _repoint(call, backward or forward)
        with Rewriter(self.module, self.function) as rewriter:
            for copy in (copy for route in routes[len(fresh) :] for copy in route):
                copy.outputs = []
                rewriter.substitute(copy, [], [copy.inputs[0].node, *copy.controls])

    def _count_results(self, uses: Uses) -> int:
        outputs = self.forward.outputs
        if not self.backwards:
            return max((value.index + 1 for value in outputs if uses.is_used(value)), default=0)
        pairs = zip(reversed(outputs), reversed(self.backwards[0].inputs[1:]), strict=False)
        matches = [_origin(given) is output for output, given in pairs]
        return len(outputs) - [*matches, False].index(False)

    def _route(self, value: Value, uses: Uses) -> list[Node]:
        """The Identity nodes that carry an intermediate, which nothing else may read."""
        values = [value]
        for each in values:
            readers = [node for node in uses.readers(each) if node not in self.backwards]
            is_fetched = each in self.module.fetches
            if is_fetched or uses.is_returned(each) or any(n.op != "Identity" for n in readers):
                raise PairError("what it saves for its backward call is used elsewhere")
            values += [node.output for node in readers]
        return [each.node for each in values[1:]]

    def _retype_forward(self, count: int, types: Sequence[Type], routes: list[list[Node]]) -> None:
        outputs = self.forward.outputs
        del outputs[count + len(types) :]
        outputs += [
            Value(self.forward, i, types[i - count])
            for i in range(len(outputs), count + len(types))
        ]
        for value, type, route in zip(outputs[count:], types, routes, strict=False):
            value.type = type
            for copy in route:
                copy.output.type = type
                copy.attrs = copy.attrs.without("T", "_output_shapes")


def pair_calls(
    module: Module, function: Function, calls: Sequence[Node]
) -> tuple[list[TrainingPair], list[Node]]:
    """The pairs among a function's forward and backward calls, and the backward calls left over."""
    pairs = [
        TrainingPair.around(module, function, call, calls)
        for call in calls
        if kind_of(module.functions[callee_name(call) or ""]) == "forward"
    ]
    paired = {call for pair in pairs for call in (pair.forward, *pair.backwards)}
    return pairs, [call for call in calls if call not in paired]


def _check_backward(
    call: Node, twin: Function | None, saved: Sequence[Value], types: Sequence[Type]
) -> None:
    if twin is None:
        raise PairError("the twin's backward function is not in the library")
    first = len(call.inputs) - len(saved)
    if first < 0 or [_origin(value) for value in call.inputs[first:]] != list(saved):
        raise PairError("its backward call does not take what it saves, in order")
    given = [*(value.type for value in call.inputs[:first]), *types]
    wanted = [value.type for value in twin.arguments]
    if len(given) != len(wanted) or not all(map(types_compatible, given, wanted)):
        raise PairError(f"'{twin.name}' does not take what its forward function saves")


def _repoint(call: Node, callee: Function) -> None:
    retarget(call, callee.name)
    call.attrs = call.attrs.without(*DERIVED_ATTRIBUTES)
