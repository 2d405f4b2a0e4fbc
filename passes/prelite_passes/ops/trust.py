"""A list of the ops that touch files or the network, or run code. It is not a sandbox."""

import re
from functools import cache

from prelite_passes.ir import Node
from prelite_passes.ir.definitions import OpRegistry

_BY_NAME = {
    "runs Python code": re.compile(r"PyFunc"),
    "runs code that the graph does not show": re.compile(
        r"XlaCustomCall|MlirPassthroughOp|HostComputeMlir|DeserializeIterator"
    ),
    "uses the network": re.compile(
        r"Rpc|^_?(Host)?(Send|Recv)$|^Collective|^_?Nccl|RemoteCall|DataService|RegisterDataset|Sql"
        r"|^_?Xla(Send|Recv)($|(To|From|At)Host)|XlaHostCompute|^DTensor(All|Reduce)|^AllToAll"
        r"|CrossReplicaSum|WorkerHeartbeat|DistributedTPU|GlobalTPU|ConnectTPUEmbeddingHosts"
    ),
    "touches files": re.compile(
        r"File|Reader|^Save|^(DTensor)?Restore|Checkpoint|^Debug|Summary(Db)?Writer|ImportEvent"
        r"|^Write\w*Summary|ImmutableConst|SnapshotDataset|SnapshotChunk|Snapshot\w+Dataset"
        r"|DatasetFromGraph|StatisticsInFdo|^IO>"
    ),
    "ends the process": re.compile(r"^Abort$"),
}
_FILE_PARAMETER = re.compile(
    r"(^|_)(file(name)?s?|path|dir(ectory)?|logdir|descriptor_source)(_|$)"
)
_HARMLESS = ("ShardedFilename", "ShardedFilespec")
"""These ops only build strings, although their names mention files."""


def action(node: Node, ops: OpRegistry) -> str | None:
    """What the node does beyond computing, if anything."""
    if node.op == "PrintV2" and _text(node, "output_stream").startswith("file:"):
        return "touches files"
    if node.op in ("DecodeProtoV2", "EncodeProto"):
        source = _text(node, "descriptor_source")
        is_in_memory = source in ("", "local://") or source.startswith("bytes://")
        return None if is_in_memory else "touches files"
    if node.op in ("Copy", "CopyHost") and node.attrs.get("debug_ops_spec"):
        return "uses the network"
    definition = ops.get(node.op)
    names = (
        (*(port.name for port in definition.inputs), *definition.attributes) if definition else ()
    )
    return action_of(node.op, names)


def _text(node: Node, key: str) -> str:
    value = node.attrs.get(key, "")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


@cache
def action_of(op: str, parameters: tuple[str, ...]) -> str | None:
    if op in _HARMLESS:
        return None
    if action := next((what for what, pattern in _BY_NAME.items() if pattern.search(op)), None):
        return action
    return "touches files" if any(map(_FILE_PARAMETER.search, parameters)) else None
