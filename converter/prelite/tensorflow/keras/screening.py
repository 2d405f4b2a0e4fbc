"""Refusing a Keras configuration that would run code when it is loaded.

Only Keras 3's own format has a safe mode to rely on. The other loaders unmarshal bytecode, import
any module that the file names, and call any function of TensorFlow's.
"""

import builtins
import re
from collections.abc import Callable
from typing import Any

from tensorflow.python.framework import op_def_registry

from prelite.tensorflow.keras.config import Entry, entries, settings
from prelite_passes.errors import PreliteError
from prelite_passes.ops.trust import action_of

_CODE = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_ANY_OP = ("InstanceMethod", "InstanceProperty", "ClassMethod")
_OP_LAYERS = ("TFOpLambda", "SlicingOpLambda")
_MODEL_PARTS = re.compile(
    r"(tf_)?keras((\.src)?\.(activations|constraints|dtype_policies|engine|initializers|layers"
    r"|losses|metrics|mixed_precision|models|ops|optimizers|regularizers)(\.\w+)*)?"
)
_ARITHMETIC = re.compile(
    r"(compat\.v1\.)?((__operators__|math|nn|linalg|signal)\.\w+|broadcast_to|cast|clip_by_value"
    r"|concat|convert_to_tensor|einsum|expand_dims|fill|gather|gather_nd|identity|one_hot|ones"
    r"|ones_like|pad|range|repeat|reshape|reverse|shape|slice|split|squeeze|stack|strided_slice"
    r"|tensordot|tile|transpose|unstack|where|zeros|zeros_like|image\.resize)"
)


def refuse_code(config: Any, is_own: Callable[[Entry], bool], *, has_safe_mode: bool) -> None:
    for entry in entries(config):
        kind, name = entry.get("class_name"), settings(entry).get("name")
        is_code = kind in _CODE or (not has_safe_mode and _reaches_outside(entry))
        if is_code and not is_own(entry):
            part = f"{kind} '{name}'" if name else str(kind)
            raise PreliteError(
                f"the model holds code ({part}), and nothing from a file is run",
                hint="pass --trust if you know where the model came from",
            )


def _only_computes(entry: Entry) -> bool:
    """Whether a TensorFlowOpLayer's op has no state, and touches nothing."""
    node = settings(entry).get("node_def")
    op = node.get("op") if isinstance(node, dict) else None
    definition = op_def_registry.get(op) if isinstance(op, str) else None
    if definition is None or definition.is_stateful:
        return False
    names = (each.name for each in (*definition.input_arg, *definition.attr))
    has_function = any("func" in each.type for each in definition.attr)
    return not has_function and action_of(definition.name, tuple(names)) is None


def _reaches_outside(entry: Entry) -> bool:
    kind, module, own = entry.get("class_name"), entry.get("module"), settings(entry)
    if kind == "function":
        if module == "builtins":  # Keras marks its own activations and losses in this way.
            return not isinstance(entry.get("config"), str) or entry["config"] in vars(builtins)
        return not str(module).endswith(".activations") or not _MODEL_PARTS.fullmatch(str(module))
    if kind == "TensorFlowOpLayer":
        return not _only_computes(entry)
    if kind in _ANY_OP or (module and not _MODEL_PARTS.fullmatch(str(module))):
        return True
    if kind in _OP_LAYERS:
        return not _ARITHMETIC.fullmatch(str(own.get("function")))
    # This finds a Lambda under another name, and the path of a file to read.
    return "function" in own or isinstance(own.get("vocabulary"), str)
