"""The nodes that use a lookup table or a variable."""

from dataclasses import dataclass

from prelite_passes.analysis.flow import Readers, Use, invocations
from prelite_passes.ir import Function, Module, Node, Value
from prelite_passes.ir.opcodes import IDENTITIES


@dataclass(frozen=True)
class Handle:
    """A node that names a table or a variable."""

    function: Function
    node: Node
    uses: list[Use]
    """The nodes that read or write through the handle, also inside calls, branches and loops."""
    carriers: list[Use]
    """The nodes that only pass the handle on."""
    escapes: bool
    """Whether a function returns the handle, so that it may have more uses."""

    @classmethod
    def of(cls, module: Module, readers: Readers, function: Function, node: Node) -> "Handle":
        uses: list[Use] = []
        carriers: list[Use] = []
        for use, _ in readers.follow(function, node.output, None, _past_copies):
            passes_on = use.node.op in IDENTITIES or invocations(module, use.node)
            (carriers if passes_on else uses).append(use)
        escapes = None in readers.of(function, node.output, IDENTITIES)
        return cls(function, node, uses, carriers, escapes)


def _past_copies(use: Use, state: None) -> list[tuple[Value, None]]:
    return [(use.node.outputs[use.position], state)] if use.node.op in IDENTITIES else []
