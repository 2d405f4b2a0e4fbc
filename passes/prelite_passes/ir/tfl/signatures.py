"""The signatures of a TFLite file, which name a subgraph's inputs and outputs.

They are the module's attribute `tfl.signatures`, in the file's order. Each port is a pair of its
name and its position among the function's arguments or results, so a rewrite that returns another
value in the same place need not touch them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from prelite_passes.ir.attributes import FunctionRef
from prelite_passes.ir.graph import Value
from prelite_passes.ir.module import Function, Module
from prelite_passes.ir.names import Names
from prelite_passes.ir.tfl.tensors import OUTPUT_NAME, name_of

SIGNATURES = "tfl.signatures"
DEFAULT_KEY = "serving_default"


@dataclass(frozen=True)
class EntryPoint:
    """A function as one signature sees it. The ports give positions, by name."""

    function: Function
    input_positions: Mapping[str, int]
    output_positions: Mapping[str, int]

    @property
    def inputs(self) -> dict[str, Value]:
        return {name: self.function.arguments[at] for name, at in self.input_positions.items()}

    @property
    def outputs(self) -> dict[str, Value]:
        results = self.function.body.results
        return {name: results[at] for name, at in self.output_positions.items()}


def signatures_of(module: Module) -> dict[str, EntryPoint]:
    """Return the file's signatures. Old files have none."""
    return {
        each["key"]: EntryPoint(
            module.functions[each["function"].name], dict(each["inputs"]), dict(each["outputs"])
        )
        for each in module.graph.attrs.get(SIGNATURES, ())
    }


def set_signatures(module: Module, signatures: Mapping[str, EntryPoint]) -> None:
    if not signatures:
        module.graph.attrs.pop(SIGNATURES, None)
        return
    module.graph.attrs[SIGNATURES] = tuple(
        {
            "key": key,
            "function": FunctionRef(entry.function.name),
            "inputs": tuple(entry.input_positions.items()),
            "outputs": tuple(entry.output_positions.items()),
        }
        for key, entry in signatures.items()
    )


def main_function(module: Module) -> Function:
    """The first public function, which is the one that a runtime's indices refer to."""
    functions = list(module.functions)
    return next((function for function in functions if function.public), functions[0])


def entry_points(module: Module) -> dict[str, EntryPoint]:
    """Return the signatures, or else the main function with its ports named after their tensors."""
    if signatures := signatures_of(module):
        return signatures
    main = main_function(module)
    inputs = [name_of(value) for value in main.arguments]
    outputs = [result.attrs.get(OUTPUT_NAME, "") for result in main.results]
    return {DEFAULT_KEY: EntryPoint(main, _numbered(inputs, "input"), _numbered(outputs, "output"))}


def entry_functions(module: Module) -> list[Function]:
    return list(dict.fromkeys(entry.function for entry in entry_points(module).values()))


def _numbered(names: Sequence[str], noun: str) -> dict[str, int]:
    taken = Names()
    return {taken.fresh(name or f"{noun}_{at}"): at for at, name in enumerate(names)}


def keep_ports(
    module: Module, function: Function, inputs: Sequence[int], outputs: Sequence[int]
) -> None:
    """Keep the arguments and results at these positions, in this order, and update signatures."""
    body = function.body
    body.arguments = [body.arguments[at] for at in inputs]
    body.results = [body.results[at] for at in outputs]
    function.results = [function.results[at] for at in outputs]

    def moved(positions: Mapping[str, int], kept: Sequence[int]) -> dict[str, int]:
        places = {old: new for new, old in enumerate(kept)}
        return {name: places[at] for name, at in positions.items() if at in places}

    signatures = signatures_of(module)
    for key, entry in signatures.items():
        if entry.function is function:
            signatures[key] = replace(
                entry,
                input_positions=moved(entry.input_positions, inputs),
                output_positions=moved(entry.output_positions, outputs),
            )
    set_signatures(module, signatures)
