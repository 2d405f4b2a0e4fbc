"""The table of one runtime: for each op, whether it is taken, slow, wrong or refused, and why."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from prelite_passes.errors import first_few
from prelite_passes.ir import DType, Function, Module, Node, Value
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.tfl.signatures import entry_functions, entry_points
from prelite_passes.ir.types import is_static
from prelite_passes.ops.tfl import data_operand

Condition = Callable[[Node], bool]

_MOST_NAMED = 12


class Support(IntEnum):
    TAKEN = 0
    SLOW = 1
    """The result is right, but another form of the same computation is faster."""
    WRONG = 2
    """The runtime accepts the node, and gives wrong numbers."""
    REFUSED = 3


@dataclass(frozen=True)
class Row:
    """An exception to what a runtime's list of ops says."""

    support: Support
    ops: frozenset[str]
    reason: str
    """The text that follows the runtime's name in a message. `{ops}` stands for the ops."""
    types: frozenset[str] = frozenset()
    """Unless it is empty, the row is only about data of these types.

    A name such as `int8` means plain integers, and `quantized int8` integers with a scale.
    """
    when: Condition | None = None
    """Unless it is None, the row is only about the nodes for which this holds."""
    only_on_devices: bool = False
    """Whether the row is about kernels that only devices have, so that no test can show it."""


class Verdict(NamedTuple):
    support: Support
    reason: str = ""
    row: Row | None = None
    """The row that decided, if one did."""


_TAKEN = Verdict(Support.TAKEN)
_NO_KERNEL = Verdict(Support.REFUSED, "has no kernel for {ops}")
_CUSTOM_KERNEL = Verdict(Support.REFUSED, "needs the app to register a kernel for {ops}")


