"""Following a value into and out of the functions that a node runs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from prelite_passes.analysis.markers import is_marker
from prelite_passes.ir import Function, FunctionRef, Module, Node, Uses, Value, walk
from prelite_passes.ir.calls import branches, named_functions, references
from prelite_passes.ir.opcodes import CALLS, WHILES
from prelite_passes.ir.tfl import opcodes

_State = TypeVar("_State", bound=Hashable)
_MAX_STATES = 16
"""A value is followed in at most this many states, since paths can multiply at every node."""


@dataclass(frozen=True)
class Invocation:
    """A function that a node runs, with the node's operands that become its arguments."""

    function: Function
    operands: list[Value]
    gives_outputs: bool
    """False for a loop's condition, whose result is not the node's."""


def invocations(module: Module, node: Node) -> list[Invocation] | None:
    """Return the functions that a call, If, Case or While runs.

    The result is None for any other node, and for a malformed one.
    """
    if node.op in CALLS:
        targets, operands = [node.attrs.get("f")], node.inputs
    elif node.op in WHILES:
        targets, operands = [node.attrs.get("body"), node.attrs.get("cond")], node.inputs
    elif not (targets := list(branches(node))):
        return None
    else:
        operands = node.inputs[1:]
    found = []
    for position, target in enumerate(targets):
        function = module.functions.get(target.name) if isinstance(target, FunctionRef) else None
        if function is None or function.is_declaration or len(function.blocks) != 1:
            return None
        gives_outputs = not (node.op in WHILES and position)
        expected = len(node.outputs) if gives_outputs else 1
        if (len(function.arguments), len(function.results)) != (len(operands), expected):
            return None
        found.append(Invocation(function, operands, gives_outputs))
    return None if node.op in WHILES and len(operands) != len(node.outputs) else found


def owned_functions(module: Module) -> set[str]:
    """Return the functions that only one node names, and so can take on that node's facts."""
    counts = Counter(name for each in module.all_functions() for _, name in references(each))
    # The object graph calls a signature's function just as the graph's own node does.
    of_signatures = {
        name
        for node, name in (references(module.graph) if module.signatures else ())
        if node not in module.housekeeping
    }
    return {
        function.name
        for function in module.functions
        if counts[function.name] == 1 and (not function.public or function.name in of_signatures)
    }


def entry_functions(module: Module) -> list[Function]:
    """Return where inference starts: a SavedModel's graph, or the graph and public functions."""
    public = [] if module.signatures else [each for each in module.functions if each.public]
    return [module.graph, *public]


def live_nodes(module: Module, function: Function) -> list[Node]:
    """The nodes that inference may run, those in regions too."""
    nodes = walk(function)
    return [n for n in nodes if n not in module.housekeeping] if module.housekeeping else nodes


def inference_functions(module: Module) -> list[Function]:
    """Return the entry functions and all that their calls, branches and loops run."""
    found = entry_functions(module)
    seen = set(found)
    for function in found:
        for node in live_nodes(module, function):
            for callee in _callees(module, node):
                if callee not in seen:
                    seen.add(callee)
                    found.append(callee)
    return found


def _callees(module: Module, node: Node) -> list[Function]:
    """Return the functions that a node of either dialect runs.

    A TFLite subgraph declares all its types, so no facts need to flow into it.
    """
    if node.op in (opcodes.CALL_ONCE, opcodes.COMPOSITE, opcodes.IF, opcodes.WHILE):
        return [module.functions[n] for n in named_functions(node.attrs) if n in module.functions]
    return [invocation.function for invocation in invocations(module, node) or ()]


@dataclass(frozen=True)
class Use:
    """One operand of a node."""

    function: Function
    caller: Node | None
    """The node that runs `function`, unless the search began in that function."""
    node: Node
    position: int

    @property
    def value(self) -> Value:
        return self.node.inputs[self.position]


