"""The facts about one node's outputs, given those about its operands."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from prelite_passes.analysis.tflite_facts import as_counterpart
from prelite_passes.ir import Array, DType, Node, Shape, ShapeAttr, Tensor
from prelite_passes.ir.calls import named_functions
from prelite_passes.ir.opcodes import CONSTANTS, FRAME_OPS, IDENTITIES, PLACEHOLDERS
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.types import INT32, INT64, RESOURCE, VARIANT, is_static, refine_shape
from prelite_passes.ops import evaluation, lists, shapes, tfl
from prelite_passes.ops.arity import takes
from prelite_passes.ops.dimensions import UnknownError
from prelite_passes.ops.effects import Effect, effect_of
from prelite_passes.ops.facts import UNKNOWN, Dims, Fact, Symbol, as_dims, refined
from prelite_passes.ops.families import FILLERS, REDUCTIONS
from prelite_passes.pipeline import Context

_MAX_CONSTANT_DEPTH = 64
"""The limit on a chain of constants, which are computed on demand by recursion."""


def declared_shapes(node: Node) -> list[Shape]:
    """What the file says of the shapes of the node's outputs."""
    shapes = [value.type.shape for value in node.outputs]
    hints = (node.attrs.get("shape"),) if node.op == "EnsureShape" else None
    if node.op in ("IteratorGetNext", "IteratorGetNextSync"):
        hints = node.attrs.get("output_shapes")
    hints = hints or node.attrs.get("_output_shapes")
    if not isinstance(hints, tuple) or len(hints) != len(shapes):
        return shapes
    return [
        refine_shape(shape, hint.shape)
        if isinstance(hint, ShapeAttr) and (shape is None or len(shape) == len(hint.shape or shape))
        else shape
        for shape, hint in zip(shapes, hints, strict=True)
    ]


def with_hint(fact: Fact, shape: Shape) -> Fact:
    dims = refined(fact.dims, shape)
    return fact if dims == fact.dims else replace(fact, dims=dims)


