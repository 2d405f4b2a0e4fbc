"""Which inputs of a model take the ids of words."""

from prelite.driver.flattening import flatten
from prelite.verification.specs import InputSpec, input_specs
from prelite_passes.ir import Module


def table_rows(spec: InputSpec) -> int | None:
    """Return the number of rows in the table that the input indexes, if it indexes one.

    Only the upper bound counts, since Keras 3 also takes negative ids.
    """
    ends = (each.high + 1 for each in spec.bounds if each.is_strict and not each.plus)
    return spec.index_limit or max(ends, default=None)


def takes_ids(spec: InputSpec) -> bool:
    """Whether the input is a batch of sequences of integers, or of floats that index a table."""
    are_ids = spec.dtype.name in ("int32", "int64") or table_rows(spec) is not None
    return are_ids and len(spec.known_shape or ()) == 2


def ids_of_other_types(module: Module) -> list[tuple[str, str]]:
    """Return the signature and name of each input whose ids are not int32.

    This inlines the module's functions in place.
    """
    context = flatten(module)
    return [
        (signature, name)
        for signature, specs in input_specs(module, context).items()
        for name, spec in specs.items()
        if takes_ids(spec) and spec.dtype.name != "int32"
    ]
