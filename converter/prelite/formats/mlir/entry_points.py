"""A graph's feeds and fetches, or a SavedModel's signatures, as MLIR functions."""

from collections.abc import Iterable, Mapping, Sequence

from prelite.formats.graphdef.op_registry import OPS
from prelite.formats.graphdef.writer import short_name
from prelite.formats.mlir.text import resource_of
from prelite.formats.saved_model.reader import initializers
from prelite.formats.saved_model.serving import asset_paths
from prelite_passes.analysis.variables import BOUND_VARIABLE, variable_facts
from prelite_passes.errors import PreliteError
from prelite_passes.ir import (
    Attributes,
    Block,
    Function,
    FunctionRef,
    Module,
    Node,
    Opaque,
    Result,
    Tensor,
    Type,
    Value,
)
from prelite_passes.ir.clone import Cloner
from prelite_passes.ir.graph import argument
from prelite_passes.ir.module import Library
from prelite_passes.ir.opcodes import PLACEHOLDERS
from prelite_passes.ir.traversal import ancestors, dependencies

ENTRY_FUNCTION = "entry_function"
EXPORTED_NAMES = "tf_saved_model.exported_names"
INDEX_PATH = "tf_saved_model.index_path"
GLOBAL_TENSOR = "tf_saved_model.global_tensor"
INITIALIZER = "tf_saved_model.session_initializer"

_UNIT = Opaque("unit")


def add_main(exported: Module, graph: Function, source: Module) -> None:
    """Add the imported `graph` as `@main`, from the feeds of `source` to its fetches."""
    cutter = _Cutter(graph)
    fetched: list[Value] = []
    targets: list[Node] = []
    for end in source.fetches:
        if isinstance(end, Value):
            fetched.append(cutter.value(end))
        elif (node := cutter.node(end)).outputs and not node.op.endswith("Source"):
            fetched += node.outputs
        else:
            targets.append(node)
    feeds = {short_name(value): cutter.value(value) for value in source.feeds}
    main = cutter.cut(exported.functions.fresh_name("main"), feeds, fetched, targets, whole=True)
    main.attrs[ENTRY_FUNCTION] = {
        "control_outputs": ",".join(node.name for node in targets),
        "inputs": ",".join(feeds),
        "outputs": ",".join(map(short_name, fetched)),
    }
    exported.functions = Library([main, *exported.functions])


def add_signatures(exported: Module, graph: Function, source: Module) -> None:
    """Add a function for each signature of `source`, and a global tensor for each variable."""
    cutter = _Cutter(graph)
    for name, path in asset_paths(source).items():
        if node := cutter.nodes.get(name):
            node.op, node.origin, node.attrs = "Const", None, Attributes({"value": path})
            node.output.type = Type(path.dtype, ())
    handles = _declare_variables(exported, cutter, source)
    functions = []

    def add(name: str, feeds: dict[str, Value], ends: dict[str, Value], to: list[Node]) -> None:
        needed = ancestors([*(value.node for value in ends.values()), *to])
        bound = {symbol: value for symbol, value in handles.items() if value.node in needed}
        fresh = exported.functions.fresh_name(name)
        inputs = feeds | {f"@{symbol}": value for symbol, value in bound.items()}
        function = cutter.cut(fresh, inputs, list(ends.values()), to)
        function.attrs[EXPORTED_NAMES] = (name,)
        for key, value in zip(feeds, function.arguments, strict=False):
            value.node.attrs[INDEX_PATH] = (key,)
        for symbol, value in zip(bound, function.arguments[len(feeds) :], strict=True):
            value.node.attrs[BOUND_VARIABLE] = FunctionRef(symbol)
        for key, result in zip(ends, function.results, strict=True):
            result.attrs[INDEX_PATH] = (key,)
        functions.append(function)

    for name, signature in source.signatures.items():
        feeds = {key: cutter.value(value) for key, value in signature.inputs.items()}
        add(name, feeds, {key: cutter.value(value) for key, value in signature.outputs.items()}, [])
    if starts := [cutter.node(n) for n in initializers(source) if n.op != "NoOp" or n.controls]:
        add("__tf_saved_model_session_initializer", {}, {}, starts)
        functions[-1].attrs["tf_saved_model.initializer_type"] = "init_op"
        attrs = Attributes({"initializers": (FunctionRef(functions[-1].name),)})
        exported.graph.body.nodes.append(Node(INITIALIZER, attrs=attrs))
    exported.graph.attrs["tf_saved_model.semantics"] = _UNIT
    exported.functions = Library([*functions, *exported.functions])


