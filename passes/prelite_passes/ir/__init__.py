"""One intermediate representation (IR) for GraphDef, SavedModel, MLIR text and TFLite files."""

from prelite_passes.ir.attributes import (
    Array,
    Attributes,
    FunctionRef,
    Opaque,
    ShapeAttr,
    Tensor,
)
from prelite_passes.ir.builder import Builder, build_function  # noqa: TID251
from prelite_passes.ir.graph import Block, Location, Node, Value
from prelite_passes.ir.module import Function, Module, Result, Signature
from prelite_passes.ir.node_list import NodeList, add_function
from prelite_passes.ir.quantization import Quantization
from prelite_passes.ir.rewriter import Rewriter
from prelite_passes.ir.traversal import Uses, walk
from prelite_passes.ir.types import AttrRef, DType, Shape, Type

__all__ = [
    "Array",
    "AttrRef",
    "Attributes",
    "Block",
    "Builder",
    "DType",
    "Function",
    "FunctionRef",
    "Location",
    "Module",
    "Node",
    "NodeList",
    "Opaque",
    "Quantization",
    "Result",
    "Rewriter",
    "Shape",
    "ShapeAttr",
    "Signature",
    "Tensor",
    "Type",
    "Uses",
    "Value",
    "add_function",
    "build_function",
    "walk",
]
