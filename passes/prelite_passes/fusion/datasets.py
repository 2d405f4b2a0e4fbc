"""The passes that fuse neighbouring stages of tf.data pipelines."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, cast

from prelite_passes.analysis.constants import source_of
from prelite_passes.analysis.effects import Effects
from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.fusion.fuse import Fusion, Strategy
from prelite_passes.fusion.signatures import composition_misfit, is_predicate, predicate_misfit
from prelite_passes.fusion.stages import (
    FILTER,
    MAPS,
    SERIAL_MAP,
    Chains,
    Stage,
    function_key,
    settings_misfit,
)
from prelite_passes.fusion.strategies import combine, compose, lazy_conjunction
from prelite_passes.ir import (
    Attributes,
    Function,
    FunctionRef,
    Module,
    Node,
    Rewriter,
    ShapeAttr,
    Type,
    Value,
    add_function,
    walk,
)
from prelite_passes.ir.calls import CallGraph
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.opcodes import FRAME_OPS
from prelite_passes.ir.types import BOOL
from prelite_passes.ops.effects import Effect
from prelite_passes.pipeline import Context, Pass


@dataclass(frozen=True)
class _FuseStages(Pass):
    """A pass that fuses chains of stages.

    A chain's last node stays, under its name, and takes over from the others.
    """

    heads: ClassVar[frozenset[str]]
    tails: ClassVar[frozenset[str]]

    @abstractmethod
    def misfit(
        self, module: Module, effects: Effects, chain: list[Stage], stage: Stage
    ) -> str | None: ...

    @abstractmethod
    def fuse(
        self, module: Module, effects: Effects, chain: list[Stage], rewriter: Rewriter
    ) -> None: ...

    def run(self, module: Module, context: Context) -> None:
        effects = Effects(module, context.ops)
        # Callees first, so that a pipeline inside a stage's function is fused before it is copied.
        order = {name: place for place, name in enumerate(CallGraph(module).bottom_up)}
        for function in sorted(module.all_functions(), key=lambda each: order[each.name]):
            if is_guarded(function):
                continue
            finder = Chains(module, function, context.remarks)
            chains = list(
                finder.find(self.heads, self.tails, partial(self.misfit, module, effects))
            )
            with Rewriter(module, function) as rewriter:
                for chain in chains:
                    *gone, last = (stage.node for stage in chain)
                    last.wait_for(control for node in gone for control in node.controls)
                    self.fuse(module, effects, chain, rewriter)
                    for node in gone:
                        rewriter.substitute(node, node.inputs[:1], ())
                    context.remarks.count("dataset stages fused", len(gone))


@dataclass(frozen=True)
class FuseMaps(_FuseStages):
    """Turn consecutive tf.data maps into one."""

    name = "fuse-maps"
    heads = tails = MAPS

    def misfit(
        self, module: Module, effects: Effects, chain: list[Stage], stage: Stage
    ) -> str | None:
        first = chain[-1]
        return settings_misfit(first, stage, module) or composition_misfit(first.ends, stage.ends)

    def fuse(
        self, module: Module, effects: Effects, chain: list[Stage], rewriter: Rewriter
    ) -> None:
        function, captured = _fused(module, effects, chain, compose, "fused_map")
        _retarget(chain[-1].node, function, captured, chain[-1].parallelism)


@dataclass(frozen=True)
class FuseFilters(_FuseStages):
    """Turn consecutive tf.data filters into one that stops at the first false predicate."""

    name = "fuse-filters"
    heads = tails = frozenset({FILTER})

    def misfit(
        self, module: Module, effects: Effects, chain: list[Stage], stage: Stage
    ) -> str | None:
        return predicate_misfit(chain[0].ends, stage.ends)

    def fuse(
        self, module: Module, effects: Effects, chain: list[Stage], rewriter: Rewriter
    ) -> None:
        function, captured = _fused(module, effects, chain, lazy_conjunction, "fused_filter")
        _retarget(chain[-1].node, function, captured, ())


@dataclass(frozen=True)
class FuseMapFilter(_FuseStages):
    """Move the predicates of tf.data filters into the map before them."""

    name = "fuse-map-filter"
    heads = MAPS
    tails = frozenset({FILTER})

    def misfit(
        self, module: Module, effects: Effects, chain: list[Stage], stage: Stage
    ) -> str | None:
        head, predicate = chain[0], stage.function
        if not is_predicate(stage.ends):
            return f"'{predicate.name}' does not return one scalar bool"
        if not all(key in head.node.attrs for key in _ELEMENT_KEYS):
            return f"{head} does not state the types and shapes of its elements"
        effect = effects.of_function(predicate)
        reads_flag = source_of(predicate.body.results[0], module).node.op == ARGUMENT
        if reads_flag and effect == Effect.NONE and len(chain) == 1:
            return f"'{predicate.name}' only reads a flag"
        if head.parallelism and effect != Effect.NONE:
            return f"'{predicate.name}' is stateful, and would run in parallel"
        has_frames = any(node.op in FRAME_OPS for node in walk(predicate))
        if has_frames and not head.setting("use_inter_op_parallelism"):
            return f"'{predicate.name}' has control flow that a single-threaded map cannot run"
        among_filters = predicate_misfit(chain[1].ends, stage.ends) if len(chain) > 1 else None
        return among_filters or composition_misfit(head.ends, stage.ends)

    def fuse(
        self, module: Module, effects: Effects, chain: list[Stage], rewriter: Rewriter
    ) -> None:
        head, *filters = chain
        last = filters[-1].node
        predicate, captured = _fused(module, effects, filters, lazy_conjunction, "predicate")
        fusion = Fusion(module, effects, head.function, head.captured)
        fusion.append(predicate, captured, combine)
        module.functions.remove(predicate)
        function = fusion.finish("fused_map_filter")

        plain = {key: head.node.attrs[key] for key in _ELEMENT_KEYS}
        flagged: dict[str, Any] = {
            "output_types": (*plain["output_types"], BOOL),
            "output_shapes": (*plain["output_shapes"], ShapeAttr(())),
        }
        types = [*head.ends.results, Type(BOOL, ())]

        def picking(name: str, part: slice) -> FunctionRef:
            # tf.data does not even call a function that only returns arguments.
            picker = add_function(module, name, types, lambda _, values: values[part])
            picker.body.ordered = function.body.ordered
            return FunctionRef(picker.name)

        made, dataset = rewriter.before(last), [last.output.type]
        mapped = made.node(head.node.op, head.node.inputs[:1], dataset)
        mapped.attrs = head.node.attrs.without("name")
        mapped.attrs.update(flagged)
        mapped.controls, last.controls = last.controls, ()
        _retarget(mapped, function, _captured(fusion), head.parallelism)
        flag = picking("read_flag", slice(-1, None))
        kept = made.node(FILTER, mapped.outputs, dataset, predicate=flag, **flagged)
        kept.attrs["Targuments"] = ()
        last.op, last.inputs, last.origin = SERIAL_MAP, [kept.output], None
        drop = picking("drop_flag", slice(-1))
        last.attrs = Attributes({"f": drop, "preserve_cardinality": True, **plain})


_ELEMENT_KEYS = ("output_types", "output_shapes")


def _fused(
    module: Module, effects: Effects, chain: Sequence[Stage], strategy: Strategy, name: str
) -> tuple[Function, list[Value]]:
    """One function for the chain, and the inputs that it captures."""
    fusion = Fusion(module, effects, chain[0].function, chain[0].captured)
    for stage in chain[1:]:
        fusion.append(stage.function, stage.captured, strategy)
    return fusion.finish(name), _captured(fusion)


def _captured(fusion: Fusion) -> list[Value]:
    return cast(list[Value], list(fusion.captures))


def _retarget(
    node: Node, function: Function, captured: Sequence[Value], parallelism: Sequence[Value]
) -> None:
    node.inputs = [node.inputs[0], *captured, *parallelism]
    node.attrs[function_key(node)] = FunctionRef(function.name)
    if "Targuments" in node.attrs:  # MLIR leaves it out wherever it knows the op.
        arguments = function.arguments[len(function.arguments) - len(captured) :]
        node.attrs["Targuments"] = tuple(value.type.dtype for value in arguments)
