"""Whether running an op can be observed other than through its results."""

from enum import IntEnum

from prelite_passes.ir.definitions import OpRegistry
from prelite_passes.ir.opcodes import (
    CALLS,
    CASES,
    FRAME_OPS,
    HELD_LAYER,
    IFS,
    REGION_CONTROL_FLOW,
    WHILES,
    WRAPPERS,
)


class Effect(IntEnum):
    NONE = 0
    READS = 1
    """The op's results depend on state, but it can be removed if they are unused."""
    WRITES = 2


HANDLES = ("VarHandleOp", "HashTableV2")
"""The ops that name state without reading it."""
VARIABLE_READS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
)
_READERS = frozenset(
    {*HANDLES, *VARIABLE_READS, "Variable", "VariableV2", "DeviceIndex"}
    | {"LookupTableFindV2", "LookupTableSizeV2"}
    | {"RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal"}
    | {"CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"}  # These are stateful only because of their dropout.
)
AS_THEIR_FUNCTIONS = CALLS | IFS | CASES | WHILES | {"SymbolicGradient"}
_AS_THEIR_REGIONS = REGION_CONTROL_FLOW | WRAPPERS | {"tensor.cast", HELD_LAYER}


def effect_of(op: str, ops: OpRegistry) -> Effect:
    """Return the op's own effect, without those of the functions and regions that it runs."""
    if op in _READERS:
        return Effect.READS
    if op in AS_THEIR_FUNCTIONS | _AS_THEIR_REGIONS | FRAME_OPS or op.startswith("arith."):
        return Effect.NONE
    definition = ops.get(op)
    if definition is None or definition.is_stateful:
        return Effect.WRITES
    return Effect.WRITES if any(p.type.is_ref for p in definition.inputs) else Effect.NONE
