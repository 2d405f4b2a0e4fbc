"""Writing a large GraphDef from the bytes that were read gives what the plain way gives."""

import numpy as np
import pytest

from fixtures import graphs as g
from prelite.formats import io
from prelite.formats.graphdef import wire

UNKNOWN_FIELDS = b"\xa0\x06\x81\x01" + b"\xa5\x06abcd" + b"\xa1\x06abcdefgh"
UNKNOWN_GROUP = b"\xa3\x06\xa4\x06"


def graph():
    weights = np.arange(wire.LARGE_NODE, dtype=np.float32)
    proto = g.chain_of_calls(1)
    proto.node.extend([g.const("spare", 1), g.const("weights", weights)])
    proto.node[-1].attr["_class"].list.s.append(b"loc:@spare")
    proto.library.function.append(g.times("Weigh", weights))
    proto.library.gradient.add(function_name="Weigh", gradient_func="ScaleCpu")
    return proto


EDITS = {
    "nothing": lambda nodes: None,
    "name": lambda nodes: setattr(nodes[-1], "name", "other"),
    "device": lambda nodes: setattr(nodes[-1], "device", g.GPU),
    "attribute": lambda nodes: nodes[-1].attrs.update(_mark=True),
    "control": lambda nodes: nodes[-1].wait_for(nodes[:1]),
    "colocation": lambda nodes: nodes.pop(-2),
}


@pytest.mark.parametrize("extra", [b"", UNKNOWN_FIELDS, UNKNOWN_GROUP])
@pytest.mark.parametrize("edit", EDITS)
def test_only_untouched_nodes_are_slices_of_the_input(edit, extra, monkeypatch):
    proto = graph()

    def written():
        module = io.loads(proto.SerializeToString() + extra, "graphdef", "large.pb")
        EDITS[edit](module.graph.body.nodes)
        return list(io.chunks(module, "graphdef"))

    [plain] = written()
    monkeypatch.setattr(wire, "LARGE_FILE", 0)
    pieces = written()
    assert type(proto).FromString(b"".join(pieces)) == type(proto).FromString(plain)
    slices = sum(isinstance(piece, memoryview) for piece in pieces)
    assert slices == (0 if extra == UNKNOWN_GROUP else 2 if edit == "nothing" else 1)
