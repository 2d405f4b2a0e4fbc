"""Telling the user which ops TFLite lacks, where the model has them, and what would help."""

import re
from collections.abc import Collection, Mapping, Sequence

from prelite.common.errors import MissingOp
from prelite.driver.context import new_context
from prelite.driver.preparation import PreparedSavedModel
from prelite.formats import io
from prelite.formats.saved_model.cutting import without_calls
from prelite_passes.analysis.inference import analyze
from prelite_passes.errors import PreliteError
from prelite_passes.ir import walk

_ADVICE_ON_SHAPES = re.compile(r"; [^;]*--input-shape$")


def explain(
    missing: Sequence[MissingOp], prepared: PreparedSavedModel, declined: Mapping[str, str]
) -> PreliteError:
    """Make the error. `declined` gives, for each op, the reason why no rule lowered it."""
    places = {each.op: _place(each, prepared) for each in missing}
    flex = sorted({each.op for each in missing if each.in_flex})
    remedies = ["rewrite the model with other ops"]
    if flex:
        remedies.append(f"pass --allow-flex and link the Flex delegate for {', '.join(flex)}")
    if custom := sorted(places.keys() - flex):
        remedies.append(f"pass --allow-custom-ops and supply a kernel for {', '.join(custom)}")
    causes = _operand_types(prepared, places.keys()) | dict(declined)
    if not prepared.has_open_inputs:
        causes = {op: _ADVICE_ON_SHAPES.sub("", cause) for op, cause in causes.items()}
    details = {op: ": ".join(filter(None, [places[op], causes.get(op)])) for op in places}
    ops = ", ".join(f"{op} ({detail})" if detail else op for op, detail in details.items())
    return PreliteError(f"TFLite has no builtin op for {ops}", hint=", or ".join(remedies))


def _place(missing: MissingOp, prepared: PreparedSavedModel) -> str:
    """The source has the better location, but of the op's first node, which may have converted."""
    first, name = prepared.op_locations.get(missing.op, ""), without_calls(missing.node)
    named = re.search(r"node '(.+)'$", first)
    is_another = not first or (named is not None and not name.endswith(without_calls(named[1])))
    return f"node '{name}'" if name and is_another else first


def _operand_types(prepared: PreparedSavedModel, ops: Collection[str]) -> dict[str, str]:
    """List the types and ranks of each op's first operand, since TFLite may support others."""
    found: dict[str, dict[str, None]] = {}
    module = io.load(prepared.folder, tags=prepared.source.graph.tags)
    analysis = analyze(module, new_context())
    for function in module.all_functions():
        for node in (each for each in walk(function) if each.op in ops and each.inputs):
            first = node.inputs[0]
            shape = analysis[first].shape
            rank = "unknown rank" if shape is None else f"rank {len(shape)}"
            found.setdefault(node.op, {})[f"{first.type.dtype} of {rank}"] = None
    return {op: f"on {' or '.join(kinds)}" for op, kinds in found.items()}