def _declare_variables(exported: Module, cutter: "_Cutter", source: Module) -> dict[str, Value]:
    """Declare a global tensor for each resource variable, and return their handles by symbol.

    A TensorFlow 1 variable can only become a constant.
    """
    handles = {}
    for handle, fact in variable_facts(source, OPS).items():
        if handle.node.name not in source.variables or handle.node.name not in cutter.nodes:
            continue
        node, saved = cutter.node(handle.node), source.variables[handle.node.name]
        if saved.array is None:
            raise PreliteError(f"cannot export the variable '{node.name}' of type {saved.dtype}")
        value, type = Tensor.of(saved.array), Type(saved.dtype, saved.shape)
        if fact.target is None and fact.constant is None:
            raise PreliteError(f"cannot export '{node.name}', a reference variable that is written")
        if fact.target is None:
            node.op, node.origin, node.attrs = "Const", None, Attributes({"value": value})
            node.output.type = Type(value.dtype, value.shape)
            continue
        symbol = exported.functions.fresh_name(node.name)
        attrs = {"is_mutable": _UNIT, "sym_name": symbol, "type": type, "value": value}
        exported.graph.body.nodes.append(Node(GLOBAL_TENSOR, attrs=Attributes(attrs)))
        exported.variables[symbol] = value
        node.output.type = resource_of(type)
        handles[symbol] = node.output
    return handles


class _Cutter:
    """Cuts functions out of an imported graph."""

    def __init__(self, graph: Function) -> None:
        self._graph = graph
        self._sinks = {n.inputs[0].node: n for n in graph.body.nodes if n.op.endswith(".Sink")}
        self.nodes = {node.name: node for node in reversed(graph.body.nodes)}

    def node(self, original: Node) -> Node:
        if original.name not in self.nodes:
            raise PreliteError(f"TensorFlow's MLIR importer dropped the node '{original.name}'")
        return self.nodes[original.name]

    def value(self, original: Value) -> Value:
        value = self.node(original.node).outputs[original.index]
        if value.type.shape is None:
            value.type = value.type.with_shape(original.type.shape)
        return value

    def cut(
        self,
        name: str,
        feeds: Mapping[str, Value],
        results: Sequence[Value],
        targets: Sequence[Node],
        *,
        whole: bool = False,
    ) -> Function:
        """Build a public function from `feeds` to `results`.

        Unless `whole` is set, it has only the nodes that the results and targets need.
        """
        arguments = {value: argument(key, value.type) for key, value in feeds.items()}
        for value, new in arguments.items():
            if value.node.device:
                new.node.attrs["device"] = value.node.device
        fed = {v.node for v in arguments if v.node.op in PLACEHOLDERS or len(v.node.outputs) == 1}

        def edges(node: Node) -> Iterable[Node]:
            sink = [self._sinks[node]] if node in self._sinks else []
            return [] if node in fed else [*dependencies(node), *sink]

        roots = self._graph.body.nodes if whole else [*(v.node for v in results), *targets]
        needed = ancestors(roots, edges) - fed
        cloner = Cloner()
        nodes = cloner.clone_nodes(node for node in self._graph.body.nodes if node in needed)
        inputs = {cloner.values.get(value, value): new for value, new in arguments.items()}
        for node in nodes:
            node.inputs = [inputs.get(value, value) for value in node.inputs]
            node.controls = [control for control in node.controls if control not in fed]
        values = [arguments.get(value) or cloner.values[value] for value in results]
        waits = [cloner.nodes[node] for node in targets]
        body = Block(list(arguments.values()), nodes, values, waits)
        return Function(name, [body], [Result("", value.type) for value in values], public=True)
