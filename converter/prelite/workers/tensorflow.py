"""The TensorFlow worker and its jobs.

mypy checks each call against the job's own signature. At run time the module is a stand-in, so
TensorFlow is never imported here.
"""

from typing import TYPE_CHECKING

from prelite.workers.process import Worker

TENSORFLOW = Worker("TensorFlow", preload="prelite.tensorflow.startup")
SECOND = Worker("TensorFlow", preload="prelite.tensorflow.startup")
"""A second worker, which runs a slow model while the first one converts it."""
ONEDNN = Worker("TensorFlow", preload="prelite.tensorflow.startup", TF_ENABLE_ONEDNN_OPTS="1")
"""A worker whose kernels also take channels first. Only a model that needs them starts it."""

if TYPE_CHECKING:
    from prelite.tensorflow import checkpoints as checkpoints
    from prelite.tensorflow import converter as converter
    from prelite.tensorflow import export as export
    from prelite.tensorflow import gradients as gradients
    from prelite.tensorflow import keras_files as keras_files
    from prelite.tensorflow import kernels as kernels
    from prelite.tensorflow import mlir as mlir
    from prelite.tensorflow import quantizer as quantizer
    from prelite.tensorflow import reference as reference
    from prelite.tensorflow import registry as registry

    second_reference = onednn_reference = reference
else:
    checkpoints = TENSORFLOW.jobs("prelite.tensorflow.checkpoints")
    converter = TENSORFLOW.jobs("prelite.tensorflow.converter")
    export = TENSORFLOW.jobs("prelite.tensorflow.export")
    gradients = TENSORFLOW.jobs("prelite.tensorflow.gradients")
    keras_files = TENSORFLOW.jobs("prelite.tensorflow.keras_files")
    kernels = TENSORFLOW.jobs("prelite.tensorflow.kernels")
    mlir = TENSORFLOW.jobs("prelite.tensorflow.mlir")
    quantizer = TENSORFLOW.jobs("prelite.tensorflow.quantizer")
    reference = TENSORFLOW.jobs("prelite.tensorflow.reference")
    onednn_reference = ONEDNN.jobs("prelite.tensorflow.reference")
    second_reference = SECOND.jobs("prelite.tensorflow.reference")
    registry = TENSORFLOW.jobs("prelite.tensorflow.registry")
