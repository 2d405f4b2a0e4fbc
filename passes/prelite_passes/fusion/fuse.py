"""A fused function under construction. Appending costs only as much as what is appended."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from prelite_passes.analysis.effects import Effects
from prelite_passes.errors import PreliteError
from prelite_passes.fusion.signatures import Ends
from prelite_passes.ir import (
    Attributes,
    Block,
    Function,
    Module,
    Node,
    NodeList,
    Result,
    Type,
    Value,
    walk,
)
from prelite_passes.ir.builder import Builder  # noqa: TID251
from prelite_passes.ir.clone import Cloner, clone_function
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.names import Names
from prelite_passes.ir.rewriter import gate
from prelite_passes.ir.traversal import ancestors, dependencies, nested_blocks
from prelite_passes.ops.effects import Effect
from prelite_passes.rewrite.splice import chain_effects

_SHARED_ATTRIBUTES = ("_tf_data_function", "_construction_context")
_STATEFUL = "signature.is_stateful"


@dataclass
class Side:
    """A private copy of one of the two functions, as a strategy sees it."""

    function: Function
    """The original function, which stays as it is."""
    arguments: list[Value]
    """The copy's arguments, without the captured inputs."""
    captured: list[Value]
    nodes: list[Node]
    results: list[Value]
    control_results: list[Node]
    ordered: bool


@dataclass(frozen=True)
class Strategy:
    """How two functions become one. Vary a ready-made one with `dataclasses.replace`."""

    signature: Callable[[Side, Side], Sequence[Value]]
    """The arguments of the fused function. Captured inputs follow them."""
    inputs: Callable[[Side, Side], Sequence[Value]]
    """What feeds each argument of the second function."""
    outputs: Callable[[Side, Side], Sequence[Value]]
    """What is returned. By then, the second side's results are those that `join` gave."""
    join: Callable[["Fusion", Side, Sequence[Value]], Sequence[Value]]
    """Adds the nodes that run the second function on these operands, and gives its results."""
    needs: Callable[[Ends, Ends], str | None] = lambda first, second: None
    """Returns the reason why the two functions do not fit, or None."""


