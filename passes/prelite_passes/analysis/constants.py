"""Looking through identities, to a value's source and to constants."""

from prelite_passes.ir import Array, Module, Tensor, Value
from prelite_passes.ir.opcodes import CONSTANTS, IDENTITIES


def identity_chain(value: Value, module: Module) -> list[Value]:
    """Return `value`, and each value that it is a copy of. The chain stops at a fed value."""
    chain = {value: None}
    while (node := value.node).op in IDENTITIES and value not in module.feeds:
        if value.index >= len(node.inputs) or (value := node.inputs[value.index]) in chain:
            break
        chain[value] = None
    return list(chain)


def source_of(value: Value, module: Module) -> Value:
    return identity_chain(value, module)[-1] if value.node.op in IDENTITIES else value


def tensor_of(value: Value, module: Module) -> Tensor | None:
    source = source_of(value, module)
    if source.node.op not in CONSTANTS or source in module.feeds:
        return None
    tensor = source.node.attrs.get("value")
    return tensor if isinstance(tensor, Tensor) else None


def constant_of(value: Value, module: Module) -> Array | None:
    return None if (tensor := tensor_of(value, module)) is None else tensor.array
