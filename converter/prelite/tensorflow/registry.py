"""The protobuf descriptors and op definitions of the installed TensorFlow."""

from typing import Any

import tensorflow as tf
from google.protobuf import descriptor_pb2
from tensorflow.core.framework import op_def_pb2
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.framework import op_def_registry

# TensorFlow hides the ops that begin with an underscore from its list, but graphs hold these.
_INTERNAL_OPS = (
    *("_Arg", "_Retval", "_DeviceArg", "_DeviceRetval", "_SwitchN", "_Send", "_Recv"),
    *("_ListToArray", "_ArrayToList", "_FusedMatMul", "_FusedConv2D"),
)


def export() -> dict[str, bytes]:
    files: dict[str, Any] = {}

    def add(file: Any) -> None:
        if file.name not in files:
            for dependency in file.dependencies:
                add(dependency)
            files[file.name] = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)

    add(saved_model_pb2.DESCRIPTOR)
    buffer = pywrap_tf_session.TF_GetAllOpList()
    ops = op_def_pb2.OpList.FromString(pywrap_tf_session.TF_GetBuffer(buffer))
    ops.op.extend(filter(None, map(op_def_registry.get, _INTERNAL_OPS)))
    return {
        "descriptors": descriptor_pb2.FileDescriptorSet(file=files.values()).SerializeToString(),
        "ops": ops.SerializeToString(),
        "version": tf.__version__.encode(),
    }
