"""All the repairs that a file from the converter needs, in their order."""

from prelite_passes.ir import Module
from prelite_passes.pipeline import Context
from prelite_passes.recurrent.manifest import Manifest
from prelite_passes.tflite.barriers import RemoveBarriers
from prelite_passes.tflite.composites import OutlineComposites
from prelite_passes.tflite.fused_lstms import repair_fused_lstms
from prelite_passes.tflite.roundings import restore_dequantizes
from prelite_passes.tflite.shared_results import SeparateResults
from prelite_passes.tflite.shrinking_outputs import CopyShrinkingOutputs


def repair(module: Module, context: Context, manifest: Manifest | None) -> None:
    """Apply every repair to a file from the converter.

    With no manifest, each fused LSTM's constant initial state is taken to be zero.
    """
    RemoveBarriers().rewrite(module, context)
    OutlineComposites().rewrite(module, context)
    restore_dequantizes(module)
    SeparateResults().rewrite(module, context)
    CopyShrinkingOutputs().rewrite(module, context)
    repair_fused_lstms(module, manifest)
