from fixtures import graphs as g
from prelite_passes.ir.calls import CallGraph


def test_the_call_graph_finds_recursion_and_puts_callees_first():
    edges = {"Top": "Ping", "Ping": "Pong", "Pong": "Ping", "Self": "Self", "Outer": "Leaf"}
    functions = [*(g.caller(*edge) for edge in edges.items()), g.function("Leaf")]
    graph = CallGraph(g.load(g.graph([], functions)))
    assert graph.recursive == {"Ping", "Pong", "Self"}
    position = graph.bottom_up.index
    assert position("Leaf") < position("Outer")
    assert max(position("Ping"), position("Pong")) < position("Top")
