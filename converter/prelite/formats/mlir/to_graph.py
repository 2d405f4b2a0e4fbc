"""Converting MLIR to a module that the GraphDef writer takes. Entry functions become the graph."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prelite.formats.graphdef.op_registry import OPS
from prelite.formats.mlir.entry_points import (
    ENTRY_FUNCTION,
    EXPORTED_NAMES,
    GLOBAL_TENSOR,
    INDEX_PATH,
    INITIALIZER,
)
from prelite.formats.mlir.flatten import checked_tensor, flattened_functions, legalize, valid_name
from prelite_passes.analysis.effects import Effects
from prelite_passes.analysis.interfaces import implemented_api
from prelite_passes.analysis.variables import BOUND_VARIABLE
from prelite_passes.errors import PreliteError
from prelite_passes.ir import (
    Attributes,
    Function,
    FunctionRef,
    Module,
    Node,
    NodeList,
    Rewriter,
    ShapeAttr,
    Signature,
    Tensor,
    Type,
    Value,
)
from prelite_passes.ir.calls import CallGraph, named_functions
from prelite_passes.ir.clone import Cloner
from prelite_passes.ir.names import Names
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import RESOURCE
from prelite_passes.rewrite.splice import Splicer

_ASSET = "tf_saved_model.asset"
DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class Graph:
    module: Module
    initializers: Sequence[Node] = ()
    """The nodes to run once, after `module.variables` have their values."""


def to_graph(module: Module) -> Graph:
    for node in module.graph.body.nodes:
        if node.op not in (GLOBAL_TENSOR, INITIALIZER, _ASSET):
            message = f"a GraphDef cannot hold '{node.op}' outside a function"
            raise PreliteError(message, module.graph.where(node))
    flat = flattened_functions(module)
    versions = module.graph.attrs.get("versions") or module.graph.attrs.get("tf.versions")
    if isinstance(versions, dict) and "producer" in versions:
        flat.graph.attrs["producer"] = versions["producer"]
    entries = _entries(flat)
    is_saved_model = any(EXPORTED_NAMES in function.attrs for function in entries)
    starts: list[Node] = []
    if len(entries) == 1 and not is_saved_model:
        _place_main(flat, entries[0])
    elif entries:
        starts = _call_entries(flat, entries, module)
    for function in flat.functions:
        function.public = False
        legalize(function, Names(), set())
    if is_saved_model:
        _open_entries(flat)
    return Graph(flat, starts)


def _open_entries(module: Module) -> None:
    """Inline the graph's calls, so that each table is one node, as the Python loader needs."""
    calls = [node for node in module.graph.body.nodes if node.op == "StatefulPartitionedCall"]
    module.anchors.update(calls)
    with Rewriter(module, module.graph) as rewriter:
        splicer = Splicer(rewriter, Effects(module, OPS))
        for call in calls:
            entry = module.functions[call.attrs["f"].name]
            splicer.splice(call, entry.body, call.inputs, ordered=False, fenced=True)
    tables: dict[str, Node] = {}
    with Rewriter(module, module.graph) as rewriter:
        for node in module.graph.body.nodes:
            if "HashTable" in node.op and (name := node.attrs.get("shared_name")):
                node.controls = ()
                if (first := tables.setdefault(name, node)) is not node:
                    rewriter.substitute(node, first.outputs, [first])


def _entries(module: Module) -> list[Function]:
    public = [each for each in module.functions if each.public and not each.is_declaration]
    if exported := [each for each in public if each.attrs.get(EXPORTED_NAMES)]:
        return exported
    called = {name for callees in CallGraph(module).callees.values() for name in callees}
    return (
        [each for each in public if ENTRY_FUNCTION in each.attrs]
        or [each for each in module.functions if each.name == "main" and not each.is_declaration]
        or [each for each in public if each.name not in called and not implemented_api(each)]
    )


def _listed(function: Function, key: str) -> list[str]:
    entry = function.attrs.get(ENTRY_FUNCTION)
    text = entry.get(key, "") if isinstance(entry, dict) else ""
    return [name.strip().removesuffix(":0") for name in str(text).split(",") if name.strip()]


def _input_names(function: Function) -> list[str]:
    names = Names()
    return [
        names.fresh(value.node.name.removesuffix(":0") or f"arg{position}")
        for position, value in enumerate(function.arguments)
    ]


def _output_names(function: Function) -> list[str]:
    listed = _listed(function, "outputs")
    paths = [result.attrs.get(INDEX_PATH) for result in function.results]
    if len(listed) == len(paths) and not any(paths):
        return listed
    return [
        path[-1] if path and isinstance(path[-1], str) else f"output_{position}"
        for position, path in enumerate(paths)
    ]


def _placeholder(name: str, like: Value) -> Node:
    attrs = Attributes({"shape": ShapeAttr(like.type.shape)})
    return Node("Placeholder", name, (), [like.type], attrs, like.node.attrs.get("device", ""))


