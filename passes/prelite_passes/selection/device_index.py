"""Turning a DeviceIndex into the constant that its Case's device gives."""

from collections import defaultdict
from collections.abc import Mapping

from prelite_passes.analysis.constants import identity_chain
from prelite_passes.ir import Attributes, Function, Module, Node, Rewriter, Tensor, Uses, Value
from prelite_passes.ir.lazy_numpy import np
from prelite_passes.ir.opcodes import CASES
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
            _resolve(module, index, positions, uses, rewriter)


def _resolve(
    module: Module, index: Node, positions: dict[Node, int], uses: Uses, rewriter: Rewriter
) -> None:
    chains = {case: identity_chain(case.inputs[0], module) for case in positions}
    in_place = None
    if _only_selects(module, chains, uses):  # Any other reader needs the DeviceIndex's own answer.
        in_place = next(iter(positions.values()))
        index.op, index.origin = "Const", None
        index.attrs = Attributes({"value": Tensor.of(np.array(in_place, np.int32))})
        index.output.type = index.output.type.with_shape(())
    constants: dict[int, Value] = {}
    for case, position in positions.items():
        if position == in_place:
            continue
        if position not in constants:
            constants[position] = rewriter.before(index).constant(np.array(position, np.int32))
            constants[position].node.wait_for(index.controls)
        if any(value.node.controls for value in chains[case][:-1]):
            case.wait_for([case.inputs[0].node])
        case.inputs[0] = constants[position]


def _only_selects(module: Module, chains: Mapping[Node, list[Value]], uses: Uses) -> bool:
    """Whether the values on the way to these Cases serve nothing but their choice of a branch."""
    values = {value for chain in chains.values() for value in chain}
    if any(uses.is_returned(v) or v in module.fetches or v.node in module.fetches for v in values):
        return False
    # Each Case reads one of them, and so does each copy.
    return sum(len(uses.readers(value)) for value in values) == len(chains) + len(values) - 1
