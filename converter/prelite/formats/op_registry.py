"""The op definitions of both dialects."""

from prelite.formats.graphdef import op_registry as tensorflow
from prelite_passes.ir.definitions import OpDefinition
from prelite_passes.ir.tfl.opcodes import PREFIX


class _BothDialects:
    def get(self, op: str, /) -> OpDefinition | None:
        """Return the op's definition.

        TensorFlow's list and TFLite's schema are each loaded when first needed.
        """
        if not op.startswith(PREFIX):
            return tensorflow.definition(op)
        from prelite.formats.tflite.options import definition

        return definition(op)


OPS = _BothDialects()
