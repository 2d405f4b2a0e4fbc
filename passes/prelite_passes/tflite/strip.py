"""Removing from a TFLite file the names and notes that only people read."""

from dataclasses import dataclass

from prelite_passes.ir import Attributes, Function, Module
from prelite_passes.ir.tfl import metadata, opcodes, tensors
from prelite_passes.ir.tfl.signatures import main_function, signatures_of
from prelite_passes.pipeline import Context
from prelite_passes.tflite.base import TflitePass
from prelite_passes.tflite.summary import variable_names

_FOR_PEOPLE = ("CONVERSION_METADATA", "debug_metadata", "keep_stablehlo_constant")
"""The metadata that the converter writes about itself. Runtimes and apps read all other entries."""


@dataclass(frozen=True)
class Strip(TflitePass):
    """Drop a TFLite file's names, its description and the converter's notes about itself.

    Signatures keep their names and those of their ports. In a file without signatures, the inputs
    and outputs keep theirs. Metadata that apps read stays, with its packed files.
    """

    name = "strip"

    def rewrite(self, module: Module, context: Context) -> None:
        attrs = module.graph.attrs
        attrs.pop(metadata.DESCRIPTION, None)
        entries = attrs.pop(metadata.METADATA, ())
        if kept := tuple(entry for entry in entries if entry["name"] not in _FOR_PEOPLE):
            attrs[metadata.METADATA] = kept
        # A memory plan refers to every tensor by its index, also to those that nothing reads.
        has_plan = any("layout" in entry for entry in kept)
        with_port_names = None if signatures_of(module) else main_function(module)
        numbers = {name: str(number) for number, name in enumerate(variable_names(module))}
        for function in module.functions:
            _strip_function(function, keeps_ports=function is with_port_names)
            if not has_plan:
                tensors.drop_unused_tensors(function)
        for node in (each for each in opcodes.all_operators(module) if each.op == "tfl.var_handle"):
            name = node.attrs.get("container", ""), node.attrs.get("shared_name", "")
            node.attrs.update(container="", shared_name=numbers[name])


def _strip_function(function: Function, *, keeps_ports: bool) -> None:
    function.attrs[metadata.SUBGRAPH_NAME] = ""
    _drop_debug_index(function.attrs)
    arguments = [] if keeps_ports else [value.node for value in function.arguments]
    for node in (*arguments, *function.body.nodes):
        node.name = ""
        _drop_debug_index(node.attrs)
        for value in node.outputs if tensors.FIELDS in node.attrs else ():
            tensors.set_fields(value, name=None, scales_name=None)
    for result in () if keeps_ports else function.results:
        result.attrs.pop(tensors.OUTPUT_NAME, None)


def _drop_debug_index(attrs: Attributes) -> None:
    fields = attrs.pop(metadata.OTHER_FIELDS, {})
    if kept := {key: value for key, value in fields.items() if key != "debug_metadata_index"}:
        attrs[metadata.OTHER_FIELDS] = kept
