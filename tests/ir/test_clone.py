from fixtures import graphs as g
from prelite.formats import io, schema
from prelite_passes.ir.clone import clone_function


def test_a_copy_is_equal_and_shares_no_node():
    original = g.times("Original", 2)
    original.node_def.reverse()  # An operand may be listed after its reader.
    module = g.load(g.graph([], [original]))
    copy = module.functions.add(clone_function(module.functions["Original"], "Copy"))
    product, factor = copy.body.nodes
    assert product.inputs == [copy.arguments[0], factor.output]
    product.attrs["_mark"] = True
    written = g.functions_of(schema.message("GraphDef").FromString(io.dumps(module, "graphdef")))
    assert written["Original"] == original
    original.signature.name = "Copy"
    original.node_def[0].attr["_mark"].b = True
    assert written["Copy"] == original
