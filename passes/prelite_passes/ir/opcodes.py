"""The ops that give the IR its structure: calls, branches, loops, constants and copies."""

DIRECT_CALL = "LegacyCall"
"""The op of a GraphDef node that has a function's name for its op.

Like every call, it has that function as `f`.
"""

HELD_LAYER = "<recurrent layer>"
"""A temporary op that stands for a whole recurrent layer, within one pass."""

CALLS = frozenset({DIRECT_CALL, "PartitionedCall", "StatefulPartitionedCall", "func.call"})
IFS = frozenset({"If", "StatelessIf"})
CASES = frozenset({"Case", "StatelessCase"})
WHILES = frozenset({"While", "StatelessWhile"})
CONTROL_FLOW = IFS | CASES | WHILES
REGION_CONTROL_FLOW = frozenset({"IfRegion", "CaseRegion", "WhileRegion"})
WRAPPERS = frozenset(
    {"tf_executor.island", "tf_executor.graph", "tf_device.launch", "tf_device.cluster"}
)
"""Ops that run their one region once, and give its results."""
CONSTANTS = frozenset({"Const", "arith.constant"})
IDENTITIES = frozenset({"Identity", "IdentityN", "StopGradient", "Snapshot", "PreventGradient"})
PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
VARIABLES = frozenset({"VarHandleOp", "VariableV2", "Variable"})
SWITCHES = frozenset({"Switch", "RefSwitch", "_SwitchN"})
MERGES = frozenset({"Merge", "RefMerge"})
ENTERS = frozenset({"Enter", "RefEnter"})
EXITS = frozenset({"Exit", "RefExit"})
NEXT_ITERATIONS = frozenset({"NextIteration", "RefNextIteration"})
FRAME_OPS = (SWITCHES | MERGES | ENTERS | EXITS | NEXT_ITERATIONS) | {
    *("LoopCond", "ControlTrigger"),
    *("tf_executor.NextIteration.Source", "tf_executor.NextIteration.Sink"),
}
"""TensorFlow 1 control flow, in which values can be dead and belong to a loop's frame."""

DERIVED_ATTRIBUTES = (
    *("T", "Tin", "Tout", "Tcond", "output_shapes", "_output_shapes"),
    *("_read_only_resource_inputs", "_num_original_outputs"),
)
"""What a call or a control-flow op repeats about its operands and results."""