def _place_main(module: Module, main: Function) -> None:
    """Make the body of `main` the graph, with its feeds and fetches under their own names."""
    if not any(main.name in callees for callees in CallGraph(module).callees.values()):
        module.functions.remove(main)
    keys = _input_names(main)
    inputs = [_placeholder(valid_name(k), v) for k, v in zip(keys, main.arguments, strict=True)]
    cloner = Cloner({v: node.output for v, node in zip(main.arguments, inputs, strict=True)})
    nodes = [*inputs, *cloner.clone_nodes(main.body.nodes)]
    targets = _listed(main, "control_outputs")
    effects = [cloner.nodes[node] for node in main.body.control_results]
    named = {
        node.name: node for node in (*inputs, *effects) if node in inputs or node.name in targets
    }
    # What has to run, and has no name to be asked for by, runs before each fetch.
    waits = [node for node in effects if named.get(node.name) is not node]
    ports: defaultdict[str, dict[int, Value]] = defaultdict(dict)
    outputs = {}
    for key, value in zip(_output_names(main), main.body.results, strict=True):
        name, _, port = key.partition(":")
        outputs[key] = name, index = valid_name(name), int(port) if port.isdecimal() else 0
        ports[name][index] = cloner.values[value]
    for name, values in ports.items():
        producer = next(iter(values.values())).node
        is_own = all(v.node is producer and v.index == index for index, v in values.items())
        if not (is_own and producer.name == name and (not waits or producer in inputs)):
            producer = _identity(Names(named).fresh(name), values, waits)
            nodes.append(producer)
        named[producer.name] = producer
        values.update({index: producer.outputs[index] for index in values})
    for name in (name for name in targets if name not in named):
        nodes.append(named.setdefault(name, Node("NoOp", valid_name(name))))
        nodes[-1].wait_for(effects)
    module.graph.body.nodes = nodes
    module.graph.location = main.location
    legalize(module.graph, Names(node.name for node in named.values()), set(named.values()))
    module.signatures[DEFAULT_SIGNATURE] = Signature(
        {key: node.output for key, node in zip(keys, inputs, strict=True)},
        {key: ports[name][index] for key, (name, index) in outputs.items()},
    )


def _identity(name: str, values: dict[int, Value], waits: Sequence[Node]) -> Node:
    filler = next(iter(values.values()))
    inputs = [values.get(index, filler) for index in range(max(values) + 1)]
    node = Node("IdentityN" if inputs[1:] else "Identity", name, inputs, [v.type for v in inputs])
    node.wait_for(waits)
    return node


def _call_entries(module: Module, entries: Sequence[Function], source: Module) -> list[Node]:
    """Build a graph like a SavedModel's, with a call for each entry. Returns the initializers."""
    made = NodeList(Names())
    bound = _bound_values(module, source, made)
    declarations = [node for node in source.graph.body.nodes if node.op == INITIALIZER]
    starters = [name for node in declarations for name in named_functions(node.attrs)]
    starts: list[Node] = []
    for function in sorted(entries, key=lambda f: (*starters, f.name).index(f.name)):
        name, *aliases = function.attrs.get(EXPORTED_NAMES) or [function.name]
        inputs: dict[str, Value] = {}
        operands = []
        for key, value in zip(_input_names(function), function.arguments, strict=True):
            if not isinstance(symbol := value.node.attrs.get(BOUND_VARIABLE), FunctionRef):
                node = _placeholder(made.names.fresh(valid_name(f"{name}_{key}")), value)
                made.nodes.append(node)
                operands.append(inputs.setdefault(key, node.output))
            elif symbol.name in bound:
                operands.append(bound[symbol.name])
            else:
                raise PreliteError(f"undefined symbol '{symbol.name}'", function.where())
        types = [result.type for result in function.results]
        call = made.node("StatefulPartitionedCall", operands, types, f=FunctionRef(function.name))
        call.name = made.names.fresh(valid_name(name))
        if function.name in starters:
            call.wait_for(starts[-1:])
            starts.append(call)
            continue
        outputs = dict(zip(_output_names(function), call.outputs, strict=True))
        module.signatures |= {each: Signature(inputs, outputs) for each in (name, *aliases)}
    module.graph.body.nodes = made.nodes
    return starts


def _bound_values(module: Module, source: Module, made: NodeList) -> dict[str, Value]:
    bound = {}
    for node in source.graph.body.nodes:
        symbol = node.attrs.get("sym_name")
        if node.op == _ASSET:
            bound[symbol] = made.constant(np.array(node.attrs["filename"].encode(), object))
        elif node.op == GLOBAL_TENSOR and isinstance(value := node.attrs.get("value"), Tensor):
            name = made.names.fresh(valid_name(symbol))
            module.variables[name] = checked_tensor(value, source.graph.where(node))
            attrs = {"dtype": value.dtype, "shape": ShapeAttr(value.shape), "shared_name": name}
            made.nodes.append(Node("VarHandleOp", name, (), [Type(RESOURCE)], Attributes(attrs)))
            bound[symbol] = made.nodes[-1].output
    return bound


def with_init_node(graph: Graph) -> Module:
    """Add a node `init` that gives the variables their values, as a GraphDef has no checkpoint."""
    module, nodes = graph.module, graph.module.graph.body.nodes
    if module.variables or graph.initializers:
        made = NodeList(Names(node.name for node in nodes))
        assignments = [
            made.node("AssignVariableOp", [node.output, made.constant(value)], ())
            for node in nodes
            if (value := module.variables.get(node.name))
        ]
        for node in ancestors(graph.initializers):
            if any(value.node.name in module.variables for value in node.inputs):
                node.wait_for(assignments)
        init = Node("NoOp", made.names.fresh("init"))
        init.wait_for([*assignments, *graph.initializers])
        nodes += [*made.nodes, init]
    return module