class Readers:
    """The nodes that read a value, wherever calls, branches and loops take it."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._uses = cache(Uses)

    def of(
        self, function: Function, value: Value, through: frozenset[str]
    ) -> Iterator[tuple[Node, int] | None]:
        """Yield each reader with the operand's position, going on past the ops in `through`.

        None is yielded where the value cannot be followed further, as when a function returns it.
        """
        seen = {value}
        pending: list[tuple[Function, Value, Node | None]] = [(function, value, None)]
        while pending:
            function, value, caller = pending.pop()
            uses = self._uses(function)
            onward: list[tuple[Function, Value, Node | None]] = []
            if uses.is_returned(value) and not _stays_in_loop(function, value, caller, seen):
                yield None
            for node in dict.fromkeys(uses.readers(value)):
                if node in self._module.housekeeping:
                    continue
                inner = invocations(self._module, node)
                for position in (i for i, operand in enumerate(node.inputs) if operand is value):
                    if inner and is_marker(inner[0].function):
                        onward.append((function, node.outputs[position], caller))
                        continue
                    yield node, position
                    if node.op in through or (inner and node.op in WHILES):
                        same = node.op in WHILES or node.op == "IdentityN"
                        outputs = node.outputs[position : position + 1] if same else node.outputs
                        onward += [(function, output, caller) for output in outputs]
                    for each in inner or ():
                        if (at := position - len(node.inputs) + len(each.operands)) >= 0:
                            onward.append((each.function, each.function.arguments[at], node))
            pending += [entry for entry in onward if entry[1] not in seen]
            seen.update(entry[1] for entry in onward)

    def follow(
        self,
        function: Function,
        value: Value,
        state: _State,
        step: Callable[[Use, _State], Iterable[tuple[Value, _State]]],
    ) -> Iterator[tuple[Use, _State]]:
        """Yield each use of the value and of what `step` derives from it, in either dialect.

        `step` gives the values to go on with, each with a state that describes it. They are results
        of the use's node, or arguments of any function that its caller runs.
        """
        states: defaultdict[Value, set[_State]] = defaultdict(set)
        pending: list[tuple[Function, Node | None, Value, _State]] = [
            (function, None, value, state)
        ]
        for function, caller, value, state in pending:
            if state in states[value] or len(states[value]) >= _MAX_STATES:
                continue
            states[value].add(state)
            siblings = _callees(self._module, caller) if caller else []
            function = next((each for each in siblings if value in each.arguments), function)
            for node in dict.fromkeys(self._uses(function).readers(value)):
                if node in self._module.housekeeping:
                    continue
                for position in (i for i, operand in enumerate(node.inputs) if operand is value):
                    callees = _callees(self._module, node)
                    if callees and is_marker(callees[0]):
                        pending.append((function, caller, node.outputs[position], state))
                        continue
                    yield (use := Use(function, caller, node, position)), state
                    if not callees:
                        pending += [(function, caller, *each) for each in step(use, state)]
                    elif is_loop(node):
                        results = node.outputs[position : position + 1]
                        pending += [(function, caller, each, state) for each in results]
                    for each in callees:
                        if (at := position - len(node.inputs) + len(each.arguments)) >= 0:
                            pending.append((each, node, each.arguments[at], state))

    def in_each_function(self, caller: Node, function: Function, argument: Value) -> list[Value]:
        """Return this loop value as an argument of the body, and as one of the condition."""
        at = list(function.arguments).index(argument)
        callees = _callees(self._module, caller)
        return [each.arguments[at] for each in callees if at < len(each.arguments)]


def is_loop(node: Node) -> bool:
    return node.op in WHILES or node.op == opcodes.WHILE


def _stays_in_loop(function: Function, value: Value, caller: Node | None, seen: set[Value]) -> bool:
    """Whether a loop's body returns the value only in the place where it came in."""
    if caller is None or caller.op not in WHILES:
        return False
    pairs = zip(function.arguments, function.body.results, strict=False)
    return all(argument in seen for argument, result in pairs if result is value)
