"""The arena that a file needs on a Cortex-M, worked out as Micro's allocator and planner would."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from prelite.formats.tflite.layout import tensors_in_order
from prelite_passes.ir import Function, Module, Node, Value
from prelite_passes.ir.tfl import metadata, opcodes, tensors
from prelite_passes.ir.tfl.signatures import main_function
from prelite_passes.targets.cmsis_nn_memory import (
    UNKNOWN,
    Buffers,
    Build,
    buffers,
    byte_size,
    round_up,
    structure_size,
)

_ALIGNMENT = 16
# The sizes of Micro's structures, with pointers of 32 bits.
_ALLOCATOR = 208
_SUBGRAPH = 12
_TENSOR = 12
_OPERATOR = 32
_VARIABLE = 20
_FULL_TENSOR = 52
"""A tensor with its quantization.

A port has one, and so has each operand while its op is prepared.
"""
_SCRATCH_REQUEST = 12
_SPARE_REQUESTS = 12
_PLANNER_ENTRY = 24
"""The bytes that the planner needs, while it plans, for each tensor and each scratch buffer."""
_PLANNED_BUFFER = 40
"""The further bytes that it needs for each buffer that it has to place."""


@dataclass
class _Lifetime:
    size: int
    first: int
    last: int


def is_predictable(module: Module) -> bool:
    """Whether the arena can be computed: all kernels are known, and Micro places the tensors."""
    names = (entry["name"] for entry in module.graph.attrs.get(metadata.METADATA, ()))
    ops = {node.op for node in opcodes.all_operators(module)}
    return metadata.MEMORY_PLAN not in names and ops.isdisjoint(UNKNOWN)


def least_arena(module: Module) -> int:
    """Return the arena's size in bytes, for the build of CMSIS-NN that needs most."""
    return max(least_arena_for(module, build) for build in Build)


def least_arena_for(module: Module, build: Build) -> int:
    """Return the arena's size in bytes for this build.

    The arena's end holds what lasts. Its start serves to prepare, to plan, and then to run.
    """
    asked = {node: buffers(node, build) for node in opcodes.all_operators(module)}
    values = [value for function in module.functions for value in tensors_in_order(function)]
    scratch_count = sum(len(each.scratch) for each in asked.values())
    requests = _SCRATCH_REQUEST * (scratch_count + _SPARE_REQUESTS)
    lasting = _ALLOCATOR + _SUBGRAPH * len(module.functions) + _TENSOR * len(values)
    lasting += _OPERATOR * len(asked) + _variable_bytes(module)
    lasting += sum(map(structure_size, asked))
    preparing = 0
    for node, each in asked.items():
        lasting += _aligned_sum(each.persistent)
        preparing = max(preparing, lasting + requests + _bytes_to_prepare(node))
    lasting += _aligned_sum(map(byte_size, filter(tensors.is_variable, values))) + 4 * scratch_count
    lifetimes = _lifetimes(module, values, asked)
    entries = _PLANNER_ENTRY * (len(values) + scratch_count)
    planning = lasting + requests + entries + _PLANNED_BUFFER * len(lifetimes)
    main = main_function(module)
    ports = (4 + _FULL_TENSOR) * (len(main.arguments) + len(main.body.results))
    return max(preparing, planning, lasting + ports + _planned_bytes(lifetimes))


def kernel_bytes(module: Module) -> int:
    """The most that the kernels' own buffers can add to an arena."""
    nodes = list(opcodes.all_operators(module))
    by_build = ([buffers(node, build) for node in nodes] for build in Build)
    return max(
        sum(_aligned_sum(each.persistent) for each in asked)
        + max((_aligned_sum(each.scratch) for each in asked), default=0)
        for asked in by_build
    )


def _aligned_sum(sizes: Iterable[int]) -> int:
    return sum(round_up(size, _ALIGNMENT) for size in sizes)


def _variable_bytes(module: Module) -> int:
    sizes: dict[object, int] = {}
    for node in opcodes.all_operators(module):
        if node.op == "tfl.assign_variable":
            handle, value = node.inputs
            sizes[handle.node.attrs.get("shared_name", handle)] = byte_size(value)
    return _VARIABLE * len(sizes) + _aligned_sum(sizes.values())


def _bytes_to_prepare(node: Node) -> int:
    """Return the temporary bytes that preparing the op takes.

    Each tensor gets a copy of its zero points. A convolution asks twice for all but its bias.
    """
    listed = [*node.inputs, *node.outputs]
    if "conv" in node.op:
        listed += [*node.inputs[:2], *node.outputs]
    given = [each for each in listed if not tensors.is_absent(each)]
    scales = (each.type.quantization.scales for each in given if each.type.quantization)
    return _FULL_TENSOR * len(given) + 4 * sum(each.size for each in scales)


def _lifetimes(
    module: Module, values: Sequence[Value], asked: Mapping[Node, Buffers]
) -> list[_Lifetime]:
    """Return the lifetime of each buffer that the planner places, in the planner's order.

    A subgraph's ops count inside their caller.
    """
    found: dict[Value, _Lifetime] = {}
    scratch: dict[Node, list[_Lifetime]] = {}
    now = 0

    def use(used: Iterable[Value]) -> None:
        for value in used:
            if not (tensors.is_absent(value) or tensors.is_constant(value)):
                size = 0 if tensors.is_variable(value) else byte_size(value)
                found.setdefault(value, _Lifetime(size, now, now)).last = now

    def run(function: Function, callers: frozenset[Function]) -> None:
        nonlocal now
        use(function.arguments)
        for node in opcodes.operators(function):
            now += 1
            use(tensors.outputs_of(node))
            for callee in _callees(module, node):
                now += 1
                if callee not in callers:
                    run(callee, callers | {callee})
            use((*node.inputs, *tensors.outputs_of(node)))
            new = [_Lifetime(size, now, now) for size in asked[node].scratch]
            for each in scratch.setdefault(node, new):
                each.last = now
        use(function.body.results)

    run(main_function(module), frozenset())
    # The tensors of a subgraph that nothing calls all count as in use before the first op.
    now = -1
    use(value for value in values if value not in found)
    listed = [found[value] for value in values if value in found and found[value].size]
    return listed + [each for node in asked for each in scratch.get(node, ())]


def _callees(module: Module, node: Node) -> list[Function]:
    order = "cond", "body", "then", "else", "init"
    return [module.functions[node.attrs[key].name] for key in order if key in node.attrs]


def _planned_bytes(lifetimes: Sequence[_Lifetime]) -> int:
    """Place the buffers as Micro's planner does, and return the bytes that they span.

    The largest buffer goes first, and of equal ones the last. Each takes the lowest gap.
    """
    placed: dict[int, list[tuple[int, int]]] = {}
    """For each time step, the offsets at which the buffers then in use start and end."""
    total, by_size = 0, sorted(lifetimes, key=lambda each: round_up(each.size, _ALIGNMENT))
    for each in reversed(by_size):
        size, offset = round_up(each.size, _ALIGNMENT), 0
        times = [placed.setdefault(time, []) for time in range(each.first, each.last + 1)]
        for start, end in sorted({span for spans in times for span in spans}):
            if start - offset >= size:
                break
            offset = max(offset, end)
        for spans in times:
            spans.append((offset, offset + size))
        total = max(total, offset + size)
    return total
