"""`fuse_functions` and its ready-made strategies."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from prelite_passes.analysis.effects import Effects
from prelite_passes.fusion.fuse import Fusion, Side, Strategy, refusal
from prelite_passes.fusion.signatures import (
    Ends,
    composition_misfit,
    obstacle,
    predicate_misfit,
    signature_misfit,
)
from prelite_passes.ir import Function, FunctionRef, Module, Value, add_function
from prelite_passes.ir.definitions import OpRegistry
from prelite_passes.ops.effects import Effect


def _only_if_true(fusion: Fusion, second: Side, operands: Sequence[Value]) -> list[Value]:
    # A longer conjunction is a sequence of such branches, so its depth of calls stays at one.
    function = second.function
    arguments, results = Ends.of(function)
    otherwise = add_function(
        fusion.module,
        f"{function.name}_skipped",
        arguments,
        lambda made, _: [made.constant(np.array(False))],
        results,
    )
    otherwise.body.ordered = second.ordered
    is_pure = fusion.effects.of_function(function) == Effect.NONE
    branch = fusion.builder().node(
        "StatelessIf" if is_pure else "If",
        [*fusion.first.results, *operands],
        results,
        then_branch=FunctionRef(function.name),
        else_branch=FunctionRef(otherwise.name),
    )
    fusion.add([branch], [] if is_pure else [branch])
    return branch.outputs


compose = Strategy(
    signature=lambda first, second: first.arguments,
    inputs=lambda first, second: first.results,
    outputs=lambda first, second: second.results,
    join=Fusion.inline,
    needs=composition_misfit,
)
"""`second(first(x))`"""

combine = replace(compose, outputs=lambda first, second: [*first.results, *second.results])
"""`first(x), second(first(x))`"""

same_input = replace(combine, inputs=lambda first, second: first.arguments, needs=signature_misfit)
"""`first(x), second(x)`"""

lazy_conjunction = replace(
    compose, inputs=same_input.inputs, join=_only_if_true, needs=predicate_misfit
)
"""`first(x) and second(x)`"""


def fuse_functions(
    first: Function,
    second: Function,
    name_prefix: str,
    module: Module,
    strategy: Strategy = compose,
    *,
    captured: tuple[int, int] = (0, 0),
    ops: OpRegistry | None = None,
) -> Function:
    """Add a function to `module` that does the work of both, and return it.

    `captured` counts the last arguments of each that take no part in the strategy; they become the
    last arguments of the result. Without `ops`, any op is taken to have side effects, which is
    correct but orders more than is needed.
    """
    if reason := obstacle(first, captured[0]) or obstacle(second, captured[1]):
        raise refusal(first, second, reason)
    keys = range(sum(captured))
    effects = Effects(module, {} if ops is None else ops)
    fusion = Fusion(module, effects, first, keys[: captured[0]])
    fusion.append(second, keys[captured[0] :], strategy)
    return fusion.finish(name_prefix)
