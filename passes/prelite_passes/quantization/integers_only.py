"""The two passes that leave no op in float: one before calibration, and one after it."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.ir import Function, Module, Node, Rewriter, Uses, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import BOOL
from prelite_passes.ops.tfl import named
from prelite_passes.pipeline import Context, option
from prelite_passes.quantization.encoding import BYTES
from prelite_passes.quantization.formulas import Formula, Formulas
from prelite_passes.quantization.intervals import Interval, ends_of, magnitude, result_interval
from prelite_passes.quantization.kernels import INTEGER_TYPE, TABLE
from prelite_passes.quantization.masks import soften_masks
from prelite_passes.quantization.modes import ActivationType
from prelite_passes.quantization.quantizable import has_kernel, quantizable_functions
from prelite_passes.quantization.ranges import range_of, set_range
from prelite_passes.quantization.statistics import STEEP, statistics_of, with_scaling
from prelite_passes.quantization.steep_ops import HEADROOM, expand_steep_op
from prelite_passes.rewrite.driver import apply_rules
from prelite_passes.rewrite.rule import rule_families
from prelite_passes.rewrite.tflite_builder import TfliteBuilder
from prelite_passes.targets import RUNTIMES, Runtime, RuntimeTable, Target
from prelite_passes.tflite import decompositions, legalize
from prelite_passes.tflite.base import TflitePass
from prelite_passes.tflite.shared_results import SeparateResults

_POOR_IN_INT8 = named("div sqrt")
"""DIV fails the call on a divisor that rounds to zero, and SQRT always rounds down."""
_MOST_ROUNDINGS = 3
"""In int8, a formula of more ops becomes a table, which also takes three ops but rounds once."""
_LARGEST_INNER_RANGE = 16
"""In int16, a formula becomes a table if an `exp` in it has this many times the formula's range."""
_LARGEST_NARROWING = 4096
"""ADD and SUB abort if the scale of their result is much finer than that of an operand."""


@dataclass(frozen=True)
class _ForIntegers(TflitePass):
    type: ActivationType = option("int8", "the type of the activations")
    runtime: Runtime = option("interpreter", "the runtime whose integer kernels may be used")


@dataclass(frozen=True)
class LowerForIntegers(_ForIntegers):
    """Write the float `tfl` ops that have no good integer kernel as ops that have one.

    The file still computes the same in floats. Run this before calibration.
    """

    name = "lower-for-integers"

    def rewrite(self, module: Module, context: Context) -> None:
        families, table = rule_families(decompositions), RUNTIMES[self.runtime]
        activations = families["activations"]
        rules = [
            *(rule for rule in activations if not has_kernel(rule.ops[0], self.type, table)),
            *families["arithmetic"],
            *families["volumes"],
            *legalize.families()["selection"],
        ]
        if count := apply_rules(module, context, rules, Target(self.runtime, integers=True)):
            SeparateResults().rewrite(module, context)
        context.remarks.count("ops lowered for integers", count)


@dataclass(frozen=True)
class PlanIntegers(_ForIntegers):
    """Choose an integer form for each op of a calibrated file, for `quantize-activations` to make.

    Masks get small constants. Normalizations and quotients get 16 bits. An elementwise formula
    that lacks a kernel becomes a table.
    """

    name = "plan-integers"

    def rewrite(self, module: Module, context: Context) -> None:
        soften_masks(module, self.type)
        for function in quantizable_functions(module):
            planner = _Planner(function, self.type, RUNTIMES[self.runtime])
            planner.choose_tables()
            planner.expand_steep_ops(module, analyze(module, context))
            planner.fit_ranges()
            planner.choose_types()
            planner.add_headroom()
            planner.scale_byte_inputs()


