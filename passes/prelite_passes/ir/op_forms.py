"""What passes assume about the ops that they know. It is checked once, when a file is read."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from prelite_passes.errors import PreliteError
from prelite_passes.ir import opcodes
from prelite_passes.ir.attributes import Attributes, FunctionRef
from prelite_passes.ir.graph import Node
from prelite_passes.ir.module import Function, Module
from prelite_passes.ir.traversal import walk
from prelite_passes.ir.types import AttrRef


class _Kind(NamedTuple):
    description: str
    fits: Callable[[Any], bool]
    """Tests the attribute's value, which is None if the attribute is missing."""


def _optional(kind: _Kind) -> _Kind:
    # In a template, a placeholder stands for any value.
    return kind._replace(fits=lambda v: v is None or isinstance(v, AttrRef) or kind.fits(v))


def _list_of(description: str, type: type) -> _Kind:
    return _Kind(
        description, lambda v: isinstance(v, tuple) and all(isinstance(x, type) for x in v)
    )


_STRING = _Kind("a string", lambda value: isinstance(value, str))
_FUNCTION = _Kind("a function", lambda value: isinstance(value, FunctionRef))
_LIST = _list_of("a list", object)
_STRINGS = _list_of("a list of strings", str)


class _Form(NamedTuple):
    inputs: int | None = None
    outputs: int | None = None
    attrs: Mapping[str, _Kind] = {}
    regions: int | None = None


_NAMED = {"container": _optional(_STRING), "shared_name": _optional(_STRING)}
_FORMS = {
    **dict.fromkeys(opcodes.IDENTITIES - {"IdentityN"}, _Form(1, 1)),
    **dict.fromkeys(opcodes.CONSTANTS, _Form(0, 1)),
    **dict.fromkeys(opcodes.PLACEHOLDERS, _Form(outputs=1)),
    **dict.fromkeys(opcodes.CALLS, _Form(attrs={"f": _optional(_FUNCTION)})),
    **dict.fromkeys(opcodes.CASES, _Form(attrs={"branches": _optional(_LIST)})),
    **dict.fromkeys(opcodes.WHILES, _Form(attrs={"output_shapes": _optional(_LIST)})),
    **dict.fromkeys(opcodes.WRAPPERS, _Form(regions=1)),
    **dict.fromkeys(("VarHandleOp", "HashTableV2"), _Form(outputs=1, attrs=_NAMED)),
    "IfRegion": _Form(inputs=1, regions=2),
    "CaseRegion": _Form(inputs=1),
    "WhileRegion": _Form(regions=2),
    opcodes.DIRECT_CALL: _Form(attrs={"f": _FUNCTION}),
    "DeviceIndex": _Form(0, 1, {"device_names": _optional(_STRINGS)}),
    "tf_executor.NextIteration.Sink": _Form(2, 0),
    "tf_saved_model.global_tensor": _Form(0, 0, {"sym_name": _STRING}),
    "tf_saved_model.asset": _Form(0, 0, {"sym_name": _STRING, "filename": _STRING}),
}
_FUNCTION_ATTRS = {"tf_saved_model.exported_names": _optional(_STRINGS)}
_RESULT_ATTRS = {"tf_saved_model.index_path": _optional(_LIST)}
_ARGUMENT_ATTRS = {"device": _optional(_STRING)}


def check_op_forms(module: Module) -> None:
    for function in module.all_functions():
        _check_attributes(function.attrs, _FUNCTION_ATTRS, function)
        for result in function.results:
            _check_attributes(result.attrs, _RESULT_ATTRS, function)
        for value in function.arguments:
            _check_attributes(value.node.attrs, _ARGUMENT_ATTRS, function)
        for node in walk(function):
            if form := _FORMS.get(node.op):
                _check_node(node, form, function)


def _check_node(node: Node, form: _Form, function: Function) -> None:
    for noun, wanted, found in (
        ("operand", form.inputs, len(node.inputs)),
        ("result", form.outputs, len(node.outputs)),
        ("region", form.regions, len(node.regions)),
    ):
        if wanted is not None and wanted != found:
            message = f"this {node.op} needs {wanted} {noun}{'s' * (wanted != 1)}, and has {found}"
            raise PreliteError(message, function.where(node))
    _check_attributes(node.attrs, form.attrs, function, node)
    if node.op in opcodes.WRAPPERS or node.op in opcodes.REGION_CONTROL_FLOW:
        _check_regions(node, function)


def _check_regions(node: Node, function: Function) -> None:
    is_loop = node.op == "WhileRegion"
    takes = len(node.inputs) if is_loop else 0
    for position, region in enumerate(node.regions):
        if len(region) != 1:
            fault = "be one block"
        elif len(region[0].arguments) != takes:
            fault = f"take {takes} arguments"
        elif is_loop and position == 0:
            fault = "" if region[0].results else "give a condition"
        else:
            count = len(node.outputs)
            fault = "" if len(region[0].results) == count else f"give {count} results"
        if fault:
            message = f"region {position} of this {node.op} must {fault}"
            raise PreliteError(message, function.where(node))


def _check_attributes(
    attrs: Attributes, kinds: Mapping[str, _Kind], function: Function, node: Node | None = None
) -> None:
    for key, kind in kinds.items():
        if not kind.fits(attrs.get(key)):
            message = f"the attribute '{key}' must be {kind.description}"
            raise PreliteError(message, function.where(node))