class NodeFacts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._answers: dict[tuple[Any, ...], list[Shape] | None] = {}

    def infer(self, node: Node, inputs: Sequence[Fact]) -> list[Fact]:
        hints = declared_shapes(node)
        if node.op.startswith(opcodes.PREFIX):
            return self._infer_tflite(node, inputs, hints)
        facts = self._special(node, inputs)
        if facts is None or len(facts) != len(hints):
            dims = self._dims(node, inputs, hints)
            facts = [Fact(refined(each, hint)) for each, hint in zip(dims, hints, strict=True)]
            return self._with_values(node, inputs, facts)
        return list(map(with_hint, facts, hints))

    def _infer_tflite(self, node: Node, inputs: Sequence[Fact], hints: list[Shape]) -> list[Fact]:
        """Infer the facts about a `tfl` node's outputs.

        A quantized constant gets no value, so that no rule mistakes its integers for real numbers.
        """
        if node.op == opcodes.CONSTANT and isinstance(tensor := node.attrs.get("value"), Tensor):
            is_plain = len(hints) == 1 and not node.output.type.quantization and tensor.dtype.numpy
            return [Fact(as_dims(hint), tensor if is_plain else None) for hint in hints]
        if node.op == "tfl.unsorted_segment_prod" and (merged := _merged_sizes(node, inputs)):
            return [merged]
        found = as_counterpart(node, inputs)
        subject, operands = found or (node, inputs)
        dims = by_rule(subject, operands) or [None] * len(hints)
        facts = [Fact(refined(each, hint)) for each, hint in zip(dims, hints, strict=True)]
        return (
            self._with_values(subject, operands, facts) if found and tfl.is_plain(node) else facts
        )

    def _special(self, node: Node, inputs: Sequence[Fact]) -> list[Fact] | None:
        op = node.op
        if op in CONSTANTS and isinstance(tensor := node.attrs.get("value"), Tensor):
            return [Fact(as_dims(tensor.shape), tensor)]
        if op in IDENTITIES or op == "EnsureShape":
            return list(inputs)
        if op == "ReadVariableOp" and inputs:
            return [inputs[0].target or UNKNOWN]
        if op == "VarHandleOp" and isinstance(shape := node.attrs.get("shape"), ShapeAttr):
            return [Fact((), target=Fact(as_dims(shape.shape)))]
        if op in lists.RULES:
            rule = lists.RULES[op]
            return rule(node, *inputs) if takes(rule, 1 + len(inputs)) else None
        if op in FRAME_OPS or op in PLACEHOLDERS or op == "PlaceholderWithDefault":
            return [UNKNOWN] * len(node.outputs)
        return None

    def _dims(self, node: Node, inputs: Sequence[Fact], hints: list[Shape]) -> list[Dims]:
        found: list[Dims] | None = None
        if (rule := shapes.RULES.get(node.op)) and takes(rule, 1 + len(inputs)):
            found = by_rule(node, inputs)
        elif _may_learn_more(hints, inputs) and (asked := self._ask_shapes(node, inputs)):
            found = list(map(as_dims, asked))
        return found if found and len(found) == len(hints) else [None] * len(hints)

    def _ask_shapes(self, node: Node, inputs: Sequence[Fact]) -> list[Shape] | None:
        dtypes = [value.type.dtype for value in (*node.inputs, *node.outputs)]
        if not all(isinstance(d, DType) and d not in (RESOURCE, VARIANT) for d in dtypes):
            return None
        if all(fact.dims is None for fact in inputs) or node.regions or named_functions(node.attrs):
            return None
        if self._context.ops.get(node.op) is None:
            return None
        shapes = tuple(fact.shape for fact in inputs)
        constants = [
            fact.array if fact.is_small and value.type.dtype in (INT32, INT64) else None
            for fact, value in zip(inputs, node.inputs, strict=True)
        ]
        attrs = [(key, node.attrs[key]) for key in node.attrs if key[0] != "_" and key != "name"]
        values = tuple(None if each is None else each.tobytes() for each in constants)
        key = (node.op, repr(attrs), tuple(dtypes), shapes, values)
        if key not in self._answers:
            self._answers[key] = self._context.tensorflow.infer_shapes(node, shapes, constants)
        return self._answers[key]

    def _with_values(self, node: Node, inputs: Sequence[Fact], facts: list[Fact]) -> list[Fact]:
        if not facts or not inputs or not isinstance(dtype := node.output.type.dtype, DType):
            return facts
        if node.op in FILLERS and (sizes := facts[0].sizes) is not None and dtype.numpy:
            return [Fact.of(np.broadcast_to(np.array(FILLERS[node.op], dtype.numpy), sizes))]
        if node.op == "ResourceGather" and not node.attrs.get("batch_dims"):
            axis = Node("Const", types=[node.inputs[1].type]).output
            node = Node("GatherV2", "", [node.output, node.inputs[1], axis], [node.output.type])
            inputs = [inputs[0].target or UNKNOWN, inputs[1], Fact.of(np.array(0))]
        if all(fact.constant for fact in inputs) and self._is_pure(node):
            return self._constants(node, inputs, facts)
        if dtype in (INT32, INT64) and all(fact.is_small for fact in facts):
            elements = self._elements(node, inputs)
            if elements is not None and len(elements) == len(facts):
                return [_fact_of_elements(each, dtype) for each in elements]
        return facts

    def _elements(self, node: Node, inputs: Sequence[Fact]) -> list[Array] | None:
        return _moved_elements(node, inputs)

    def _is_pure(self, node: Node) -> bool:
        if node.op in tfl.BY_COUNTERPART:  # A TFLite file need not load TensorFlow's list of ops.
            return True
        is_pure = effect_of(node.op, self._context.ops) == Effect.NONE
        return is_pure and not named_functions(node.attrs)

    def _constants(self, node: Node, inputs: Sequence[Fact], facts: list[Fact]) -> list[Fact]:
        depth = 1 + max(fact.depth for fact in inputs)
        dtypes = [v.type.dtype for v in node.outputs if isinstance(v.type.dtype, DType)]
        if depth > _MAX_CONSTANT_DEPTH or len(dtypes) != len(facts) or VARIANT in dtypes:
            return facts

        @cache
        def outputs() -> list[Array] | None:
            arrays = [array for fact in inputs if (array := fact.array) is not None]
            if len(arrays) != len(inputs):
                return None
            return evaluation.evaluate(node, arrays) or self._context.tensorflow.evaluate(
                node, arrays
            )

        def output(index: int) -> Array | None:
            return None if (arrays := outputs()) is None else arrays[index]

        return [
            Fact(fact.dims, Tensor(dtype, fact.shape, partial(output, index)), depth=depth)
            for index, (fact, dtype) in enumerate(zip(facts, dtypes, strict=True))
        ]