@dataclass(frozen=True)
class RuntimeTable:
    name: str
    """The value of `--runtime`, and the module of `prelite.runtimes` that runs files in it."""
    label: str
    """The runtime's name in messages."""
    backend: str
    """The name of the kernels that the runtime runs in place of LiteRT's plain ones."""
    has_kernel: Callable[[str], bool]
    """Tells whether the runtime has a builtin op at all."""
    custom_ops: frozenset[str]
    """The custom ops that the runtime has without the app's help."""
    rows: tuple[Row, ...]
    modes: tuple[str, ...]
    """The values of `--quantize` whose files the runtime runs."""
    refused_port_types: Mapping[str, str] = field(default_factory=dict)
    """The values of `--io-type` that cannot be verified in this runtime, and why."""
    takes_open_shapes: bool = True
    resizes_cheaply: bool = True
    """Whether an input may have another size in each call, as the chunks of a stream do."""
    takes_several_signatures: bool = True
    takes_computed_lstm_states: bool = True
    """Whether it has the ops that the converter puts between a computed state and a fused LSTM."""
    has_arena: bool = False
    """Whether all its tensors must fit one block of memory, whose size the app has to know."""
    package: tuple[str, str] | None = None
    """The Python module of the runtime, if it is not always installed, and how to get it."""
    returns_inputs: bool = True
    """Whether an input of the file may also be one of its outputs."""
    lost_outputs: Callable[[Function], list[Value]] | None = None
    """Finds the known cases in which the runtime fails to write an output that an op reads too."""
    fixes_open_batch: bool = False
    """Whether an open batch becomes 1, where the runtime takes no open shapes."""
    computes_in_float16: bool = False
    """Whether the runtime computes in float16 by default, also for a float32 file."""
    fallback: "RuntimeTable | None" = None
    """The runtime that takes over the ops that this one refuses, if there is one."""

    @cached_property
    def _rows_by_op(self) -> dict[str, list[Row]]:
        found: dict[str, list[Row]] = {}
        for row in sorted(self.rows, key=lambda row: -row.support):
            for op in row.ops:
                found.setdefault(op, []).append(row)
        return found

    @property
    def has_xnnpack(self) -> bool:
        return self.backend == "XNNPACK"

    def verdict(self, node: Node) -> Verdict:
        if node.op == opcodes.CUSTOM:
            return _TAKEN if opcodes.operator_name(node) in self.custom_ops else _CUSTOM_KERNEL
        data = data_operand(node.op, node.inputs)
        type = str(data.type.with_shape(None)) if data else ""
        return self._look_up(node.op, type, lambda condition: condition(node))

    def takes_node(self, node: Node) -> bool:
        return self.verdict(node).support < Support.WRONG

    def verdict_on(self, op: str, type: DType | str | None, given: Condition | None) -> Verdict:
        """The verdict on a node that does not exist yet, and that meets the condition `given`."""
        return self._look_up(op, str(type), lambda condition: condition is given)

    def takes(
        self, op: str, type: DType | str | None = None, given: Condition | None = None
    ) -> bool:
        return self.verdict_on(op, type, given).support < Support.WRONG

    def _look_up(self, op: str, type: str, holds: Callable[[Condition], bool]) -> Verdict:
        if not self.has_kernel(op):
            return _NO_KERNEL
        for row in self._rows_by_op.get(op, ()):
            if (not row.types or type in row.types) and (row.when is None or holds(row.when)):
                return Verdict(row.support, row.reason.replace("{type}", type), row)
        return _TAKEN

    @property
    def on_the_cpu(self) -> "RuntimeTable":
        """The runtime that runs the whole file on any machine."""
        return self.fallback or self

    def objections(self, nodes: Iterable[Node]) -> list[str]:
        """Return one sentence for each reason why some of the nodes are refused or wrong."""
        by_reason: dict[str, set[str]] = {}
        for node in nodes:
            if (verdict := self.verdict(node)).support >= Support.WRONG:
                by_reason.setdefault(verdict.reason, set()).add(opcodes.operator_name(node))
        return [
            f"{self.label} {reason.replace('{ops}', first_few(sorted(names), _MOST_NAMED))}"
            for reason, names in sorted(by_reason.items())
        ]

    def objection_to(self, module: Module) -> str | None:
        """Why the runtime does not take the whole file, or None if it does."""
        of_ports = (reason for reason, _ in self._port_objections(module))
        of_ops = self.objections(opcodes.all_operators(module))
        return "; ".join([*of_ports, *of_ops, *self.output_objections(module)]) or None

    def output_objections(self, module: Module) -> list[str]:
        """Return one sentence about the outputs that the runtime leaves unwritten, if any."""
        if not self.lost_outputs:
            return []
        lost = {value for each in entry_functions(module) for value in self.lost_outputs(each)}
        ports = (port for entry in entry_points(module).values() for port in entry.outputs.items())
        names = sorted({f"'{name}'" for name, value in ports if value in lost})
        cause = "as it merges the op that gives it with the op that reads it"
        outputs = first_few(names, _MOST_NAMED)
        sentence = f"{self.label} may give zeros for the output {outputs}, {cause}"
        return [sentence] if names else []

    def flags_for_ports(self, module: Module) -> list[str]:
        """The flags with which a model gets ports that the runtime takes."""
        return [flag for _, flag in self._port_objections(module)]

    def _port_objections(self, module: Module) -> Iterator[tuple[str, str]]:
        entries = entry_points(module)
        if not self.takes_several_signatures and len(entry_functions(module)) > 1:
            yield (
                f"{self.label} runs one signature, and the file has {', '.join(entries)}",
                "--signature NAME",
            )
        inputs = {name: v for entry in entries.values() for name, v in entry.inputs.items()}
        # An open batch runs at the size that the file stores. Old files give scalars no rank.
        names = [name for name, v in inputs.items() if not is_static((v.type.shape or ())[1:])]
        if names and not self.takes_open_shapes:
            yield (
                f"{self.label} needs static shapes, and that of the input '{names[0]}' is open",
                "--input-shape NAME=SHAPE",
            )
