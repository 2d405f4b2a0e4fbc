"""Turning a DeviceIndex into the constant that its Case's device gives."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from prelite_passes.analysis.constants import identity_chain
from prelite_passes.ir import Attributes, Function, Module, Node, Rewriter, Tensor, Uses
from prelite_passes.ir.ops import CASES
from prelite_passes.pipeline import Remarks

CASE_OPS = CASES | {"CaseRegion"}


def resolve_device_indices(
    module: Module, function: Function, cases: Mapping[Node, str | None], remarks: Remarks
) -> None:
    """`cases` gives the device type of each Case in the function, where it is known."""
    by_index: defaultdict[Node, dict[Node, int]] = defaultdict(dict)
    for case, device in cases.items():
        source = identity_chain(case.inputs[0], module)[-1] if case.inputs else None
        if source is None or source.node.op != "DeviceIndex" or source in module.feeds:
            continue
        if device is None:
            remarks.remark(
                "this Case has no device, so its DeviceIndex stays", function.where(case)
            )
            continue
        names = source.node.attrs.get("device_names", ())
        by_index[source.node][case] = names.index(device) if device in names else len(names)
    if not by_index:
        return
    uses = Uses(function)
    with Rewriter(module, function) as rewriter:
        for index, positions in by_index.items():
            remarks.count("device indices resolved", len(positions))
            _resolve(index, positions, uses, rewriter, is_fetched=index in module.fetches)


def _resolve(
    index: Node, positions: dict[Node, int], uses: Uses, rewriter: Rewriter, *, is_fetched: bool
) -> None:
    direct = [case for case in positions if case.inputs[0] is index.output]
    # Any other reader still gets the DeviceIndex's own answer.
    only_selects = len(direct) == len(positions) == len(uses.readers(index.output))
    constants = {}
    if only_selects and not uses.is_returned(index.output) and not is_fetched:
        first = positions[direct[0]]
        index.op, index.origin = "Const", None
        index.attrs = Attributes({"value": Tensor.of(np.array(first, np.int32))})
        index.output.type = index.output.type.with_shape(())
        constants[first] = index.output
    for case, position in positions.items():
        if position not in constants:
            constants[position] = rewriter.before(index).value(position)
            constants[position].node.wait_for(index.controls)
        if case not in direct and case.inputs[0].node.controls:
            case.wait_for([case.inputs[0].node])
        case.inputs[0] = constants[position]
