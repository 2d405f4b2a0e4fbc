"""Making nodes that are right by construction: each is checked against its op's definition.

A fault raises `TypeError` on the line that wrote it.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import (
    Array,
    AttrRef,
    Block,
    DType,
    Function,
    FunctionRef,
    Node,
    NodeList,
    Result,
    Shape,
    ShapeAttr,
    Tensor,
    Type,
    Value,
)
from prelite_passes.ir.definitions import OpDefinition, OpRegistry
from prelite_passes.ir.derived import missing_attributes, port_lengths
from prelite_passes.ir.graph import argument
from prelite_passes.ir.names import Names
from prelite_passes.ir.op_check import find_fault
from prelite_passes.ir.types import BOOL, FLOAT32, INT32, STRING
from prelite_passes.ops.facts import MAX_ELEMENTS, Fact, Joiner, as_dims
from prelite_passes.rewrite.expr import Expr

Operand = Any
"""An `Expr` or a `Value`, an array, a number, or a nested list of numbers and scalars."""

_NATURAL = {"b": BOOL, "i": INT32, "u": INT32, "f": FLOAT32, "S": STRING, "O": STRING}
_FITS = {"b": "b", "i": "iufc", "u": "iufc", "f": "fc", "c": "c", "S": "O", "O": "O"}


@dataclass(eq=False)
class Scope:
    """The block under construction. A value that it reads from outside becomes an argument."""

    made: NodeList
    outer: "Scope | None" = None
    captures: dict[Value, Value] = field(default_factory=dict)
    constants: dict[Hashable, Expr] = field(default_factory=dict)
    """The small constants, each made once, since an unrolled loop asks for them in every step."""


class Emitter:
    def __init__(self, made: NodeList, analysis: Analysis, ops: OpRegistry) -> None:
        self.analysis = analysis
        self.functions: list[Function] = []
        """The bodies of new loops and branches, which are not in a library yet."""
        self._add_function: Callable[[Function], object] = self.functions.append
        self._ops = ops
        self._scope = self._outermost = Scope(made)

    def wrap(self, value: Value) -> Expr:
        """Make an `Expr` of a value of the edited function. A new loop's body may read it too."""
        return Expr(self, self._outermost, value)

    def op(self, op: str, /, *operands: Operand, **attrs: Any) -> Expr:
        """Make a node, and return its first result.

        A number takes the type that the other operands call for.
        """
        return self.results(op, *operands, **attrs)[0]

    def results(self, op: str, /, *operands: Operand, **attrs: Any) -> list[Expr]:
        if (definition := self._ops.get(op)) is None:
            raise TypeError(f"TensorFlow has no op {op}")
        if unknown := attrs.keys() - definition.attributes.keys():
            raise TypeError(f"{op} has no attribute '{min(unknown)}'")
        attrs = {key: tuple(v) if isinstance(v, list) else v for key, v in attrs.items()}
        dtypes = _operand_types(definition, operands, attrs)
        inputs = [self._local(self.expr(*pair)) for pair in zip(operands, dtypes, strict=True)]
        node = self._scope.made.node(op, inputs, (), **attrs)
        types = definition.output_types(missing_attributes(node, _inputs_of(definition)) | attrs)
        if types is None or any(type.dtype is None for type in types):
            raise TypeError(f"{op}: an attribute that gives its results is missing")
        node.outputs = [Value(node, index, type) for index, type in enumerate(types)]
        if fault := find_fault(node, definition):
            raise TypeError(f"{op}: {fault}")
        self.analysis.add(node)
        return self._in_scope(node.outputs)

    def unchecked(
        self, op: str, operands: Sequence[Operand], types: Sequence[Type], /, **attrs: Any
    ) -> list[Expr]:
        """Make a node with given result types, for one of prelite's own ops or a copy of a node."""
        inputs = [self._local(self.expr(each)) for each in operands]
        node = self._scope.made.node(op, inputs, types, **attrs)
        self.analysis.add(node)
        return self._in_scope(node.outputs)

    def expr(self, operand: Operand, dtype: DType | None = None) -> Expr:
        """Make an `Expr` of an operand. `dtype` applies to numbers and arrays, not to an `Expr`."""
        if isinstance(operand, Expr):
            return operand
        if isinstance(operand, Value):
            return self.wrap(operand)
        if (own := _dtype_in(operand)) is not None:
            return self.op("Pack", *(self.expr(each, own) for each in operand), axis=0)
        array, constants = _array(operand, dtype), self._scope.constants
        if array.size > MAX_ELEMENTS or array.dtype.hasobject:
            return self.from_tensor(Tensor.of(array))
        if (key := (array.dtype, array.shape, array.tobytes())) not in constants:
            constants[key] = self.from_tensor(Tensor.of(array))
        return constants[key]

    def from_tensor(self, tensor: Tensor) -> Expr:
        value = self._scope.made.constant(tensor)
        self.analysis.add(value.node)
        return Expr(self, self._scope, value)

    def loop(
        self,
        condition: Callable[..., Expr],
        body: Callable[..., Sequence[Operand]],
        start: Sequence[Operand],
        shapes: Sequence[Shape] | None = None,
        name: str = "lowered",
    ) -> list[Expr]:
        """Make a While. Its values keep their initial shapes, unless `shapes` opens them."""
        first = [self.expr(each) for each in start]
        facts = [Fact(each.fact.dims) for each in first]
        facts = facts if shapes is None else [Fact(as_dims(shape)) for shape in shapes]
        test, step = (
            self._block(each, first, facts) for each in (lambda *xs: [condition(*xs)], body)
        )
        captured = self._share_captures([test, step])
        for before, after in zip(step[1].arguments, step[1].results, strict=False):
            if before.type.dtype != after.type.dtype:
                raise TypeError(f"a loop turns {before.type} into {after.type}")
        step[1].results += step[1].arguments[len(first) :]
        types = [value.type for value in step[1].arguments]
        node = self._scope.made.node(
            "StatelessWhile",
            [*map(self._local, first), *captured],
            types,
            cond=self._function(f"{name}_cond", test[1], [Type(BOOL, ())]),
            body=self._function(f"{name}_body", step[1], types),
            output_shapes=tuple(ShapeAttr(type.shape) for type in types),
        )
        return self._with_facts(node, facts)

    def cond(
        self,
        test: Expr,
        then: Callable[[], Sequence[Operand]],
        otherwise: Callable[[], Sequence[Operand]],
    ) -> list[Expr]:
        """Make an If. Only the branch that is taken runs."""
        blocks = [self._block(make, (), ()) for make in (then, otherwise)]
        captured = self._share_captures(blocks)
        first, second = (block for _, block in blocks)
        if [v.type.dtype for v in first.results] != [v.type.dtype for v in second.results]:
            raise TypeError("the branches give different types")
        facts = [
            Fact(Joiner().join_dims(self.analysis[a].dims, self.analysis[b].dims))
            for a, b in zip(first.results, second.results, strict=True)
        ]
        types = [Type(v.type.dtype, f.shape) for v, f in zip(first.results, facts, strict=True)]
        node = self._scope.made.node(
            "If" if first.control_results or second.control_results else "StatelessIf",
            [self._local(test), *captured],
            types,
            then_branch=self._function("lowered_then", first, types),
            else_branch=self._function("lowered_else", second, types),
        )
        return self._with_facts(node, facts)

    def call(
        self, target: FunctionRef, operands: Sequence[Operand], like: Sequence[Value]
    ) -> list[Expr]:
        """Run a function of the module, whose results have the types of `like`."""
        function = self.analysis.module.functions.get(target.name)
        is_pure = function is not None and not self.analysis.effects.of_function(function)
        op = "PartitionedCall" if is_pure else "StatefulPartitionedCall"
        types = [Type(value.type.dtype) for value in like]
        inputs = [self._local(self.expr(each)) for each in operands]
        node = self._scope.made.node(op, inputs, types, f=target)
        return self._with_facts(node, [Fact(self.analysis[value].dims) for value in like])

    def _block(
        self, make: Callable[..., Sequence[Operand]], like: Sequence[Expr], facts: Sequence[Fact]
    ) -> tuple[Scope, Block]:
        scope = self._scope = Scope(NodeList(Names()), self._scope)
        arguments = [self._argument(scope, x.dtype, f) for x, f in zip(like, facts, strict=True)]
        results = [self._local(self.expr(each)) for each in make(*self._in_scope(arguments))]
        self._scope = scope.outer or scope
        nodes = scope.made.nodes
        effects = [node for node in nodes if (d := self._ops.get(node.op)) and d.is_stateful]
        return scope, Block(arguments, nodes, results, effects)

    def _share_captures(self, blocks: Sequence[tuple[Scope, Block]]) -> list[Value]:
        """Give every block an argument for each value that any of them reads from outside."""
        captured = list(dict.fromkeys(value for scope, _ in blocks for value in scope.captures))
        for scope, block in blocks:
            block.arguments += [self._capture(scope, value) for value in captured]
        return captured

    def _argument(self, scope: Scope, dtype: Any, fact: Fact) -> Value:
        value = argument(scope.made.names.fresh("arg"), Type(dtype))
        self.analysis.assume(value, fact)
        return value

    def _capture(self, scope: Scope, outer: Value) -> Value:
        if outer not in scope.captures:
            scope.captures[outer] = self._argument(scope, outer.type.dtype, self.analysis[outer])
        return scope.captures[outer]

    def _local(self, expr: Expr, scope: Scope | None = None) -> Value:
        scope = scope or self._scope
        if expr.scope is scope:
            return expr.value
        if scope.outer is None:
            raise TypeError("a value from inside a loop is used outside it")
        if scope is self._scope and expr.fact.is_small and (array := expr.constant) is not None:
            return self.from_tensor(Tensor.of(array)).value
        return self._capture(scope, self._local(expr, scope.outer))

    def _function(self, base: str, block: Block, types: Sequence[Type]) -> FunctionRef:
        name = self.analysis.module.functions.fresh_name(base)
        results = [Result(f"result{position}", type) for position, type in enumerate(types)]
        self._add_function(Function(name, [block], results))
        return FunctionRef(name)

    def _with_facts(self, node: Node, facts: Sequence[Fact]) -> list[Expr]:
        for value, fact in zip(node.outputs, facts, strict=False):
            self.analysis.assume(value, fact)
        return self._in_scope(node.outputs[: len(facts)])

    def _in_scope(self, values: Sequence[Value]) -> list[Expr]:
        return [Expr(self, self._scope, value) for value in values]


