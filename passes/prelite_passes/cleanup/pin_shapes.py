"""Fixing the shapes of a model's inputs, and of everything that follows from them."""

from dataclasses import dataclass

import numpy as np

from prelite_passes.analysis.flow import entry_functions, live_nodes
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.list_groups import list_groups
from prelite_passes.analysis.node_facts import declared_shapes
from prelite_passes.analysis.variables import BOUND_VARIABLE
from prelite_passes.cleanup.input_shapes import MAX_SIZE, NO_SHAPES, InputShapes
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ir import DType, Function, Module, Rewriter, Shape, ShapeAttr, Type, Value
from prelite_passes.ir.opcodes import PLACEHOLDERS
from prelite_passes.ir.types import RESOURCE, VARIANT, refine_shape, shape_text, shapes_compatible
from prelite_passes.ops.facts import shape_of
from prelite_passes.ops.lists import declared_dims
from prelite_passes.pipeline import Context, Pass, option
from prelite_passes.rewrite.retype import restate_shapes
from prelite_passes.rewrite.unshare import unshare_functions

_ELEMENT_SHAPE_OPERAND = {
    "TensorListReserve": 0,
    "EmptyTensorList": 0,
    "TensorListFromTensor": 1,
    "TensorListStack": 1,
    "TensorListGetItem": 2,
    "TensorListGather": 2,
}


@dataclass(frozen=True)
class PinShapes(Pass):
    """Fix the inputs' open dimensions, and carry the shapes into every function and constant.

    A function with several callers is copied for each. The element shapes of TensorLists are pinned
    too. Without options, it records the shapes that follow from those that the model has.
    """

    name = "pin-shapes"

    batch_size: int | None = option(None, "the first dimension of each input that leaves it open")
    input_shape: InputShapes = option(
        NO_SHAPES, "NAME=1,49,40, with ; between several and ? for an open size"
    )

    def __post_init__(self) -> None:
        if self.batch_size is not None and not 0 < self.batch_size <= MAX_SIZE:
            raise UsageError(f"the batch size must be from 1 to {MAX_SIZE}, not {self.batch_size}")

    def run(self, module: Module, context: Context) -> None:
        self.pin_inputs(module, context)
        unshare_functions(module)
        analysis = analyze(module, context)
        _pin_element_shapes(analysis)
        for function in analysis.functions:
            _record_shapes(function, analysis)

    def pin_inputs(self, module: Module, context: Context) -> None:
        inputs = named_inputs(module)
        for name, sizes in self.input_shape.entries:
            values = [value for value, names in inputs.items() if name in names]
            if not values:
                known = ", ".join(dict.fromkeys(names[0] for names in inputs.values())) or "none"
                raise PreliteError(f"no input is named '{name}'", hint=f"the inputs are: {known}")
            for value in values:
                _pin(value, name, sizes)
        if self.batch_size is None:
            return
        leading = {value: shape[0] for value in inputs if (shape := value.type.shape)}
        if leading and not {None, self.batch_size} & set(leading.values()):
            value, size = next(iter(leading.items()))
            message = f"the model fixes the batch of '{inputs[value][0]}' at {size}"
            raise PreliteError(message, hint="leave out the batch size, or export it with None")
        for value, (name, *_) in inputs.items():
            if (shape := value.type.shape) is None:
                context.remarks.warn(f"the rank of '{name}' is unknown; give its whole shape")
            elif shape and shape[0] is None:
                _pin(value, name, (self.batch_size, *shape[1:]))


def named_inputs(module: Module) -> dict[Value, list[str]]:
    """Each input of the model, with the names that it goes by."""
    inputs: dict[Value, list[str]] = {}
    for signature in module.signatures.values():
        for name, value in signature.inputs.items():
            inputs.setdefault(value, []).append(name)
    for value in () if module.signatures else module.feeds:
        inputs[value] = [value.node.name, f"{value.node.name}:{value.index}"]
    for function in entry_functions(module):
        for position, value in enumerate(function.arguments):
            if _is_dense(value.type) and BOUND_VARIABLE not in value.node.attrs:
                inputs[value] = [*filter(None, [value.node.name]), f"arg{position}"]
    return inputs


def _pin(value: Value, name: str, shape: Shape) -> None:
    if not shapes_compatible(value.type.shape, shape):
        raise PreliteError(
            f"the shape {shape_text(shape)} does not fit '{name}', "
            f"which is {shape_text(value.type.shape)}"
        )
    value.type = value.type.with_shape(refine_shape(value.type.shape, shape))
    if value.node.op in PLACEHOLDERS or value.node.op == "PlaceholderWithDefault":
        value.node.attrs["shape"] = ShapeAttr(value.type.shape)
        restate_shapes(value.node)


def _is_dense(type: Type) -> bool:
    return isinstance(type.dtype, DType) and type.dtype not in (RESOURCE, VARIANT)


def _refined(type: Type, shape: Shape) -> Type:
    if not _is_dense(type) or not shapes_compatible(type.shape, shape):
        return type
    return type.with_shape(refine_shape(type.shape, shape))


def _record_shapes(function: Function, analysis: Analysis) -> None:
    for value in function.arguments:
        value.type = _refined(value.type, analysis[value].shape)
    for node in live_nodes(analysis.module, function):
        declared = declared_shapes(node)
        for value, shape in zip(node.outputs, declared, strict=True):
            value.type = _refined(value.type.with_shape(shape), analysis[value].shape)
        if declared != [value.type.shape for value in node.outputs]:
            restate_shapes(node)
    for result, value in zip(function.results, function.body.results, strict=False):
        result.type = _refined(result.type, value.type.shape)


def _pin_element_shapes(analysis: Analysis) -> None:
    """Write the known sizes into the element shapes of TensorLists.

    Keras writes -1 for the batch into the constants that give a list's element shape.
    """
    rewriters = {function: Rewriter(analysis.module, function) for function in analysis.functions}
    for group in list_groups(analysis):
        shape = shape_of(group.item_dims(analysis))
        for function, node in group.nodes if shape is not None else ():
            if (position := _ELEMENT_SHAPE_OPERAND.get(node.op)) is None:
                continue
            operand = node.inputs[position]
            declared = shape_of(declared_dims(analysis[operand]))
            if (given := analysis[operand].array) is None or not shapes_compatible(declared, shape):
                continue
            if (pinned := refine_shape(declared, shape)) != declared and pinned is not None:
                sizes = [-1 if size is None else size for size in pinned]
                made = rewriters[function].before(node)
                node.inputs[position] = made.constant(np.array(sizes, given.dtype))
                node.inputs[position].node.wait_for(operand.node.controls)
    for rewriter in rewriters.values():
        rewriter.apply()
