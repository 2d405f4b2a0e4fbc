"""The ops that act on the world. This is a list of known ways, not a sandbox."""

import re
from functools import cache

from prelite_passes.ir import Node
from prelite_passes.ir.definitions import OpRegistry

_BY_NAME = {
    "runs Python code": re.compile(r"PyFunc"),
    "uses the network": re.compile(
        r"Rpc|^_?(Host)?(Send|Recv)$|^Collective|^Nccl|RemoteCall|DataService|RegisterDataset|Sql"
    ),
    "touches files": re.compile(
        r"File|Reader|^Save|^Restore|Checkpoint|^Debug|Summary(Db)?Writer|^Write\w*Summary"
        r"|ImmutableConst|SnapshotDataset|SnapshotChunk|Snapshot\w+Dataset|DatasetFromGraph|^IO>"
    ),
}
_FILE_PARAMETER = re.compile(r"(^|_)(file(name)?s?|path|dir(ectory)?|logdir)(_|$)")
_HARMLESS = ("ShardedFilename", "ShardedFilespec")
"""They only build strings."""


def action(node: Node, ops: OpRegistry) -> str | None:
    """What the node does beyond computing, if anything."""
    if node.op == "PrintV2" and str(node.attrs.get("output_stream", "")).startswith("file:"):
        return "touches files"
    definition = ops.get(node.op)
    names = (
        (*(port.name for port in definition.inputs), *definition.attributes) if definition else ()
    )
    return action_of(node.op, names)


@cache
def action_of(op: str, parameters: tuple[str, ...]) -> str | None:
    if op in _HARMLESS:
        return None
    if action := next((what for what, pattern in _BY_NAME.items() if pattern.search(op)), None):
        return action
    return "touches files" if any(map(_FILE_PARAMETER.search, parameters)) else None
