"""Moving a stream's states from its ports into variables of the file."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Attributes, Block, Function, FunctionRef, Module, Node, Type, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.tfl.signatures import (
    EntryPoint,
    entry_points,
    keep_ports,
    set_signatures,
    signatures_of,
)
from prelite_passes.ir.types import INT32, RESOURCE, is_static
from prelite_passes.pipeline import Context, option
from prelite_passes.tflite.base import TflitePass
from prelite_passes.tflite.copies import copy_results

RESET = "reset"


@dataclass(frozen=True)
class HoldStates(TflitePass):
    """Keep the states of a streaming TFLite file in variables, which start from zero.

    A state is an input and an output of a signature that have the same name.
    """

    name = "hold-states"

    reset: bool = option(True, "add the signature `reset`, which sets the states to zero")

    def rewrite(self, module: Module, context: Context) -> None:
        entries = {entry.function: (key, entry) for key, entry in signatures_of(module).items()}
        states = {key: [n for n in e.inputs if n in e.outputs] for key, e in entries.values()}
        if not any(states.values()):
            hint = "a state is an input and an output of a signature that have the same name"
            raise PreliteError("the file has no state to hold", hint=hint)
        hold_states(module, {key: own for key, own in states.items() if own}, with_reset=self.reset)


def hold_states(
    module: Module,
    states: Mapping[str, Collection[str]],
    *,
    with_reset: bool,
    growing_axes: Mapping[str, int] | None = None,
) -> None:
    """Move these states from the ports into variables.

    `states` has the names of the state ports for each signature. `growing_axes` gives the axis of
    each state that grows.
    """
    held = {
        name: _hold(module, key, name, (growing_axes or {}).get(name))
        for key, names in states.items()
        for name in names
    }
    for function in dict.fromkeys(signatures_of(module)[key].function for key in states):
        call = next((node for node in function.body.nodes if node.op == opcodes.CALL_ONCE), None)
        if call:  # A subgraph may have only one CALL_ONCE.
            _write_zeros(module.functions[call.attrs["init"].name], held)
        else:
            start = FunctionRef(_add_zeroing(module, held, "start").name)
            function.body.nodes.insert(
                0, Node(opcodes.CALL_ONCE, attrs=Attributes({"init": start}))
            )
    if with_reset:
        _add_reset(module, held)


def _hold(module: Module, key: str, name: str, growing_axis: int | None) -> Value:
    """Read the state at the function's start and write it at the end.

    Return a value whose type is that of the variable's first contents.
    """
    signatures = signatures_of(module)
    entry = signatures[key]
    function, given, returned = entry.function, entry.inputs[name], entry.outputs[name]
    first_shape = [1 if at == growing_axis else n for at, n in enumerate(given.type.shape or ())]
    if not is_static(tuple(first_shape)):
        raise PreliteError(
            f"a variable needs a fixed shape, and that of the state '{name}' is open",
            hint="give --batch-size 1",
        )
    others = {other: at for other, at in entry.output_positions.items() if other != name}
    set_signatures(module, signatures | {key: replace(entry, output_positions=others)})
    dropped = {entry.output_positions[name]} - {*others.values()}
    inputs = [at for at, value in enumerate(function.arguments) if value is not given]
    keep_ports(module, function, inputs, sorted({*range(len(function.results))} - dropped))
    handle, nodes = _handle(name), function.body.nodes
    first = next((at + 1 for at, node in enumerate(nodes) if node.op == opcodes.CALL_ONCE), 0)
    if growing_axis is None:
        given.node.op, given.node.inputs = "tfl.read_variable", [handle]
        nodes[first:first] = handle.node, given.node
        nodes.append(Node("tfl.assign_variable", inputs=[handle, returned]))
        return given
    # XNNPACK takes over variables of floats, and crashes if one changes its size. So the variable
    # holds their bits as integers. LiteRT resizes what is read only if that has no rank.
    bits = tensors.new_operator("tfl.read_variable", f"{name}/bits", [handle], Type(INT32))
    floats = tensors.new_operator("tfl.bitcast", f"{name}/floats", [bits], Type(given.type.dtype))
    sizes = [-1 if size is None else size for size in given.type.shape or ()]
    shape = tensors.new_constant(f"{name}/shape", np.array(sizes, np.int32))
    given.node.op, given.node.inputs = "tfl.reshape", [floats, shape]
    nodes[first:first] = handle.node, bits.node, floats.node, shape.node, given.node
    stored = Type(INT32, returned.type.shape)
    new_bits = tensors.new_operator("tfl.bitcast", f"{name}/new_bits", [returned], stored)
    nodes += [new_bits.node, Node("tfl.assign_variable", inputs=[handle, new_bits])]
    return Node("tfl.read_variable", types=[Type(INT32, tuple(first_shape))]).output


def _handle(name: str) -> Value:
    options = {"container": "", "shared_name": f"stream/{name}"}
    return tensors.new_operator(
        "tfl.var_handle", f"{name}/handle", (), Type(RESOURCE, ()), **options
    )


def _add_zeroing(module: Module, held: Mapping[str, Value], name: str) -> Function:
    function = Function(module.functions.fresh_name(name), [Block(ordered=True)])
    _write_zeros(function, held)
    return module.functions.add(function)


def _write_zeros(function: Function, held: Mapping[str, Value]) -> None:
    for name, state in held.items():
        handle, zeros = _handle(name), tensors.constant_like(f"{name}/zeros", state, 0)
        write = Node("tfl.assign_variable", inputs=[handle, zeros])
        function.body.nodes += [handle.node, zeros.node, write]


def _add_reset(module: Module, held: Mapping[str, Value]) -> None:
    if RESET in signatures_of(module):
        message = f"the model already has a signature named '{RESET}'"
        raise PreliteError(message, hint="leave it out with --signature, or use --state ports")
    function = _add_zeroing(module, held, RESET)
    function.public = True
    # The runtimes take no signature without an output, and an op has to write that output.
    done = tensors.new_constant("done", np.ones(1, np.float32))
    function.body.nodes.append(done.node)
    tensors.set_results(function, [done])
    copy_results(function, [0])
    set_signatures(module, entry_points(module) | {RESET: EntryPoint(function, {}, {"done": 0})})