class _Planner:
    def __init__(self, function: Function, dtype: str, runtime: RuntimeTable) -> None:
        self._function = function
        self._dtype = dtype
        self._runtime = runtime
        self._wide = statistics_of(function)

    def _type_of(self, node: Node) -> str:
        return "int16" if node in self._wide else self._dtype

    def choose_tables(self) -> None:
        """Mark the last op of each formula that has to become a table."""
        formulas, uses = Formulas(self._function), Uses(self._function)
        for node in formulas.sources:
            readers, value = uses.readers(node.output), node.output
            is_end = uses.is_returned(value) or any(
                each not in formulas.sources or not tensors.is_float(each.output)
                for each in readers
            )
            if is_end and tensors.is_float(value) and self._needs_table(formulas.ending_in(node)):
                node.attrs[TABLE] = True

    def _needs_table(self, formula: Formula) -> bool:
        dtype, nodes = self._type_of(formula.nodes[-1]), formula.nodes
        outer = max(magnitude(formula.source), magnitude(nodes[-1].output))
        if not math.isfinite(outer):
            return False
        if dtype == "int16":
            # SELU takes `exp` of all values, and then keeps only the small results.
            if any(
                n.op == "tfl.exp" and magnitude(n.output) > _LARGEST_INNER_RANGE * outer
                for n in nodes
            ):
                return True
            return any(not (n.op in STEEP or has_kernel(n.op, dtype, self._runtime)) for n in nodes)
        is_long = len(nodes) > _MOST_ROUNDINGS or (
            len(nodes) > 1 and any(n.op in STEEP for n in nodes)
        )
        lacks_kernel = any(
            n.op in _POOR_IN_INT8 or not has_kernel(n.op, dtype, self._runtime) for n in nodes
        )
        return is_long or lacks_kernel

    def _running(self) -> Collection[Node]:
        """The ops that no table replaces."""
        function, sources = self._function, Formulas(self._function).sources
        roots = [value.node for value in function.body.results]
        roots += [node for node in function.body.nodes if node not in sources]
        needed = ancestors(roots, lambda n: [] if TABLE in n.attrs else [v.node for v in n.inputs])
        return {node for node in needed if TABLE not in node.attrs}

    def expand_steep_ops(self, module: Module, analysis: Analysis) -> None:
        running = self._running()
        steep = [n for n in self._function.body.nodes if n in running and self._is_steep(n)]
        self._wide = with_scaling(self._function, self._wide.union(steep))
        with Rewriter(module, self._function) as rewriter:
            for node in steep:
                node.inputs = list(map(rewriter.current, node.inputs))
                b = TfliteBuilder.before(node, rewriter, analysis)
                result = expand_steep_op(b, node, self._runtime).value
                ends = _overlap(ends_of(node.output), ends_of(result))
                tensors.take_over_fields(result, node.output)
                set_range(result, *ends)
                for each in rewriter.before(node).nodes:
                    self._wide.add(each)
                    if each.op == "tfl.log" and not has_kernel(each.op, "int16", self._runtime):
                        each.attrs[TABLE] = True
                rewriter.replace(node, [result])
        tensors.set_results(self._function, self._function.body.results)

    def _is_steep(self, node: Node) -> bool:
        if node.op not in STEEP or not tensors.is_float(node.output):
            return False
        is_bounded = all(math.isfinite(magnitude(each)) for each in node.inputs)
        return is_bounded and (node.op == "tfl.div" or self._type_of(node) == "int16")

    def fit_ranges(self) -> None:
        """Fit the calibrated ranges to what the ops can give and to what their kernels accept.

        Calibration ran before the roots got their lower bounds, so the ranges after them are too
        wide.
        """
        for node in opcodes.operators(self._function):
            if node in self._wide and (possible := result_interval(node)):
                set_range(node.output, *_overlap(ends_of(node.output), possible))
            if node.op in named("add sub") and range_of(node.output):
                least = max(map(magnitude, node.inputs)) / _LARGEST_NARROWING
                if magnitude(node.output) < least < math.inf:
                    set_range(node.output, -least, least)
            if node.op == "tfl.cast" and range_of(node.output):
                set_range(node.output, *_range_of_cast(node.inputs[0], ends_of(node.output)))

    def add_headroom(self) -> None:
        """Widen the range of each tensor that only 16-bit ops write and read.

        Such a tensor can spare a bit for inputs that calibration has not seen.
        """
        function, uses = self._function, Uses(self._function)
        results = (value for node in opcodes.operators(function) for value in node.outputs)
        for value in filter(range_of, (*function.arguments, *results)):
            ops = value.node, *uses.readers(value)
            types = {node.attrs.get(INTEGER_TYPE, self._dtype) for node in ops}
            if types | ({self._dtype} if uses.is_returned(value) else set()) == {"int16"}:
                set_range(value, *(HEADROOM * end for end in ends_of(value)))

    def choose_types(self) -> None:
        """Set each op's integer type. An op whose only kernel is for int8 uses that one."""
        for node in opcodes.operators(self._function):
            dtype = self._type_of(node)
            is_taken = TABLE in node.attrs or has_kernel(node.op, dtype, self._runtime)
            is_recurrent = node.op in (opcodes.WHILE, opcodes.FUSED_LSTM)
            node.attrs[INTEGER_TYPE] = dtype if is_taken or is_recurrent else "int8"

    def scale_byte_inputs(self) -> None:
        """Give a scale of 1 to the uint8 inputs that are only cast to floats, if CAST lacks uint8.

        QUANTIZE can then read them instead.
        """
        if self._runtime.takes("tfl.cast", BYTES.dtype):
            return
        uses = Uses(self._function)
        for value in self._function.arguments:
            is_cast = all(
                n.op == "tfl.cast" and tensors.is_float(n.output) for n in uses.readers(value)
            )
            if is_cast and str(value.type.with_shape(None)) == BYTES.dtype:
                value.type = BYTES.type_for(value)


def _overlap(seen: Interval, possible: Interval) -> Interval:
    low, high = (min(max(end, possible[0]), possible[1]) for end in seen)
    return low, high


def _range_of_cast(source: Value, seen: Interval) -> Interval:
    """Return the range for the result of a cast to floats.

    A flag keeps both its values, and a byte that uses most of its range keeps all of it.
    """
    if source.type.dtype == BOOL:
        return 0, 1
    return (0, 255) if str(source.type.dtype) == "uint8" and seen[1] > 127 else seen
