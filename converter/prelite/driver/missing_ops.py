"""Telling the user which ops TFLite lacks, where the model has them, and what would help."""

from collections.abc import Mapping, Sequence

from prelite.common.errors import MissingOp
from prelite_passes.errors import PreliteError


def explain(
    missing: Sequence[MissingOp], locations: Mapping[str, str], declined: Mapping[str, str]
) -> PreliteError:
    """`declined` gives, by op, the reason why a rule left it."""
    places = {each.op: locations.get(each.op) or each.where for each in missing}
    flex = sorted({each.op for each in missing if each.in_flex})
    remedies = ["rewrite the model with other ops"]
    if flex:
        remedies.append(f"pass --allow-flex and link the Flex delegate for {', '.join(flex)}")
    if custom := sorted(places.keys() - flex):
        remedies.append(f"pass --allow-custom-ops and supply a kernel for {', '.join(custom)}")
    details = {op: ": ".join(filter(None, [places[op], declined.get(op)])) for op in places}
    ops = ", ".join(f"{op} ({detail})" if detail else op for op, detail in details.items())
    return PreliteError(f"TFLite has no builtin op for {ops}", hint=", or ".join(remedies))
