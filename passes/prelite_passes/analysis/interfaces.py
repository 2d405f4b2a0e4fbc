"""Which functions implement which interface, and which are composites."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Function, FunctionRef, Module, Node, Type
from prelite_passes.ir.types import shapes_compatible

SELECTED_FOR = "_selected_for"
"""The attribute of a call that names the device type for which its twin was chosen."""

INTERFACE_ATTRIBUTES = (
    *("api_implements", "experimental_api_implements"),
    *("api_preferred_device", "experimental_api_preferred_device"),
)
FOLDING_BARRIER = "PreliteFoldingBarrier"
"""The name of a composite that hides a constant from the converter."""
_FUSED = frozenset(
    {"embedding_matmul", "non_max_suppression_padded_v2", "addons:DenseImageWarp"}
    | {"LSTMCellSimple", "LayerNormalizedLstmCellSimple"}
)
_FUSED_WITH_ATTRIBUTES = frozenset({"TFLite_Detection_PostProcess", "addons:MaxUnpooling2D"})
Kind = Literal["inference", "forward", "backward"]


def _text(function: Function, key: str) -> str | None:
    value = function.attrs.get(key) or function.attrs.get(f"experimental_{key}")
    return value if isinstance(value, str) else None


def implemented_api(function: Function) -> str | None:
    return _text(function, "api_implements")


def preferred_device(function: Function) -> str | None:
    device = _text(function, "api_preferred_device")
    return device.upper() if device else None


def is_composite(function: Function) -> bool:
    if "_implements" in function.attrs:
        return True
    return bool(implemented_api(function)) and not preferred_device(function)


def is_implementation(function: Function) -> bool:
    return bool(implemented_api(function)) and not is_composite(function)


def is_tagged_lstm(function: Function) -> bool:
    return (implemented_api(function) or "").startswith(("lstm_", "indy_lstm_"))


def is_tagged_indy_lstm(function: Function) -> bool:
    """Whether the function is tagged as an IndyLSTM.

    Its units are independent: the recurrent weights are [units, 4], one for each gate.
    """
    return (implemented_api(function) or "").startswith("indy_lstm_")


def is_padded_nms(function: Function) -> bool:
    return bool(function.attrs.get("_implements") == "non_max_suppression_padded_v2")


def is_folding_barrier(function: Function) -> bool:
    return getattr(function.attrs.get("_implements"), "name", "") == FOLDING_BARRIER


def has_fused_op(function: Function) -> bool:
    """Whether TensorFlow's converter puts an op of its own in the place of this function's body."""
    stated = function.attrs.get("_implements")
    if isinstance(stated, FunctionRef):
        is_known = stated.name in _FUSED_WITH_ATTRIBUTES or stated.name.startswith("tftext:")
        return is_known or bool(stated.attrs.get("tfl_fusable_op"))
    return (isinstance(stated, str) and stated in _FUSED) or is_tagged_lstm(function)


def is_guarded(function: Function) -> bool:
    """Whether passes must keep the function whole.

    TFLite fuses such a function by its attributes and signature.
    """
    return is_composite(function) or is_tagged_lstm(function)


def awaits_selection(call: Node, callee: Function) -> bool:
    return is_implementation(callee) and SELECTED_FOR not in call.attrs


def kind_of(function: Function) -> Kind:
    if function.attrs.get("backward_function_name"):
        return "forward"
    return "backward" if function.attrs.get("forward_function_name") else "inference"


@dataclass(frozen=True)
class Implementation:
    name: str
    interface: str
    device: str
    kind: Kind


class InterfaceIndex:
    """The implementations in a module's library. Building it checks that twins agree."""

    def __init__(self, module: Module) -> None:
        self._by_name: dict[str, Implementation] = {}
        self._families: defaultdict[tuple[str, Kind], list[Implementation]] = defaultdict(list)
        for function in module.functions:
            interface, device = implemented_api(function), preferred_device(function)
            if device and not interface and not is_composite(function):
                raise PreliteError(
                    f"'{function.name}' has a preferred device but implements no interface",
                    str(function.location or ""),
                    "give it api_implements, or remove api_preferred_device",
                )
            if interface and device and not is_composite(function):
                entry = Implementation(function.name, interface, device, kind_of(function))
                family = self._families[interface, entry.kind]
                for twin in family[:1]:
                    if message := disagreement(module.functions[twin.name], function):
                        raise PreliteError(message, str(function.location or ""))
                family.append(entry)
                self._by_name[function.name] = entry

    def __len__(self) -> int:
        return len(self._by_name)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def get(self, name: str) -> Implementation | None:
        """Return the implementation of this name.

        The result is None for a composite, an ordinary function or an unknown name.
        """
        return self._by_name.get(name)

    def twins(self, name: str) -> list[str]:
        return [twin.name for twin in self._family(name) if twin.name != name]

    def for_device(self, name: str, device: str) -> str | None:
        """The function itself or a twin that prefers this device type, if there is one."""
        matches = [twin.name for twin in self._family(name) if twin.device == device.upper()]
        return name if name in matches else next(iter(matches), None)

    def best(self, name: str, device: str) -> str:
        """Work like `for_device`, but fall back on the CPU twin, then on the library's first."""
        if name not in self:
            return name
        fallback = self.for_device(name, "CPU") or self._family(name)[0].name
        return self.for_device(name, device) or fallback

    def _family(self, name: str) -> Sequence[Implementation]:
        entry = self._by_name.get(name)
        return self._families[entry.interface, entry.kind] if entry else ()


def disagreement(first: Function, second: Function) -> str | None:
    """A sentence that says how two twins differ in their arguments or results, if they do."""
    difference, kind = None, kind_of(first)
    if kind != "backward":
        arguments = ([value.type for value in f.arguments] for f in (first, second))
        difference = _first_difference("argument", *arguments)
    if kind != "forward" and not difference:
        results = ([result.type for result in f.results] for f in (first, second))
        difference = _first_difference("result", *results)
    subject = f"'{first.name}' and '{second.name}'"
    return difference and f"{subject} both implement '{implemented_api(first)}', but {difference}"


def _first_difference(kind: str, *sides: Sequence[Type]) -> str | None:
    first, second = sides
    if len(first) != len(second):
        return f"they differ in their number of {kind}s: {len(first)} and {len(second)}"
    for position, (a, b) in enumerate(zip(first, second, strict=True)):
        # Only MLIR spells a type, and only there is a shape part of it: a GraphDef's is a hint.
        shapes_agree = not (a.spelling and b.spelling) or shapes_compatible(a.shape, b.shape)
        if not shapes_agree or _without_shape(a) != _without_shape(b):
            return f"{kind} {position} is {a} in one and {b} in the other"
    return None


def _without_shape(type: Type) -> Type:
    return type._replace(shape=None, spelling="" if type.dtype else type.spelling)
