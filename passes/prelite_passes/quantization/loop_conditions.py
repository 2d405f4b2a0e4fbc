"""Finding the floats that decide when a loop ends.

Rounded, a counter's step may vanish or a residual may never fall below its limit, and then the loop
does not end. So no mode of quantization touches them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from prelite_passes.ir import Function, Module, Node, Value
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ops.tfl import named
from prelite_passes.quantization.kernels import WEIGHTED
from prelite_passes.quantization.ranges import KEEP_FLOAT

_SHAPE_READERS = named("rank shape")
_LESS, _GREATER = named("less less_equal"), named("greater greater_equal")
_COUNTER_TYPES = ("int32", "int64")
_LAYERS = {*WEIGHTED, *named("batch_matmul conv_3d conv_3d_transpose"), opcodes.FUSED_LSTM}


@dataclass
class ConditionFloats:
    nodes: set[Node] = field(default_factory=set)
    """The ops on floats, and the float constants, that some loop's condition depends on."""
    carried: set[Value] = field(default_factory=set)
    """The results of loops at the positions that have to carry floats."""
    loops: list[Node] = field(default_factory=list)
    """The loops whose conditions depend on floats."""


def condition_floats(module: Module) -> ConditionFloats:
    """Find the float ops and values that decide when the module's loops end.

    Outside all loops, only the float arithmetic after the last layer counts, which finds a step
    size or a limit. What earlier layers compute is data to the loop, which ends on it as it does on
    any other input. The same holds inside a loop that an integer counter ends in any case, such as
    one that generates tokens up to a length.
    """
    found = ConditionFloats()
    if loops := [node for node in opcodes.all_operators(module) if node.op == opcodes.WHILE]:
        flow = _Flow(module)
        for loop in loops:
            condition, body = (module.functions[loop.attrs[key].name] for key in ("cond", "body"))
            values = flow.behind(condition.body.results, is_bounded=_is_bounded(condition, body))
            if floats := [value for value in values if tensors.is_float(value)]:
                found.loops.append(loop)
                found.carried.update(value for value in floats if value.node.op == opcodes.WHILE)
                found.nodes.update(value.node for value in values if _is_on_floats(value.node))
    return found


def keep_conditions_in_float(module: Module) -> None:
    """Mark the ops that decide when a loop ends, so that the passes for weights leave them float.

    The loops that carry such floats are marked too.
    """
    found = condition_floats(module)
    for node in (*found.nodes, *(value.node for value in found.carried)):
        if node.op not in opcodes.PSEUDO_OPS:
            node.attrs[KEEP_FLOAT] = True


def _is_bounded(condition: Function, body: Function) -> bool:
    """Return whether the loop runs only while a rising integer is below a limit that stays."""
    changes = zip(body.arguments, body.body.results, strict=False)
    carried = dict(zip(condition.arguments, changes, strict=False))
    pending = [condition.body.results[0].node]
    for test in pending:
        if test.op in ("tfl.logical_and", "tfl.reshape"):
            pending += (value.node for value in test.inputs)
        elif test.op in _LESS | _GREATER:
            counter, limit = test.inputs if test.op in _LESS else reversed(test.inputs)
            stays = tensors.is_constant(limit) or len({*carried.get(limit, ())}) == 1
            if stays and counter in carried and _rises(*carried[counter]):
                return True
    return False


def _rises(before: Value, after: Value) -> bool:
    """Return whether an iteration adds a positive whole number to the value."""
    others = [value for value in after.node.inputs if value is not before]
    if after.node.op != "tfl.add" or len(others) != 1:
        return False
    step = tensors.stored_array(others[0])
    return step is not None and str(after.type.dtype) in _COUNTER_TYPES and bool((step > 0).all())


def _is_on_floats(node: Node) -> bool:
    has_floats = any(map(tensors.is_float, (*node.inputs, *node.outputs)))
    return has_floats and node.op not in (ARGUMENT, opcodes.WHILE, *_SHAPE_READERS)


class _Flow:
    """Follows values back through ops, calls, loop iterations and variables."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._passed: dict[Value, list[Value]] = {}
        """For a function's argument, the values that its callers may give it."""
        self._assigned: dict[object, list[Value]] = {}
        self._inside: set[Node] = set()
        """The nodes of all functions that a loop or a branch runs."""
        for node in opcodes.all_operators(module):
            if node.op == "tfl.assign_variable":
                self._assigned.setdefault(_variable_of(node), []).append(node.inputs[1])
            for function in opcodes.subgraphs_of(module, node):
                self._add_call(node, function)

    def _add_call(self, node: Node, function: Function) -> None:
        # A loop's result stands for its position, and leads to both of its sources.
        given = node.outputs if node.op == opcodes.WHILE else node.inputs[node.op == opcodes.IF :]
        for argument, value in zip(function.arguments, given, strict=False):
            self._passed.setdefault(argument, []).append(value)
        self._inside.update(function.body.nodes, (each.node for each in function.arguments))

    def behind(self, values: list[Value], *, is_bounded: bool) -> set[Value]:
        found, pending = set(values), list(values)
        while pending:
            sources = self._sources(pending.pop())
            new = {value for value in sources if self._counts(value, is_bounded)} - found
            found |= new
            pending += new
        return found

    def _counts(self, value: Value, is_bounded: bool) -> bool:
        if value.node in self._inside or value.node.op == opcodes.WHILE:
            return not (is_bounded and value.node.op in _LAYERS)
        return tensors.is_float(value) and value.node.op not in _LAYERS

    def _sources(self, value: Value) -> Iterator[Value]:
        node = value.node
        if node.op == opcodes.WHILE:
            yield node.inputs[value.index]
            yield self._module.functions[node.attrs["body"].name].body.results[value.index]
        elif callees := opcodes.subgraphs_of(self._module, node):
            yield from node.inputs[: node.op == opcodes.IF]
            yield from (v for each in callees for v in each.body.results[value.index :][:1])
        elif node.op == "tfl.read_variable":
            yield from self._assigned.get(_variable_of(node), ())
        elif node.op not in _SHAPE_READERS:
            yield from self._passed.get(value, node.inputs)


def _variable_of(access: Node) -> object:
    """The variable's name. All handles that are passed into functions count as one variable."""
    return access.inputs[0].node.attrs.get("shared_name")
