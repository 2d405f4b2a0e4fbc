"""Refusing a Keras configuration that would run code when it is loaded.

Only Keras 3's own format has a safe mode to rely on. The other loaders unmarshal bytecode, import
any module that the file names, and call any function of TensorFlow's.
"""

import builtins
import re
from collections.abc import Iterator
from typing import Any

from prelite_passes.errors import PreliteError

EXPORT_HINT = "if you trust the file, load it in Python and pass the model to prelite.convert"

_CODE = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_ANY_OP = ("TensorFlowOpLayer", "InstanceMethod", "InstanceProperty", "ClassMethod")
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


def refuse_code(config: Any, *, has_safe_mode: bool) -> None:
    for entry in _entries(config):
        kind, settings = entry.get("class_name"), entry.get("config")
        name = settings.get("name") if isinstance(settings, dict) else None
        if kind in _CODE or (not has_safe_mode and _reaches_outside(entry)):
            part = f"{kind} '{name}'" if name else str(kind)
            raise PreliteError(
                f"the model holds code ({part}), and nothing from a file is run", hint=EXPORT_HINT
            )


def _reaches_outside(entry: dict[str, Any]) -> bool:
    kind, module, settings = entry.get("class_name"), entry.get("module"), entry.get("config")
    if kind == "function":
        if module == "builtins":  # How Keras marks its own activations and losses.
            return not isinstance(settings, str) or settings in vars(builtins)
        return not str(module).endswith(".activations") or not _MODEL_PARTS.fullmatch(str(module))
    if kind in _ANY_OP or (module and not _MODEL_PARTS.fullmatch(str(module))):
        return True
    settings = settings if isinstance(settings, dict) else {}
    if kind in _OP_LAYERS:
        return not _ARITHMETIC.fullmatch(str(settings.get("function")))
    # A Lambda under another name, or the path of a file to read.
    return "function" in settings or isinstance(settings.get("vocabulary"), str)


def _entries(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict):
        if "class_name" in config:
            yield config
        for value in config.values():
            yield from _entries(value)
    elif isinstance(config, list):
        for value in config:
            yield from _entries(value)
