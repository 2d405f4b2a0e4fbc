"""Changes to a TFLite file's signatures that leave its computation as it is."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from prelite_passes.ir import Module, Value
from prelite_passes.ir.calls import references
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.tfl.signatures import entry_points, keep_ports, set_signatures, signatures_of

_READABLE = ("float32", "int32", "int64", "int16", "int8", "uint8")


def order_ports(module: Module, key: str, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Put a signature's named ports first, in the given order.

    The converter leaves ports in no useful order, and C++, Java and Micro apps go by index.
    """
    entry = signatures_of(module)[key]

    def ordered(names: Sequence[str], positions: Mapping[str, int], count: int) -> list[int]:
        first = [positions[name] for name in names if name in positions]
        return list(dict.fromkeys([*first, *range(count)]))

    function = entry.function
    keep_ports(
        module,
        function,
        ordered(inputs, entry.input_positions, len(function.arguments)),
        ordered(outputs, entry.output_positions, len(function.results)),
    )


def add_aliases(module: Module, aliases: Mapping[str, str]) -> None:
    """Add a second name for some signatures, on the same subgraph.

    `aliases` maps each new name to the name of an existing signature.
    """
    signatures = signatures_of(module)
    set_signatures(module, signatures | {new: signatures[old] for new, old in aliases.items()})


def keep_signatures(module: Module, keys: Collection[str]) -> None:
    """Drop all signatures but `keys`, and the subgraphs that only the dropped ones run."""
    signatures = {key: entry for key, entry in signatures_of(module).items() if key in keys}
    set_signatures(module, signatures)
    needed = list(dict.fromkeys(entry.function for entry in signatures.values()))
    for function in module.functions:
        function.public = function in needed
    seen = {function.name for function in needed}
    for function in needed:
        callees = {name for _, name in references(function)} - seen
        seen |= callees
        needed += (module.functions[name] for name in callees)
    for function in module.functions.except_for(seen):
        module.functions.remove(function)


def inner_port(number: int) -> str:
    return f"prelite/inner{number}"


def computed_values(module: Module, key: str) -> list[Value]:
    """The results of a signature's own ops that a runtime can hand out."""
    nodes = opcodes.operators(entry_points(module)[key].function)
    values = (value for node in nodes for value in tensors.outputs_of(node))
    return [v for v in values if str(v.type.dtype) in _READABLE and not tensors.is_variable(v)]


def expose(module: Module, key: str, values: Sequence[Value]) -> None:
    """Add each value as an output named `inner_port(position)`, so that any runtime shows it."""
    entries = entry_points(module)
    entry = entries[key]
    results = list(entry.function.body.results)
    positions = {value: at for at, value in enumerate(results)}
    for value in values:
        if positions.setdefault(value, len(results)) == len(results):
            results.append(value)
    tensors.set_results(entry.function, results)
    added = {inner_port(number): positions[value] for number, value in enumerate(values)}
    entries[key] = replace(entry, output_positions={**entry.output_positions, **added})
    set_signatures(module, entries)
