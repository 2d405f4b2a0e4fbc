"""Which runtimes take a finished file, and what would help for the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from prelite.driver.attempt import Attempt
from prelite.driver.report import Deployment
from prelite.formats.tflite.versions import min_runtime_version
from prelite.runtimes import litert
from prelite.workers.process import JobError, WorkerCrashError
from prelite_passes.ir import Module, Node
from prelite_passes.ir.tfl import lstm, opcodes
from prelite_passes.ir.tfl.signatures import entry_functions
from prelite_passes.lowering import lower_ops
from prelite_passes.ops.tfl import BY_COUNTERPART
from prelite_passes.pipeline import Remark
from prelite_passes.targets import RUNTIMES, RuntimeTable
from prelite_passes.targets.gpu import GPU
from prelite_passes.targets.table import Support
from prelite_passes.tflite import legalize
from prelite_passes.tflite.fused_lstms import fused_lstms
from prelite_passes.tflite.summary import quantization_mode
from prelite_passes.tflite.work import share_left_to_the_cpu


@dataclass(frozen=True)
class Objection:
    reason: str
    flags: str
    """The flags that may help, or an empty string."""

    def __str__(self) -> str:
        return f"{self.reason}; try {self.flags}" if self.flags else self.reason


def deployment_of(attempt: Attempt) -> Deployment:
    module, options = attempt.module, attempt.options
    try:
        outside = litert.delegation.outside_xnnpack(attempt.content)
    except (JobError, WorkerCrashError):  # With --no-verify, the file is written all the same.
        outside = None
    found = objections_by_runtime(module, options.table, is_tflite=attempt.workspace.is_tflite)
    runtimes = in_words(found)
    flags = {name: each.flags for name, each in found.items() if each and each.flags}
    share = None
    if options.table.fallback:
        share = share_left_to_the_cpu(module, options.table)
        if options.verify and not share and (refusals := litert.gpu.refusals(attempt.content)):
            runtimes[options.runtime], share = f"{GPU.label} refuses {'; '.join(refusals)}", None
    return Deployment(min_runtime_version(module), outside, runtimes, share, flags)


def objections_by_runtime(
    module: Module, chosen: RuntimeTable | None = None, *, is_tflite: bool = True
) -> dict[str, Objection | None]:
    found: dict[str, Objection | None] = dict.fromkeys(RUNTIMES)
    for name, table in RUNTIMES.items():
        if reason := table.objection_to(module):
            flags = "" if table is chosen else _flags_for(table, module, is_tflite=is_tflite)
            found[name] = Objection(reason, flags)
    return found


def in_words(objections: dict[str, Objection | None]) -> dict[str, str | None]:
    return {name: str(each) if each else None for name, each in objections.items()}


def _flags_for(table: RuntimeTable, module: Module, *, is_tflite: bool) -> str:
    """Return the flags that may fit the file to this runtime.

    There are none if the runtime lacks an op that no rule rewrites.
    """
    others = list(table.flags_for_ports(module))
    if (mode := quantization_mode(module)) and mode not in table.modes:
        others.append("--quantize int8")
    inputs = (value for function in entry_functions(module) for value in function.arguments)
    has_open_batch = any((value.type.shape or (1,))[0] is None for value in inputs)
    if has_open_batch and not (table.takes_open_shapes or table.fixes_open_batch):
        others.append("--batch-size 1")
    if others and is_tflite:  # These need the TensorFlow model.
        return ""
    # If the runtime has a kernel for an op, fixed shapes or other types often make the op fit it.
    ops = {node.op for node in opcodes.all_operators(module) if not table.takes_node(node)}
    lacking = {op for op in ops if not (table.has_kernel(op) and others)}
    is_rewritten = lacking <= _rewritable_ops(is_tflite=is_tflite)
    return " ".join([f"--runtime {table.name}", *others]) if is_rewritten else ""


@cache
def _rewritable_ops(*, is_tflite: bool) -> frozenset[str]:
    """Return the ops that a rule can rewrite, or that another recurrent form avoids."""
    families = () if is_tflite else lower_ops.families().values()
    ops = {BY_COUNTERPART.get(op, op) for family in families for rule in family for op in rule.ops}
    ops |= legalize.rewritable_ops()
    return frozenset(ops if is_tflite else ops | {opcodes.FUSED_LSTM, opcodes.WHILE, "tfl.shape"})


def warnings_on(attempt: Attempt, deployment: Deployment) -> Iterator[Remark]:
    table = attempt.options.table
    if table.fallback and (objection := deployment.runtimes[table.name]):
        share = deployment.cpu_share
        work = f"about {max(share, 0.01):.0%} of the work" if share else "some of the work"
        yield Remark("warning", "convert", f"{objection}, so {work} stays on the CPU")
    elif table.has_arena:
        if any(map(_is_quantized_with_lasting_state, fused_lstms(attempt.module))):
            cause = "CMSIS-NN sets a quantized fused LSTM's state to zero on each call"
            yield Remark("warning", "convert", f"{cause}, so on a Cortex-M it will not last")
    else:  # Apps turn the GPU on for files that were not made for it.
        nodes = opcodes.all_operators(attempt.module)
        wrong = (node for node in nodes if GPU.verdict(node).support == Support.WRONG)
        for objection in *GPU.objections(wrong), *GPU.output_objections(attempt.module):
            advice = f"keep the GPU off in the app, or convert with --runtime {GPU.name}"
            yield Remark("warning", "convert", f"{objection}; {advice}")


def _is_quantized_with_lasting_state(node: Node) -> bool:
    state = node.inputs[lstm.HIDDEN]
    return bool(state.type.quantization) and not lstm.is_reset(state)