class Fusion:
    """A fused function that is being built.

    It starts as a copy of one function. `append` fuses one more into it, and `finish` ends it.

    Each function comes with a key for each of its captured inputs, which are its last arguments.
    Inputs with equal keys share an argument, so that a variable gets no second name.
    """

    def __init__(
        self, module: Module, effects: Effects, first: Function, keys: Sequence[Hashable]
    ) -> None:
        self.module = module
        self.effects = effects
        self.captures: dict[Hashable, Value] = {}
        self._names = Names()
        self._types: dict[Value, Type] = {}
        self._attrs = {key: first.attrs[key] for key in _SHARED_ATTRIBUTES if key in first.attrs}
        self._unfinished: list[Node] = []
        """What has to end before the next function's effects begin."""
        start, captured = self._copy(first, keys)
        self.first = Side(first, start.arguments, captured, [], [], [], start.ordered)
        self.first.results = self.inline(start, [*start.arguments, *captured])
        self._types.update(zip(self.first.results, Ends.of(first).results, strict=True))

    def builder(self) -> NodeList:
        """Return a builder for a strategy's own nodes, which it then passes to `add`."""
        return Builder(self._names)  # Released strategies may call its further methods.

    def append(self, second: Function, keys: Sequence[Hashable], strategy: Strategy) -> None:
        first = self.first
        ends = Ends([v.type for v in first.arguments], [self._type(v) for v in first.results])
        if reason := strategy.needs(ends, Ends.of(second, len(keys))):
            raise refusal(first.function, second, reason)
        side, captured = self._copy(second, keys)
        arguments = list(strategy.signature(first, side))
        operands = list(strategy.inputs(first, side))
        if len(operands) != len(side.arguments):
            reason = f"the strategy feeds {len(operands)} of {len(side.arguments)} arguments"
            raise refusal(first.function, second, reason)
        start = len(first.nodes)
        side.results = list(strategy.join(self, side, [*operands, *captured]))
        self._types.update(zip(side.results, Ends.of(second).results, strict=False))
        results = list(strategy.outputs(first, side))
        self._keep_dropped_results(results, set(first.nodes[start:]))
        first.arguments, first.results = arguments, results
        for key in _SHARED_ATTRIBUTES:
            if self._attrs.get(key) != second.attrs.get(key):
                self._attrs.pop(key, None)

    def inline(self, side: Side, operands: Sequence[Value]) -> list[Value]:
        """The usual `join`: the side's nodes become the fused function's own."""
        cloner = Cloner(dict(zip([*side.arguments, *side.captured], operands, strict=True)))
        nodes = cloner.clone_nodes(side.nodes)
        for node in nodes:
            node.controls = [control for control in node.controls if control.op != ARGUMENT]
        required = [cloner.nodes[node] for node in side.control_results if node in cloner.nodes]
        if self.first.ordered and not side.ordered:
            self._leave_program_order()
        elif side.ordered and not self.first.ordered:
            required += self._order_explicitly(nodes)
        self.add(nodes, required)
        return [cloner.values[value] for value in side.results]

    def add(self, nodes: Sequence[Node], required: Sequence[Node] = ()) -> None:
        """Add nodes whose effects follow all earlier ones. The `required` ones always run."""
        first = self.first
        effectful = [node for node in nodes if self.effects.of(node) != Effect.NONE]
        if not first.ordered:
            # Results count too: where one fails to compute, the second function never started.
            computed = [value.node for value in first.results if value.node.op != ARGUMENT]
            if effectful and (earlier := [*self._unfinished, *computed]):
                barrier = self.builder().node("NoOp", (), ())
                barrier.wait_for(earlier)
                gate(nodes, [barrier])
                first.nodes.append(barrier)
                self._unfinished = []
            first.control_results += required
        self._unfinished += [*effectful, *required]
        first.nodes += nodes

    def finish(self, name_prefix: str) -> Function:
        """Add the fused function to the library."""
        first = self.first
        arguments = [*first.arguments, *self.captures.values()]
        required = list(dict.fromkeys(first.control_results))
        body = Block(arguments, first.nodes, first.results, required, first.ordered)
        known = {*body.nodes, *(value.node for value in arguments)}
        used = [value for node in body.nodes for value in node.inputs]
        if stray := next((v for v in (*used, *body.results) if v.node not in known), None):
            raise PreliteError(
                f"cannot make '{name_prefix}' from '{first.function.name}': the strategy uses "
                f"'{stray.node.name or stray.node.op}' but leaves it out of the function"
            )
        results = [
            Result(self._names.fresh(f"result{position}"), self._type(value))
            for position, value in enumerate(body.results)
        ]
        name = self.module.functions.fresh_name(name_prefix)
        location = first.function.location
        fused = Function(name, [body], results, Attributes(self._attrs), location=location)
        return self.module.functions.add(fused)

    def _type(self, value: Value) -> Type:
        return self._types.get(value, value.type)

    def _copy(self, function: Function, keys: Sequence[Hashable]) -> tuple[Side, list[Value]]:
        """Return a copy of the function with unused names, and the arguments for its captures."""
        copy = clone_function(function, function.name)
        self._rename(copy)
        if _STATEFUL in function.attrs:
            self._attrs[_STATEFUL] = function.attrs[_STATEFUL]
        body = copy.body
        for value in body.arguments:
            value.node.origin = None  # Its alias number means nothing beside another function's.
        count = len(body.arguments) - len(keys)
        own, captured = body.arguments[:count], body.arguments[count:]
        shared = [self.captures.setdefault(*pair) for pair in zip(keys, captured, strict=True)]
        required = body.control_results
        side = Side(function, own, captured, body.nodes, body.results, required, body.ordered)
        return side, shared

    def _rename(self, copy: Function) -> None:
        arguments = [v.node for block in nested_blocks(copy.blocks) for v in block.arguments]
        nodes = [node for node in (*arguments, *walk(copy)) if node.name]
        clashing = [node for node in nodes if node.name in self._names]
        for node in nodes:
            self._names.reserve(node.name)
        groups = {}
        for node in clashing:
            old, node.name = node.name, self._names.fresh(node.name)
            groups[f"loc:@{old}"] = f"loc:@{node.name}"
        frames: dict[str, str] = {}
        for node in walk(copy):
            if groups and isinstance(colocated := node.attrs.get("_class"), tuple):
                node.attrs["_class"] = tuple(groups.get(group, group) for group in colocated)
            if node.op.endswith("Enter") and (frame := node.attrs.get("frame_name")):
                if frame not in frames:
                    frames[frame] = self._names.fresh(frame)
                node.attrs["frame_name"] = frames[frame]

    def _leave_program_order(self) -> None:
        self.first.ordered = False
        self.first.control_results += self._order_explicitly(self.first.nodes)

    def _order_explicitly(self, nodes: Sequence[Node]) -> list[Node]:
        chain_effects(nodes, self.effects)
        return [node for node in nodes if self.effects.of(node) == Effect.WRITES]

    def _keep_dropped_results(self, results: Sequence[Value], added: set[Node]) -> None:
        """A result that nothing reads any more is still computed, since that can fail."""
        first = self.first
        live = ancestors(
            (value.node for value in results), lambda n: dependencies(n) if n in added else ()
        )
        dropped = [v.node for v in first.results if v.node not in live and v.node.op != ARGUMENT]
        if dropped and first.ordered:  # Program order has no way to say that a pure op must run.
            self._leave_program_order()
        first.control_results += dropped
        self._unfinished += dropped


def refusal(first: Function, second: Function, reason: str) -> PreliteError:
    message = f"cannot fuse '{first.name}' with '{second.name}': {reason}"
    return PreliteError(message, str(second.location or ""))
