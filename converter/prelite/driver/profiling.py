"""Where a finished file's time and size go, layer by layer."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from prelite.common.calls import Call, Refusal
from prelite.driver.context import new_context
from prelite.driver.file_attempt import aliases_among
from prelite.driver.workspace import Workspace
from prelite.quantization.layers import layers_of, merged_layers
from prelite.runtimes import litert
from prelite.samples import fit_samples
from prelite.verification import inputs
from prelite.verification.deadlines import endless_loop, first_deadline
from prelite.verification.specs import InputSpec, file_input_specs
from prelite.workers.process import WorkerTimeoutError
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module, Node, Uses
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.tfl.signatures import entry_points
from prelite_passes.tflite import summary
from prelite_passes.tflite.excerpts import called_functions, is_source, with_sources


@dataclass(frozen=True)
class LayerProfile:
    name: str
    signature: str
    microseconds: float | None
    """The layer's time, or None if the signature could not be timed."""
    bytes: int
    """The size of the layer's constants. One that several layers read counts for each."""
    kernel: str | None
    """`XNNPACK`, `plain`, or `mixed` if it has ops of both. None if LiteRT cannot load the file."""
    ops: dict[str, int]
    plain_ops: dict[str, int]
    merged: list[str]
    """The other layers whose work the converter has merged into these ops."""
    position: int
    """Its place in the order in which the signature's layers begin to run."""


@dataclass(frozen=True)
class TimedCall:
    """The call of one signature in which its layers were timed."""

    signature: str
    input_shapes: dict[str, tuple[int, ...]]
    microseconds: float | None = None
    """The time of the whole call."""
    plain_share: float | None = None
    """The plain kernels' fraction of the layers' time, or None if there is a loop or a branch."""
    problem: str | None = None
    """The reason why the call could not be timed."""


@dataclass(frozen=True)
class Profile:
    layers: list[LayerProfile]
    """The layers, with the slowest first."""
    calls: list[TimedCall]


def profile_file(content: bytes, module: Module, workspace: Workspace) -> Profile:
    """Measure the layers of the file that has the bytes `content` and was read as `module`.

    It is the workspace's model, or the file that this model was converted to.
    """
    workspace.progress("profiling")
    profiler = _Profiler(content, module, workspace)
    found = [profiler.profile(signature) for signature in profiler.signatures]
    layers = [layer for each in found for layer in each.layers]
    layers.sort(key=lambda layer: (-(layer.microseconds or 0), -layer.bytes))
    return Profile(layers, [call for each in found for call in each.calls])


