"""Keeping a file that is made for the CPU right on the GPU, which an app may turn on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from prelite_passes.ir import Function, Module, Node, Uses, Value
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.pipeline import Context, Remarks
from prelite_passes.rewrite.rule import rules_in
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, apply_rules, lowers
from prelite_passes.rewrite.views import as_results
from prelite_passes.targets import Target
from prelite_passes.targets.gpu import GPU
from prelite_passes.targets.wrong_forms import updates_batch_of_low_rank
from prelite_passes.tflite.rules import layouts

_UPDATE, _RESHAPE = "tfl.dynamic_update_slice", "tfl.reshape"


def align_gpu_layouts(module: Module, context: Context) -> None:
    """Give other shapes to the ops whose axes the GPU misreads, where that costs the CPU nothing.

    A tensor that a loop fills row by row gets a first axis of 1 for the whole loop. Other ops get
    a RESHAPE on each side.
    """
    new: set[Node] = set()
    for function, loop, position in list(_loop_buffers(module)):
        new.update(_add_first_axis(module, function, loop, position))
    rules = [replace(rule, when=_is_free_to_reshape) for rule in rules_in(layouts)]
    rules.append(replace(_reshaped_once, when=new.__contains__))
    # What stays gets a warning of its own, so the rules' remarks would only repeat it.
    apply_rules(module, replace(context, remarks=Remarks()), rules, Target(GPU.name))


def _is_free_to_reshape(node: Node) -> bool:
    """Whether a RESHAPE of the node's operand costs nothing.

    LiteRT reshapes in place, except that it copies an argument. The tensor that an update writes
    into may be far larger than the update.
    """
    return node.op != _UPDATE or node.inputs[0].node.op != ARGUMENT


@lowers(_RESHAPE, because="one RESHAPE does the work of two", examples=(), quantized=True)
def _reshaped_once(b: TfliteBuilder, x: Expr, _: Expr) -> list[Expr]:
    return as_results(b, x)


def _loop_buffers(module: Module) -> Iterator[tuple[Function, Node, int]]:
    """Yield the function, loop and position of each value that a loop only updates by row."""
    operators = list(opcodes.all_operators(module))
    callers = Counter(each for node in operators for each in opcodes.subgraphs_of(module, node))
    for function in module.functions:
        for loop in (node for node in function.body.nodes if node.op == opcodes.WHILE):
            body, condition = _functions_of(module, loop)
            if callers[body] > 1 or callers[condition] > 1:
                continue
            inside, tested = Uses(body), Uses(condition)
            for at, (before, after) in enumerate(
                zip(body.arguments, body.body.results, strict=True)
            ):
                if (
                    after.node.op == _UPDATE
                    and updates_batch_of_low_rank(after.node)
                    and after.node.inputs[0] is before
                    and inside.readers(before) == [after.node]
                    and not (inside.is_returned(before) or tested.is_used(condition.arguments[at]))
                    and loop.inputs[at].type == loop.outputs[at].type == before.type
                ):
                    yield function, loop, at


def _functions_of(module: Module, loop: Node) -> tuple[Function, Function]:
    return module.functions[loop.attrs["body"].name], module.functions[loop.attrs["cond"].name]


def _add_first_axis(module: Module, function: Function, loop: Node, at: int) -> list[Node]:
    """Give a loop's value a first axis of 1, and return the reshapes to that shape.

    The reshape in the body cancels once the update has the new shape too.
    """
    body, condition = _functions_of(module, loop)
    shape = tensors.default_shape(body.arguments[at])
    for value, owner in (body.arguments[at], body), (loop.outputs[at], function):
        readers, results = Uses(owner).readers(value), owner.body.results
        value.type = value.type.with_shape((1, *shape))
        narrow = _reshaped(owner, value, shape)
        for reader in readers:
            reader.inputs = [narrow if each is value else each for each in reader.inputs]
        tensors.set_results(owner, [narrow if each is value else each for each in results])
    condition.arguments[at].type = body.arguments[at].type
    loop.inputs[at] = _reshaped(function, loop.inputs[at], (1, *shape))
    results = list(body.body.results)
    results[at] = _reshaped(body, results[at], (1, *shape))
    tensors.set_results(body, results)
    return [loop.inputs[at].node, results[at].node]


def _reshaped(function: Function, value: Value, shape: tuple[int, ...]) -> Value:
    """Insert a RESHAPE of the value right after the node that computes it."""
    name, nodes = f"{tensors.name_of(value)}/rank{len(shape)}", function.body.nodes
    sizes = tensors.new_constant(f"{name}/shape", np.array(shape, np.int32))
    result = tensors.new_operator(_RESHAPE, name, [value, sizes], value.type.with_shape(shape))
    place = 0 if value.node.op == ARGUMENT else nodes.index(value.node) + 1
    nodes[place:place] = sizes.node, result.node
    return result
