"""The passes that apply this package's rules."""

from dataclasses import dataclass

from prelite_passes import lowering
from prelite_passes.ir import Module
from prelite_passes.pipeline import Context, Pass, option
from prelite_passes.rewrite.driver import apply_rules
from prelite_passes.rewrite.rule import Rule, rule_families
from prelite_passes.targets import Runtime, Target


def families() -> dict[str, list[Rule]]:
    return rule_families(lowering)


@dataclass(frozen=True)
class LowerOps(Pass):
    """Write the ops that TFLite lacks, or gets wrong, as ones that it has.

    [Lowered ops](ops.md) lists them. An op that a rule cannot take stays, with a remark that says
    why. Composites are left alone.
    """

    name = "lower-ops"

    runtime: Runtime = option("interpreter", "the runtime whose ops may be used")
    integers: bool = option(False, "choose the forms that suit quantized activations")

    def run(self, module: Module, context: Context) -> None:
        LowerExactIntegers(self.runtime).run(module, context)
        others = (family for name, family in families().items() if name != "exact_integers")
        rules = [rule for family in others for rule in family]
        target = Target(self.runtime, self.integers)
        context.remarks.count("ops lowered", apply_rules(module, context, rules, target))


@dataclass(frozen=True)
class LowerComplex(Pass):
    """Compute with real and imaginary parts, in place of the complex ops that TFLite lacks.

    It is the part of `lower-ops` for complex arithmetic and Fourier transforms. The ops that it
    replaces are left for `simplify` to drop.
    """

    name = "lower-complex"

    def run(self, module: Module, context: Context) -> None:
        rules = [*families()["complex"], *families()["fourier"]]
        context.remarks.count("complex ops lowered", apply_rules(module, context, rules))


@dataclass(frozen=True)
class FoldZeroProducts(Pass):
    """Write `x * 0` as zeros of the product's shape, where that shape is open.

    It is a part of `lower-ops`. The TFLite converter folds such a product too, but to a tensor with
    no elements. As there, an infinity or NaN in `x` is lost. The converter also drops a term of
    zeros that may broadcast the other term, so the pass hides such zeros from it.
    """

    name = "fold-zero-products"

    def run(self, module: Module, context: Context) -> None:
        rules = families()["zero_products"]
        context.remarks.count("zero products folded", apply_rules(module, context, rules))


@dataclass(frozen=True)
class LowerBlockCells(Pass):
    """Write `BlockLSTM`, `LSTMBlockCell` and `GRUBlockCell` as plain cells.

    It is the part of `lower-ops` that has to come before `lower-recurrences`.
    """

    name = "lower-block-cells"

    def run(self, module: Module, context: Context) -> None:
        context.remarks.count(
            "ops lowered", apply_rules(module, context, families()["block_cells"])
        )


@dataclass(frozen=True)
class LowerExactIntegers(Pass):
    """Round, compare and subtract ratios of integers with integer ops, in place of float64.

    TensorFlow divides two integers in float64, which TFLite lacks. It is the part of `lower-ops`
    that has to come before float64 is narrowed to float32.
    """

    name = "lower-exact-integers"

    runtime: Runtime = option("interpreter", "the runtime whose ops may be used")

    def run(self, module: Module, context: Context) -> None:
        count = apply_rules(module, context, families()["exact_integers"], Target(self.runtime))
        context.remarks.count("ops lowered", count)