class _Profiler:
    def __init__(self, content: bytes, module: Module, workspace: Workspace) -> None:
        self._content = content
        self._workspace = workspace
        self._module = module
        wanted = workspace.options.signatures
        entries = entry_points(module)
        self._entries = {key: entries[key] for key in entries if key in wanted} or entries
        self._aliases = aliases_among(self._entries)
        self.signatures = [key for key in self._entries if key not in self._aliases]
        self._names = _layer_names(module)
        self._in_xnnpack = _in_xnnpack(content, module)

    def profile(self, signature: str) -> Profile:
        ops = opcodes.operators(self._entries[signature].function)
        positions = [at for at, node in enumerate(ops) if not is_source(node)]
        # A layer has several parts if its ops change kernels, or take turns with another layer's.
        kinds = {at: (self._names[ops[at]], self._is_plain(ops[at])) for at in positions}
        parts = [list(part) for _, part in groupby(positions, kinds.get)]
        layers: dict[str, list[Node]] = {}
        for at in positions:
            layers.setdefault(self._names[ops[at]], []).append(ops[at])
        seconds: dict[str, float] = {}
        try:
            call, times = self._time(signature, parts, layers)
        except PreliteError as error:
            timed = TimedCall(signature, {}, problem=str(error))
        else:
            shapes = {name: array.shape for name, array in call.inputs.items()}
            in_plain = 0.0
            for part, taken in zip(parts, times.parts, strict=True):
                name, is_plain = kinds[part[0]]
                seconds[name] = seconds.get(name, 0) + taken
                in_plain += taken * is_plain
            has_bodies = called_functions(
                self._module, (n for n in ops if n.op != opcodes.CALL_ONCE)
            )
            share = None if has_bodies else in_plain / (sum(times.parts) or 1)
            timed = TimedCall(signature, shapes, _microseconds(times.whole), share)
        rows = [
            self._row(name, signature, position, nodes, seconds.get(name))
            for position, (name, nodes) in enumerate(layers.items())
        ]
        return Profile(rows, [timed])

    def _time(
        self, signature: str, parts: list[list[int]], layers: Mapping[str, Sequence[Node]]
    ) -> "tuple[Call, litert.profiling.Times]":
        """Time the first of the possible calls that the file takes."""
        loops = [name for name, own in layers.items() if any(n.op == opcodes.WHILE for n in own)]
        limit, refusals = first_deadline(self._content, may_not_end=bool(loops)), []
        hint = "give samples that it takes with --inputs"
        for call in self._calls(signature):
            try:
                outcome = litert.profiling.time_parts(self._content, call, parts, limit)
            except WorkerTimeoutError:
                raise PreliteError(endless_loop(loops, limit), hint=hint) from None
            if not isinstance(outcome, Refusal):
                return call, outcome
            if outcome.lacks_kernel:
                custom = ", ".join(sorted(summary.count_ops(self._module)[1]))
                raise PreliteError(f"LiteRT lacks the kernel of a Flex or custom op ({custom})")
            refusals.append(outcome.reason)
        raise PreliteError(f"LiteRT refuses the call ({refusals[0]})", hint=hint)

    def _calls(self, signature: str) -> Iterator[Call]:
        """Yield the user's first sample, or else the verifier's first call at each of its sizes."""
        specs = file_input_specs(self._module, new_context())
        if sample := self._sample(signature, {key: specs[key] for key in self._entries}):
            yield sample
            return
        own, tried = specs[signature], []
        for sizes in inputs.candidate_sizes(own):
            if sizes[0] not in tried:
                tried.append(sizes[0])
                yield Call(signature, inputs.series(own, sizes, count=1)[0])

    def _sample(self, signature: str, specs: dict[str, dict[str, InputSpec]]) -> Call | None:
        options = self._workspace.options
        if not (data := self._workspace.inputs or self._workspace.calibration):
            return None
        try:
            samples = fit_samples(
                data, specs, self._aliases, options.normalization, options.sample_rate
            )
        except PreliteError:  # The samples fit the model, and a stream has other inputs.
            return None
        calls = samples.calls().get(signature)
        return calls[0] if calls else None

    def _is_plain(self, node: Node) -> bool:
        return self._in_xnnpack is not None and node not in self._in_xnnpack

    def _row(
        self, name: str, signature: str, position: int, own: list[Node], seconds: float | None
    ) -> LayerProfile:
        inner = (node for each in called_functions(self._module, own) for node in each.body.nodes)
        nodes = with_sources([*own, *inner])
        size = sum(summary.stored_bytes(value) for node in nodes for value in node.outputs)
        ops = [node for node in nodes if not is_source(node)]
        kernel, plain = None, list(filter(self._is_plain, ops))
        if self._in_xnnpack is not None:
            kernel = "plain" if len(plain) == len(ops) else "mixed" if plain else "XNNPACK"
        time = None if seconds is None else _microseconds(seconds)
        counts, merged = (_counted(ops), _counted(plain)), merged_layers(name, own)
        return LayerProfile(name, signature, time, size, kernel, *counts, merged, position)


def _layer_names(module: Module) -> dict[Node, str]:
    """Name each op's layer.

    An op that only changes a type belongs to the layer of its first reader, or else to that of its
    input.
    """
    layers = layers_of(module)
    names = {node: name for name, nodes in layers.items() for node in nodes}
    casts = opcodes.QUANTIZE, opcodes.DEQUANTIZE
    loose = {n for nodes in layers.values() if all(n.op in casts for n in nodes) for n in nodes}
    for function in module.functions:
        uses = Uses(function)
        for node in (each for each in reversed(function.body.nodes) if each in loose):
            neighbours = *uses.readers(node.output), node.inputs[0].node, node
            names[node] = next(names[each] for each in neighbours if each in names)
    return names


def _in_xnnpack(content: bytes, module: Module) -> Collection[Node] | None:
    try:
        verdicts = litert.delegation.taken_by_xnnpack(content)
    except PreliteError:
        return None
    pairs = zip(opcodes.all_operators(module), verdicts, strict=True)
    return {node for node, is_taken in pairs if is_taken}


def _counted(ops: Sequence[Node]) -> dict[str, int]:
    return dict(Counter(map(opcodes.operator_name, ops)))


def _microseconds(seconds: float) -> float:
    return round(1e6 * seconds, 2)
