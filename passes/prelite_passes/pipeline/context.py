"""What a pass gets from outside the module."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from prelite_passes.ir import Array, Function, Module, Node, Shape
from prelite_passes.ir.definitions import OpRegistry
from prelite_passes.pipeline.remarks import Remarks


class TensorFlow(Protocol):
    """Questions that only TensorFlow can answer. The first takes seconds, so try all else first."""

    def infer_shapes(
        self, node: Node, shapes: Sequence[Shape], constants: Sequence[Array | None]
    ) -> list[Shape] | None:
        """The shapes of the node's outputs; None if TensorFlow cannot tell."""

    def evaluate(self, node: Node, inputs: Sequence[Array]) -> list[Array] | None:
        """The node's outputs; None if it cannot run here."""

    def run(
        self, module: Module, function: Function, calls: Sequence[Sequence[Array]]
    ) -> list[list[Array]] | None:
        """The function's results for each list of arguments; None if it cannot run here."""

    def gradient(self, module: Module, function: Function) -> list[Function]:
        """Return the gradient function, followed by the functions that it needs.

        It maps the arguments and the results' gradients to the arguments' gradients. `PreliteError`
        is raised if there is none.
        """

    def stablehlo(self, content: bytes) -> Module:
        """Return the program that an `XlaCallModule` holds.

        Raises `DeclinedError` if it cannot be read, and `PreliteError` if it crashes the reader.
        """


@dataclass
class Context:
    ops: OpRegistry
    tensorflow: TensorFlow
    remarks: Remarks = field(default_factory=Remarks)
    analysis: Any = field(default=None, repr=False, compare=False)
    """The latest analysis, which `analyze` keeps here from pass to pass."""
