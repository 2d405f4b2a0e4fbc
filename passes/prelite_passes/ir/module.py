"""Functions, and the module that holds them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from prelite_passes.errors import PreliteError
from prelite_passes.ir.attributes import Attributes, Tensor
from prelite_passes.ir.graph import Block, Location, Node, Value
from prelite_passes.ir.names import Names
from prelite_passes.ir.types import Shape, Type


@dataclass(eq=False, slots=True)
class Result:
    """One declared result of a function."""

    name: str
    type: Type
    origin: Any = None
    attrs: Attributes = field(default_factory=Attributes)


@dataclass(eq=False, slots=True)
class Function:
    name: str
    blocks: list[Block] = field(default_factory=lambda: [Block()])
    results: list[Result] = field(default_factory=list)
    attrs: Attributes = field(default_factory=Attributes)
    defaults: dict[str, Any] = field(default_factory=dict)
    """The values of placeholders that a call need not bind."""
    public: bool = False
    """Whether the function is called from outside the module, so it and its signature stay."""
    is_declaration: bool = False
    origin: Any = None
    location: Location | None = None

    @property
    def body(self) -> Block:
        return self.blocks[0]

    @property
    def arguments(self) -> list[Value]:
        return self.blocks[0].arguments

    def where(self, node: Node | None = None) -> str:
        """Describe the location of this function, or of one of its nodes, for a message."""
        if location := (node and node.location) or self.location:
            return str(location)
        parts = [f"function '{self.name}'"] if self.name else []
        return ", ".join([*parts, f"node '{node.name}'"] if node else parts)


class Library:
    """Functions by name, in the order in which they were added."""

    def __init__(self, functions: Iterable[Function] = ()) -> None:
        self._functions: dict[str, Function] = {}
        self._names = Names()
        for function in functions:
            self.add(function)

    def __iter__(self) -> Iterator[Function]:
        return iter(list(self._functions.values()))

    def __len__(self) -> int:
        return len(self._functions)

    def __contains__(self, name: str) -> bool:
        return name in self._functions

    def __getitem__(self, name: str) -> Function:
        return self._functions[name]

    def get(self, name: str) -> Function | None:
        return self._functions.get(name)

    def add(self, function: Function) -> Function:
        if function.name in self._functions:
            where = str(function.location or "")
            raise PreliteError(f"two functions are named '{function.name}'", where)
        self._functions[function.name] = function
        self._names.reserve(function.name)
        return function

    def remove(self, function: Function) -> None:
        del self._functions[function.name]

    def except_for(self, names: Collection[str]) -> list[Function]:
        return [function for function in self if function.name not in names]

    def fresh_name(self, base: str) -> str:
        return self._names.fresh(base)


@dataclass(frozen=True)
class Stream:
    """How a signature takes its sequence in chunks. The keys are the names of its ports."""

    input_axes: dict[str, int]
    output_axes: dict[str, int]
    """The time axes. An output that has none equals the model's only after the last chunk."""
    whole_shapes: dict[str, Shape]
    """The shapes of those inputs in the source model."""
    states: dict[str, bool] = field(default_factory=dict)
    """The ports that are states, each an input and an output.

    A state maps to True if the source itself was stateful.
    """
    warm_up: dict[str, int] = field(default_factory=dict)
    """For each output with a time axis, the number of steps before the model's first."""
    delay: dict[str, int] = field(default_factory=dict)
    """For each such output, how many of the model's last steps are still waiting for more input."""
    step_multiple: int = 1
    """The number of steps in one call must be a multiple of this."""
    history: int = 0
    """The past input steps that the windows look back on."""
    slides: bool = False
    """Whether every output is the model's answer for the latest window."""
    capacity: int | None = None
    """The most steps that the stream can take, if a position table or a fixed length limits it."""
    has_attention: bool = False
    growing_axes: dict[str, int] = field(default_factory=dict)
    """The states that get longer from call to call, each with the axis along which it does."""
    dropped_masks: dict[str, str] = field(default_factory=dict)
    """The model's inputs that the stream takes to be all ones, each with its element type."""
    mask_fill: float | None = None
    """The largest of the numbers that the model adds to the scores of later steps to hide them."""
    differs_at_padding: bool = False
    """Whether the outputs for padded steps, which may see no key, are other than the model's."""


@dataclass(eq=False, slots=True)
class Signature:
    """A named entry point into a SavedModel's graph."""

    inputs: dict[str, Value]
    outputs: dict[str, Value]
    stream: Stream | None = None


@dataclass(eq=False, slots=True)
class Module:
    graph: Function = field(default_factory=lambda: Function(""))
    """A GraphDef's nodes, or the ops that stand beside the functions of an MLIR module."""
    functions: Library = field(default_factory=Library)
    gradients: dict[str, str] = field(default_factory=dict)
    signatures: dict[str, Signature] = field(default_factory=dict)
    variables: dict[str, Tensor] = field(default_factory=dict)
    """Saved values, by the name of the graph's node or the symbol that stands for the variable."""
    feeds: list[Value] = field(default_factory=list)
    fetches: list[Value | Node] = field(default_factory=list)
    housekeeping: set[Node] = field(default_factory=set)
    """The graph's nodes that neither a signature nor an initializer runs, like the saver's."""
    anchors: set[Node] = field(default_factory=set)
    """The graph's nodes that are known outside by name. They stay, with their outputs."""
    origin: Any = None

    def all_functions(self) -> list[Function]:
        return [self.graph, *self.functions]

    def adopt(self, other: "Module") -> None:
        """Take over all that `other` holds."""
        for name in self.__slots__:
            setattr(self, name, getattr(other, name))
