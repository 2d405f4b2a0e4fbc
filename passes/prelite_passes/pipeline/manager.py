"""Running passes in order."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.verifier import NewNodes, verify
from prelite_passes.pipeline.base import Pass
from prelite_passes.pipeline.context import Context

Observer = Callable[[Pass, Module], AbstractContextManager[object]]
"""Wraps the run of one pass, to time it or to print the IR around it."""


@dataclass(frozen=True)
class PassManager:
    passes: Sequence[Pass]

    def run(self, module: Module, context: Context, observers: Sequence[Observer] = ()) -> None:
        new_nodes = NewNodes(module, context.ops)
        for step in (inner for outer in self.passes for inner in outer.expanded()):
            context.remarks.source = step.name
            with ExitStack() as stack:
                for observer in observers:
                    stack.enter_context(observer(step, module))
                step.run(module, context)
                _verify_after(step, module, new_nodes)


def _verify_after(step: Pass, module: Module, new_nodes: NewNodes) -> None:
    try:
        verify(module)
        new_nodes.verify()
    except PreliteError as error:
        raise PreliteError(
            f"{step.name} left the module invalid: {error.message}",
            error.where,
            "this is a fault in the pass",
        ) from None
