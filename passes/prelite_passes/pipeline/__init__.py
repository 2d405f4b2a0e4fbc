"""Passes, their options, and running them."""

from prelite_passes.pipeline.base import Pass, option
from prelite_passes.pipeline.context import Context
from prelite_passes.pipeline.manager import PassManager
from prelite_passes.pipeline.remarks import Layer, Remark, Remarks

__all__ = ["Context", "Layer", "Pass", "PassManager", "Remark", "Remarks", "option"]
