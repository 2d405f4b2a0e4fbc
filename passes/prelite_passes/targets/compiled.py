"""LiteRT's CompiledModel on the CPU. It has the interpreter's kernels."""

from dataclasses import replace

from prelite_passes.ops.tfl import named
from prelite_passes.targets.conditions import has_variable_tensors
from prelite_passes.targets.interpreter import INTERPRETER
from prelite_passes.targets.table import Row, Support

_WITH_VARIABLE_TENSORS = named(
    "bidirectional_sequence_lstm bidirectional_sequence_rnn rnn svdf "
    "unidirectional_sequence_lstm unidirectional_sequence_rnn"
)
_NO_VARIABLE_TENSORS = "refuses the variable tensors of {ops}"

COMPILED = replace(
    INTERPRETER,
    name="compiled",
    label="CompiledModel",
    rows=(
        *INTERPRETER.rows,
        Row(Support.REFUSED, _WITH_VARIABLE_TENSORS, _NO_VARIABLE_TENSORS),
        # The basic kernel of LSTM gets the states as ordinary operands.
        Row(Support.REFUSED, named("lstm"), _NO_VARIABLE_TENSORS, when=has_variable_tensors),
    ),
    refused_port_types={"int16": "CompiledModel's Python API has no int16 buffers to verify with"},
    resizes_cheaply=False,
    returns_inputs=False,
)
