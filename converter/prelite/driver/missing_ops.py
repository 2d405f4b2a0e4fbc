"""Telling the user which ops TFLite lacks, where the model has them, and what would help."""

from collections.abc import Collection, Mapping, Sequence

from prelite.common.errors import MissingOp
from prelite.driver.preparation import PreparedSavedModel
from prelite.formats import io
from prelite_passes.analysis.node_facts import declared_shapes
from prelite_passes.errors import PreliteError
from prelite_passes.ir import walk


def explain(
    missing: Sequence[MissingOp], prepared: PreparedSavedModel, declined: Mapping[str, str]
) -> PreliteError:
    """Make the error. `declined` gives, for each op, the reason why no rule lowered it."""
    places = {each.op: prepared.op_locations.get(each.op) or each.where for each in missing}
    flex = sorted({each.op for each in missing if each.in_flex})
    remedies = ["rewrite the model with other ops"]
    if flex:
        remedies.append(f"pass --allow-flex and link the Flex delegate for {', '.join(flex)}")
    if custom := sorted(places.keys() - flex):
        remedies.append(f"pass --allow-custom-ops and supply a kernel for {', '.join(custom)}")
    causes = _operand_types(prepared, places.keys()) | dict(declined)
    details = {op: ": ".join(filter(None, [places[op], causes.get(op)])) for op in places}
    ops = ", ".join(f"{op} ({detail})" if detail else op for op, detail in details.items())
    return PreliteError(f"TFLite has no builtin op for {ops}", hint=", or ".join(remedies))


def _operand_types(prepared: PreparedSavedModel, ops: Collection[str]) -> dict[str, str]:
    """List the types and ranks of each op's first operand, since TFLite may support others."""
    found: dict[str, dict[str, None]] = {}
    for function in io.load(prepared.folder, tags=prepared.source.graph.tags).all_functions():
        for node in (each for each in walk(function) if each.op in ops and each.inputs):
            first = node.inputs[0]
            shape = declared_shapes(first.node)[first.index]
            rank = "unknown rank" if shape is None else f"rank {len(shape)}"
            found.setdefault(node.op, {})[f"{first.type.dtype} of {rank}"] = None
    return {op: f"on {' or '.join(kinds)}" for op, kinds in found.items()}
