"""Handling twins that disagree, where a conversion has no need to choose between them."""

from collections import defaultdict

from prelite_passes.analysis.flow import inference_functions
from prelite_passes.analysis.interfaces import (
    INTERFACE_ATTRIBUTES,
    disagreement,
    implemented_api,
    is_implementation,
    kind_of,
    preferred_device,
)
from prelite_passes.ir import Function, Module
from prelite_passes.pipeline import Remarks


def separate_unequal_twins(module: Module, remarks: Remarks) -> None:
    """Make ordinary functions of twins that disagree, if inference calls only those for the CPU.

    The first that is called keeps its interface, since the converter may fuse it by that.
    """
    families: defaultdict[tuple[str | None, str], list[Function]] = defaultdict(list)
    for function in filter(is_implementation, module.functions):
        families[implemented_api(function), kind_of(function)].append(function)
    running = set(inference_functions(module))
    for family in families.values():
        called = [each for each in family if each in running]
        message = next(filter(None, (disagreement(family[0], each) for each in family[1:])), None)
        if not message or any(preferred_device(each) != "CPU" for each in called):
            continue
        if called:
            remarks.warn(f"{message}; the one for the CPU is called, and is converted")
        for function in (each for each in family if each not in called[:1]):
            function.attrs = function.attrs.without(*INTERFACE_ATTRIBUTES)
