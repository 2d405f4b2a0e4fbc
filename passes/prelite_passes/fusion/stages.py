"""The map and filter stages of tf.data pipelines, and the chains that they form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from prelite_passes.analysis.constants import constant_of
from prelite_passes.fusion.signatures import Ends, obstacle
from prelite_passes.ir import Function, FunctionRef, Module, Node, Uses, Value
from prelite_passes.ir.calls import resolve
from prelite_passes.ir.traversal import nested_blocks
from prelite_passes.pipeline.remarks import Remarks

FILTER = "FilterDataset"
SERIAL_MAP = "MapDataset"
PARALLEL_MAPS = frozenset({"ParallelMapDataset", "ParallelMapDatasetV2"})
MAPS = PARALLEL_MAPS | {SERIAL_MAP}

_SETTINGS = {
    "deterministic": "default",
    "sloppy": False,
    "preserve_cardinality": False,
    "use_inter_op_parallelism": True,
    "force_synchronous": False,
    "use_unbounded_threadpool": False,
}
"""The attributes in which two maps must agree, with the defaults that a graph may leave out."""


@dataclass(frozen=True)
class Stage:
    node: Node
    function: Function

    @property
    def parallelism(self) -> list[Value]:
        """The operand that counts the parallel calls, if there is one."""
        return self.node.inputs[-1:] if self.node.op in PARALLEL_MAPS else []

    @property
    def captured(self) -> list[Value]:
        return self.node.inputs[1 : len(self.node.inputs) - len(self.parallelism)]

    @property
    def ends(self) -> Ends:
        return Ends.of(self.function, len(self.captured))

    def setting(self, key: str) -> object:
        return self.node.attrs.get(key, _SETTINGS[key])

    def __str__(self) -> str:
        return f"'{self.node.name or self.function.name}'"


def function_key(node: Node) -> str:
    return "predicate" if node.op == FILTER else "f"


def settings_misfit(first: Stage, second: Stage, module: Module) -> str | None:
    """Why one map cannot run the functions of both."""
    if first.node.op != second.node.op:
        return f"they differ in parallelism: one is a {first.node.op}, the other a {second.node.op}"
    for ours, theirs in zip(first.parallelism, second.parallelism, strict=True):
        a, b = constant_of(ours, module), constant_of(theirs, module)
        if ours is not theirs and (a is None or b is None):
            return "they may differ in parallelism, which is not constant"
        if a is not None and b is not None and not np.array_equal(a, b):
            return f"they differ in parallelism: {a} and {b} calls"
    for key in _SETTINGS:
        if first.setting(key) != second.setting(key):
            return f"they differ in {key}: {first.setting(key)} and {second.setting(key)}"
    return None


class Chains:
    """Finds the runs of stages in one function that can be fused, and says why the rest cannot."""

    def __init__(self, module: Module, function: Function, remarks: Remarks) -> None:
        self._module = module
        self._function = function
        self._remarks = remarks

    def find(
        self, heads: frozenset[str], tails: frozenset[str], misfit: "Misfit"
    ) -> Iterator[list[Stage]]:
        """Each longest run of one op among `heads` and then one or more among `tails`."""
        uses = None
        for block in nested_blocks(self._function.blocks):
            ops = heads | tails
            nodes = dict.fromkeys(n for n in block.nodes if n.op in ops and n.inputs and n.outputs)
            following: dict[Node, list[Node]] = {}
            for node in nodes:
                if node.op in tails and node.inputs[0].node in nodes:
                    following.setdefault(node.inputs[0].node, []).append(node)
            if not following:
                continue
            uses = uses or Uses(self._function)
            fed = {node for readers in following.values() for node in readers}
            pending = [[self._stage(node)] for node in reversed(following) if node not in fed]
            while pending:
                chain = pending.pop()
                for node in following.get(chain[-1].node, ()):
                    stage = self._stage(node)
                    if chain[0].node.op in heads and self._extends(chain, stage, uses, misfit):
                        chain.append(stage)
                        pending.append(chain)
                        break  # It is the only reader.
                    pending.append([stage])
                else:
                    if len(chain) > 1:
                        yield chain

    def _stage(self, node: Node) -> Stage:
        target = node.attrs.get(function_key(node))
        return Stage(node, resolve(self._module, self._function, node, target))

    def _extends(self, chain: list[Stage], second: Stage, uses: Uses, misfit: "Misfit") -> bool:
        first = chain[-1]
        reason = (
            self._outside_use(first, uses)
            or _obstacle(first)
            or _obstacle(second)
            or ("they are on different devices" if first.node.device != second.node.device else "")
            or misfit(chain, second)
        )
        if reason:
            where = self._function.where(second.node)
            self._remarks.remark(f"{first} is not fused with {second}: {reason}", where)
        return not reason

    def _outside_use(self, stage: Stage, uses: Uses) -> str | None:
        node = stage.node
        if node in self._module.anchors or uses.is_returned(node.output):
            return f"{stage} is fetched or fed"
        if len(uses.readers(node.output)) > 1 or uses.is_awaited(node):
            return f"{stage} has another consumer"
        return None


Misfit = Callable[[list[Stage], Stage], str | None]
"""Why a stage cannot join a chain."""


def _obstacle(stage: Stage) -> str | None:
    target: FunctionRef = stage.node.attrs[function_key(stage.node)]
    if any(not key.startswith("_") for key in target.attrs):
        return f"'{target.name}' has attribute placeholders"
    return obstacle(stage.function, len(stage.captured))
