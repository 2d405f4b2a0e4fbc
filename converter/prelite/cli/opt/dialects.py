"""The dialects that TensorFlow's tf-opt registers, so that a mistyped one is an error here too."""

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module

_TENSORFLOW = """
    chlo mhlo quantfork stablehlo tf tf_device tf_executor tf_framework tf_saved_model tf_type tfg
    tfl vhlo
"""
_UPSTREAM = """
    acc affine amdgpu amx arith arm_neon arm_sme arm_sve async bufferization builtin cf complex dlti
    emitc func gpu index irdl linalg llvm math memref mesh ml_program mpi nvgpu nvvm omp pdl
    pdl_interp ptr quant rocdl scf shape shard smt sparse_tensor spirv tensor tosa transform ub
    vector x86vector xegpu
"""
REGISTERED = frozenset((_TENSORFLOW + _UPSTREAM).split())


def check_dialects(module: Module) -> None:
    """Refuse the first op of any other dialect in a module that was read from MLIR."""
    found = module.origin.dialects
    if others := found.keys() - REGISTERED:
        location, name = min((found[name], name) for name in others)
        raise PreliteError(
            f"this op is of the unregistered dialect '{name}'",
            str(location),
            "if that is intended, pass --allow-unregistered-dialect",
        )