def _inputs_of(definition: OpDefinition) -> OpDefinition:
    return OpDefinition(definition.inputs, (), definition.defaults, definition.is_stateful)


def _dtype_in(operand: Operand) -> DType | None:
    """The type of the first `Expr` or `Value` in an operand, if it has one."""
    if isinstance(operand, list | tuple):
        return next(filter(None, map(_dtype_in, operand)), None)
    value = operand.value if isinstance(operand, Expr) else operand
    dtype = value.type.dtype if isinstance(value, Value) else None
    return dtype.base if isinstance(dtype, DType) else None


def _operand_types(
    definition: OpDefinition, operands: Sequence[Operand], attrs: dict[str, Any]
) -> list[DType | None]:
    """Return the type that each operand must have, as far as the op and the `Expr`s fix it."""
    lengths = port_lengths(definition.inputs, len(operands), {}, attrs)
    ports = [port for port, n in zip(definition.inputs, lengths, strict=False) for _ in range(n)]
    if len(ports) != len(operands):
        raise TypeError(f"the op needs {len(ports)} operands, and has {len(operands)}")
    bound = dict(attrs)
    for port, operand in zip(ports, operands, strict=True):
        if isinstance(port.type.dtype, AttrRef) and (dtype := _dtype_in(operand)):
            bound.setdefault(port.type.dtype.name, dtype)
    dtypes = (port.type.dtype for port in ports)
    return [bound.get(each.name) if isinstance(each, AttrRef) else each for each in dtypes]


def _array(operand: Operand, dtype: DType | None) -> Array:
    """Make an array. If no type is given, integers are int32 and other real numbers float32."""
    array = np.asarray(operand)
    kind = "i" if not array.size and not isinstance(operand, np.ndarray) else array.dtype.kind
    target = (dtype or _NATURAL.get(kind) or DType.named("complex64")).numpy
    if target is None or target.kind not in _FITS[kind]:
        raise TypeError(f"{operand!r} cannot be {dtype}")
    converted = array.astype(target, copy=False)
    if target.kind in "iu" and not np.array_equal(converted, array):
        raise TypeError(f"{operand!r} does not fit {target}")
    return converted
