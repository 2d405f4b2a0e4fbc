"""Giving each recurrent layer the form in which TFLite is to run it."""

from dataclasses import dataclass

from prelite_passes.analysis.flow import live_nodes
from prelite_passes.analysis.inference import Analysis
from prelite_passes.functions.inline import Inliner
from prelite_passes.ir import Function, Module, Node, Rewriter, Uses
from prelite_passes.ir.calls import callee_name
from prelite_passes.pipeline import Context, Layer, Pass
from prelite_passes.recurrent.fused import FusedWriter, fusion_obstacle
from prelite_passes.recurrent.recurrence import NotRecurrentError, Output, layer_name
from prelite_passes.recurrent.tagged import WrongTagError, check_tag, from_tagged_call
from prelite_passes.selection.interfaces import is_tagged_lstm


@dataclass(frozen=True)
class LowerRecurrences(Pass):
    """Fuse each tagged LSTM for which that is exact, and write the others as ordinary ops."""

    name = "lower-recurrences"

    def run(self, module: Module, context: Context) -> None:
        analysis = Analysis(module, context)
        writer = FusedWriter(module)
        unfused: set[Node] = set()
        for function in analysis.functions:
            uses = Uses(function)
            with Rewriter(module, function) as rewriter:
                for call in live_nodes(module, function):
                    callee = module.functions.get(callee_name(call) or "")
                    if callee is None or not is_tagged_lstm(callee):
                        continue
                    try:
                        layer = from_tagged_call(function, call, callee, analysis, uses)
                        if obstacle := fusion_obstacle(layer, analysis):
                            raise NotRecurrentError(obstacle[0])
                        check_tag(layer, callee, analysis, context)
                    except NotRecurrentError as miss:
                        if isinstance(miss, WrongTagError):
                            message = f"'{callee.name}' is tagged as an LSTM, but {miss}"
                            context.remarks.warn(message, function.where(call))
                        name = layer_name(function, call)
                        context.remarks.layers.append(Layer(name, "lstm", "loop", reason=str(miss)))
                        unfused.add(call)
                        continue
                    builder = rewriter.before(call)
                    outputs = writer.write(layer, builder, analysis)
                    if Output.BATCH_MAJOR_SEQUENCE in layer.readers.values():
                        outputs[Output.BATCH_MAJOR_SEQUENCE] = builder.op(
                            "Transpose", outputs[Output.SEQUENCE], [1, 0, 2]
                        )
                    for value, role in layer.readers.items():
                        rewriter.redirect(value, outputs[role])
                    context.remarks.layers.append(
                        Layer(layer.name, "lstm", "fused", layer.cell.units, layer.steps)
                    )

        def objection(call: Node, callee: Function) -> str | None:
            return None if call in unfused else ""

        Inliner(module, context, objection, keep_guarded=False).run()