def by_rule(
    node: Node, inputs: Sequence[Fact], rules: Mapping[str, shapes.Rule] = shapes.RULES
) -> list[Dims] | None:
    """The dimensions of each result, if the op has a shape rule and that rule can tell."""
    rule = rules.get(node.op) or tfl.SHAPE_RULES.get(node.op)
    if rule is None or not takes(rule, 1 + len(inputs)):
        return None
    try:
        result = rule(node, *inputs)
    except UnknownError:
        return None
    found = result if isinstance(result, list) else [result]
    return found if len(found) == len(node.outputs) else None


def _may_learn_more(hints: Sequence[Shape], inputs: Sequence[Fact]) -> bool:
    """Whether the declared shapes leave anything open that inference could find.

    An open batch in a result does not count if the first operand has one too.
    """
    has_open_batch = bool(inputs) and (inputs[0].shape or (0,))[0] is None
    return not all(is_static(hint and hint[has_open_batch:]) for hint in hints)


def _moved_elements(node: Node, inputs: Sequence[Fact]) -> list[Array] | None:
    """Follow sizes through the small integer tensors in which graphs compute shapes."""
    op, dims = node.op, inputs[0].dims
    if op in ("Shape", "Rank", "Size"):
        if dims is None:
            return None
        sizes = inputs[0].sizes
        answers = {"Shape": dims, "Rank": len(dims), "Size": sizes and math.prod(sizes)}
        return [np.array(1 if op == "Size" and not dims else answers[op], object)]
    if not all(value.type.dtype in (INT32, INT64) for value in node.inputs):
        return None
    arrays = [array for fact in inputs if (array := fact.partial()) is not None]
    if len(arrays) != len(inputs):
        return None
    if op == "Cast" or (op in REDUCTIONS and not arrays[0].ndim):
        return arrays[:1]
    if op == "StridedSlice" and not all(fact.constant for fact in inputs[1:]):
        return None  # An unknown bound would be taken for an absent one.
    return evaluation.apply(node, arrays) if op in evaluation.MOVEMENTS else None


def _merged_sizes(node: Node, inputs: Sequence[Fact]) -> Fact | None:
    """Return the fact about a product of segments of a shape, or None.

    The converter computes the shapes of an einsum in this way.
    """
    if len(inputs) != 3 or len(node.outputs) != 1 or node.output.type.dtype != INT32:
        return None
    sizes, segments, count = inputs[0].elements, inputs[1].array, inputs[2].scalar()
    if sizes is None or segments is None or not isinstance(count, int):
        return None
    if sizes.ndim != 1 or sizes.shape != segments.shape or not 0 < count <= len(sizes):
        return None
    products: list[Any] = []
    for factors in (sizes[segments == index].tolist() for index in range(count)):
        if all(isinstance(each, int) for each in factors):
            factors = [math.prod(factors)]
        products.append(factors[0] if len(factors) == 1 else None)
    return _fact_of_elements(np.array(products, object), INT32)


def _fact_of_elements(elements: Array, dtype: DType) -> Fact:
    if any(element is None or isinstance(element, Symbol) for element in elements.flat):
        return Fact(elements.shape, elements=elements.astype(object))
    return Fact.of(elements.astype(dtype.numpy))
