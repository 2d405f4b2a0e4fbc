"""How MLIR's names for ops and the IR's correspond."""

MODULE = "builtin.module"
FUNCTION = "func.func"
CALL = "func.call"
RETURN = "func.return"
GRAPH = "tf_executor.graph"
ISLAND = "tf_executor.island"
FETCH = "tf_executor.fetch"
YIELD = "tf_executor.yield"
SOURCE = "tf_executor.NextIteration.Source"
SINK = "tf_executor.NextIteration.Sink"

TERMINATORS = frozenset({RETURN, FETCH, YIELD, "tf.Yield", "tf_device.return"})
EXECUTOR_OPS = {
    op: f"tf_executor.{op}"
    for op in ("Switch", "_SwitchN", "Merge", "Enter", "Exit", "LoopCond", "ControlTrigger")
}
CONTROL_FLOW = frozenset({"tf.While", "tf.If", "tf.Case"})
"""The ops that say by `is_stateless` what a GraphDef says by the op's name."""

_FROM_EXECUTOR = {name: op for op, name in EXECUTOR_OPS.items()}


def ir_name(name: str) -> str:
    if name.startswith("tf.") and name.count(".") == 1 and name != "tf.":
        return name[3:]
    return _FROM_EXECUTOR.get(name, name)


def mlir_name(op: str, in_graph: bool) -> str:
    if "." in op:
        return op
    if in_graph and op in EXECUTOR_OPS:
        return EXECUTOR_OPS[op]
    name = f"tf.{op.removeprefix('Stateless')}"
    return name if name in CONTROL_FLOW else f"tf.{op}"
