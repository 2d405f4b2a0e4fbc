"""`dynamic`: weights in 8 bits, and activations that the kernels quantize as they go."""

from collections.abc import Collection

from ai_edge_litert import schema_py_generated as schema

from prelite.quantization.editor import Editor
from prelite.quantization.layers import Place
from prelite.quantization.numbers import stored_weights, weight_scales
from prelite.tflite.flatbuffer import builtin_code
from prelite.tflite.subgraph import Subgraph

_Op = schema.BuiltinOperator
_LEAST_WEIGHTS = 1024
_HYBRID = {_Op.FULLY_CONNECTED: (0, 12), _Op.CONV_2D: (0, 5), _Op.DEPTHWISE_CONV_2D: (3, 6)}
"""The axis of the channels, and the op's version that takes a scale for each."""
_OPERANDS = {
    **dict.fromkeys((*_HYBRID, _Op.TRANSPOSE_CONV, _Op.BATCH_MATMUL, _Op.EMBEDDING_LOOKUP), (1,)),
    _Op.GATHER: (0,),
    _Op.UNIDIRECTIONAL_SEQUENCE_LSTM: tuple(range(1, 9)),
}


def with_weights(model: schema.ModelT) -> set[Place]:
    places = set()
    for number, graph in enumerate(model.subgraphs):
        editor = Editor(Subgraph(model, graph))
        for position, op in enumerate(graph.operators or ()):
            found = [
                editor.constant(op.inputs[at]) for at in _OPERANDS.get(builtin_code(model, op), ())
            ]
            sizes = [each.size for each in found if each is not None]
            if len(sizes) == len(found) and sum(sizes) >= _LEAST_WEIGHTS:
                places.add((number, position))
    return places


def shrink_weights(
    model: schema.ModelT, hybrid: Collection[Place], stored: Collection[Place]
) -> None:
    """An op that is only in `stored` gets its weights back as floats, and computes in those."""
    for number, graph in enumerate(model.subgraphs):
        editor = Editor(Subgraph(model, graph))
        for position, op in enumerate(graph.operators or ()):
            if (number, position) in stored:
                _shrink(editor, op, is_hybrid=(number, position) in hybrid)
            else:
                editor.keep(op)
        editor.finish()


def _shrink(editor: Editor, op: schema.OperatorT, *, is_hybrid: bool) -> None:
    code = builtin_code(editor.subgraph.model, op)
    axis, version = _HYBRID.get(code, (None, 3 if len(_OPERANDS[code]) > 1 else 2))
    is_lookup = code in (_Op.GATHER, _Op.EMBEDDING_LOOKUP)
    takes_integers = is_lookup or (is_hybrid and code not in (_Op.TRANSPOSE_CONV, _Op.BATCH_MATMUL))
    for at in _OPERANDS[code]:
        weights, before = editor.constant(op.inputs[at]), op.inputs[at]
        assert weights is not None
        scales = weight_scales(weights, axis)
        op.inputs[at] = editor.stored(before, stored_weights(weights, scales), scales, axis or 0)
        if not takes_integers:
            editor.convert(op.inputs[at], restored := editor.like(before, None))
            op.inputs[at] = restored
    if takes_integers and hasattr(op.builtinOptions, "asymmetricQuantizeInputs"):
        op.builtinOptions.asymmetricQuantizeInputs = True
    editor.keep(op, version if takes_integers else 1)
    if code == _Op.GATHER:  # Only the rows that are picked become floats.
        table, result = editor.tensors[op.inputs[0]], op.outputs[0]
        op.outputs[0] = picked = editor.like(result, None)
        editor.tensors[picked].type, editor.tensors[picked].quantization = (
            table.type,
            table.quantization,
        )
        editor.convert(picked, result)
