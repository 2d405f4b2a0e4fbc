"""Dropping the tensors and buffers that no op uses, and keeping equal buffers once."""

import hashlib

from ai_edge_litert import schema_py_generated as schema


def compact(model: schema.ModelT) -> None:
    for number, graph in enumerate(model.subgraphs):
        _drop_tensors(model, number, graph)
    kept, places = [schema.BufferT()], dict[bytes, int]()

    def place(old: int) -> int:
        if (data := model.buffers[old].data) is None:
            return 0
        if (digest := hashlib.sha1(data, usedforsecurity=False).digest()) not in places:
            places[digest] = len(kept)
            kept.append(model.buffers[old])
        return places[digest]

    for holder in (
        *(t for graph in model.subgraphs for t in graph.tensors),
        *(model.metadata or ()),
    ):
        holder.buffer = place(holder.buffer)
    model.buffers, model.metadataBuffer = kept, None
    used = sorted({op.opcodeIndex for graph in model.subgraphs for op in graph.operators or ()})
    for op in (op for graph in model.subgraphs for op in graph.operators or ()):
        op.opcodeIndex = used.index(op.opcodeIndex)
    model.operatorCodes = [model.operatorCodes[each] for each in used]


def _drop_tensors(model: schema.ModelT, number: int, graph: schema.SubGraphT) -> None:
    lists = [(graph, "inputs"), (graph, "outputs")]
    lists += [
        (op, key) for op in graph.operators or () for key in ("inputs", "outputs", "intermediates")
    ]
    lists = [(holder, key) for holder, key in lists if getattr(holder, key) is not None]
    used = sorted({each for holder, key in lists for each in getattr(holder, key)} - {-1})
    places = {old: new for new, old in enumerate(used)} | {-1: -1}
    for holder, key in lists:
        setattr(holder, key, [places[each] for each in getattr(holder, key)])
    entries = (each for each in model.signatureDefs or () if each.subgraphIndex == number)
    for port in dict.fromkeys(p for each in entries for p in (*(each.inputs or ()), *each.outputs)):
        port.tensorIndex = places[port.tensorIndex]
    graph.tensors = [graph.tensors[each] for each in used]
