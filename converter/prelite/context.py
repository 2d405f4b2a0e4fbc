"""The passes' `Context`, answered by the cache and the TensorFlow worker."""

from collections.abc import Sequence
from typing import Any

from prelite.formats.graphdef.encoding import to_binary
from prelite.formats.graphdef.op_registry import RegisteredOps
from prelite.formats.graphdef.writer import write_graph
from prelite.worker import TENSORFLOW, JobError
from prelite_passes.functions.trim import reachable_from
from prelite_passes.ir import (
    Array,
    Builder,
    DType,
    Function,
    Module,
    Node,
    Shape,
    ShapeAttr,
    Type,
    Value,
)
from prelite_passes.ir.names import Names
from prelite_passes.pipeline import Context

_SUBJECT = "subject"


class WorkerTensorFlow:
    def infer_shapes(
        self, node: Node, shapes: Sequence[Shape], constants: Sequence[Array | None]
    ) -> list[Shape] | None:
        builder = Builder(Names([_SUBJECT]))
        inputs = [
            _placeholder(builder, value.type.with_shape(shape))
            if constant is None
            else builder.value(constant)
            for value, shape, constant in zip(node.inputs, shapes, constants, strict=True)
        ]
        builder.nodes.append(_alone(node, inputs))
        found: list[Shape] | None = _ask("infer_shapes", builder, Module())
        return found

    def evaluate(self, node: Node, inputs: Sequence[Array]) -> list[Array] | None:
        builder = Builder(Names([_SUBJECT]))
        builder.nodes.append(_alone(node, [builder.value(array) for array in inputs]))
        results = _ask("run", builder, Module(), [{}])
        return None if results is None else list(results[0])

    def run(
        self, module: Module, function: Function, calls: Sequence[Sequence[Array]]
    ) -> list[list[Array]] | None:
        builder = Builder(Names([_SUBJECT]))
        inputs = [_placeholder(builder, Type(DType.of(array))) for array in calls[0]]
        builder.call(function, inputs)
        builder.nodes[-1].name = _SUBJECT
        library = Module()
        for name in sorted(reachable_from(module, [function])):
            library.functions.add(module.functions[name])
        names = [f"{value.node.name}:0" for value in inputs]
        feeds = [dict(zip(names, arrays, strict=True)) for arrays in calls]
        results: list[list[Array]] | None = _ask("run", builder, library, feeds)
        return results


def _placeholder(builder: Builder, type: Type) -> Value:
    return builder.node("Placeholder", (), [type], shape=ShapeAttr(type.shape)).output


def _alone(node: Node, inputs: Sequence[Value]) -> Node:
    attrs = node.attrs.without("_output_shapes", "_class")
    return Node(node.op, _SUBJECT, inputs, [value.type for value in node.outputs], attrs)


def _ask(job: str, builder: Builder, module: Module, *arguments: Any) -> Any:
    module.graph.body.nodes = builder.nodes
    try:
        return TENSORFLOW.call(
            f"kernels.{job}", to_binary(write_graph(module)), _SUBJECT, *arguments
        )
    except JobError:
        return None


def new_context() -> Context:
    return Context(RegisteredOps(), WorkerTensorFlow())
