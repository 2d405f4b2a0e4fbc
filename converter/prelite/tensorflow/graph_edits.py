"""Edits that the reference makes to a GraphDef before it runs it. They use none of the passes."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

_LEAST_WEIGHTS = 16
"""Smaller constants are thresholds, sizes and mask values more often than weights."""
_SUMS = ("Sum", "Mean", "AvgPool", "AvgPool3D")
_ROUNDINGS = (
    *(f"FakeQuantWithMinMax{each}" for each in ("Args", "Vars", "VarsPerChannel")),
    *(f"QuantizeAndDequantizeV{each}" for each in (2, 3, 4)),
)


def keep_needed(graph: Any, roots: Iterable[str]) -> None:
    """Drop the nodes and functions that `roots` do not need, whose ops may be unknown here."""
    nodes = {node.name: node for node in graph.node}
    pending, needed = list(roots), set()
    while pending:
        name = pending.pop().removeprefix("^").partition(":")[0]
        if name in nodes and name not in needed:
            needed.add(name)
            pending += nodes[name].input
            pending += [each[5:].decode() for each in _attribute(nodes[name], "_class").list.s]
    _keep(graph.node, lambda node: node.name in needed)

    functions = {each.signature.name: each for each in graph.library.function}
    pending, called = list(_callees(graph.node)), set()
    while pending:
        if (name := pending.pop()) in functions and name not in called:
            called.add(name)
            pending += _callees(functions[name].node_def)
            if api := _attribute(functions[name], "api_implements").s:  # Any twin may be chosen.
                twins = functions.items()
                pending += [key for key, f in twins if _attribute(f, "api_implements").s == api]
    _keep(graph.library.function, lambda function: function.signature.name in called)
    _keep(graph.library.gradient, lambda pair: {pair.function_name, pair.gradient_func} <= called)
    graph.library.ClearField("registered_gradients")


def watch(graph: Any, names: Collection[str]) -> dict[str, str]:
    """Make each of these functions set a variable when it runs.

    Return for each the name of the tensor that tells whether its variable is set.
    """
    flags: dict[str, str] = {}
    for function in graph.library.function:
        if (name := function.signature.name) in names:
            flag = f"prelite_reached_{len(flags)}"
            _mark(function, flag)
            graph.node.append(_handle(flag))
            graph.node.add(name=f"{flag}/read", op="VarIsInitializedOp", input=[flag])
            flags[name] = f"{flag}/read:0"
    return flags


def place_on_cpu(graph: Any) -> None:
    """Place every node on the CPU, and point each call at its CPU twin.

    A session does the latter only in the top graph.
    """
    twins = {
        f.signature.name: (
            _attribute(f, "api_implements").s,
            _attribute(f, "api_preferred_device").s,
        )
        for f in graph.library.function
        if "api_preferred_device" in f.attr
        and "backward_function_name" not in f.attr
        and "forward_function_name" not in f.attr
    }
    on_cpu = {api: name for name, (api, device) in twins.items() if device.upper() == b"CPU"}
    chosen = {name: on_cpu.get(api, name) for name, (api, _) in twins.items() if api}
    chosen = {name: twin for name, twin in chosen.items() if twins[name][1].upper() != b"CPU"}
    for node in _all_nodes(graph):
        node.device, node.op = "/device:CPU:0", chosen.get(node.op, node.op)
        for value in node.attr.values():
            for target in (value.func, *value.list.func):
                if target.name in chosen:
                    target.name = chosen[target.name]


def has_loop(graph: Any) -> bool:
    return any(node.op in ("While", "StatelessWhile", "LoopCond") for node in _all_nodes(graph))


def reseed(graph: Any) -> bool:
    """Give every random op a new seed on each load. Returns whether there is one."""
    random = [node for node in _all_nodes(graph) if _is_random(node)]
    for node in random:
        node.attr["seed"].i = node.attr["seed2"].i = 0
    return bool(random)


def perturb_constants(graph: Any, share: float, random: np.random.Generator) -> None:
    """Change each float32 weight by `share` of its value.

    Constants that are tested for equality stay, as a mask's values must.
    """
    tested = {
        name.partition(":")[0]
        for node in _all_nodes(graph)
        for name in (node.input if node.op in ("Equal", "NotEqual") else ())
    }
    for node in (each for each in _all_nodes(graph) if each.name not in tested):
        if node.op == "Const" and node.attr["dtype"].type == tf.float32.as_datatype_enum:
            tensor = node.attr["value"].tensor
            if len(tensor.tensor_content) >= 4 * _LEAST_WEIGHTS:
                weights = np.frombuffer(tensor.tensor_content, np.float32)
                tensor.tensor_content = perturbed(weights, share, random).tobytes()


def perturb_sums(graph: Any, share: float, random: np.random.Generator) -> None:
    """Change each sum of n floats by √n times `share`, as another order of adding them might."""
    frequency = random.uniform(1e3, 1e4)

    def prelite_perturbed_sum(terms: Any, sums: Any) -> Any:
        count = tf.cast(tf.size(terms) // tf.maximum(1, tf.size(sums)), tf.float32)
        moved = sums + sums * share * tf.sqrt(count) * tf.sign(tf.sin(sums * frequency))
        return tf.where((sums != tf.round(sums)) & tf.math.is_finite(moved), moved, sums)

    for node, moved in _calls_beside(graph, _SUMS, prelite_perturbed_sum):
        node.CopyFrom(type(node)(name=node.name, op="Identity", input=[moved]))
        node.attr["T"].type = tf.float32.as_datatype_enum


def perturb_roundings(graph: Any, share: float, random: np.random.Generator) -> None:
    """Change what a fake quantization rounds by `share` of its largest result.

    A change of the model's inputs does not get past the first such op.
    """
    frequency = random.uniform(1e3, 1e4)

    def prelite_perturbed_operand(x: Any, rounded: Any) -> Any:
        moved = x + tf.reduce_max(tf.abs(rounded)) * share * tf.sign(tf.sin(x * frequency))
        return tf.where(tf.math.is_finite(moved), moved, x)

    for node, moved in _calls_beside(graph, _ROUNDINGS, prelite_perturbed_operand):
        node.input[0] = moved


def _calls_beside(
    graph: Any, ops: Collection[str], function: Callable[[Any, Any], Any]
) -> list[tuple[Any, str]]:
    """Add a call of `function` on the first operand and the result of each such op on floats.

    It reads a copy of the node. Returns each node, with the name of its call's result.
    """
    specs = [tf.TensorSpec(None)] * 2
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    name, [result] = traced.function_def.signature.name, traced.function_def.signature.output_arg
    bodies = ((each.node_def, True) for each in graph.library.function)
    found = []
    for nodes, is_function in ((graph.node, False), *bodies):
        for node in [each for each in nodes if each.op in ops]:
            if "T" in node.attr and node.attr["T"].type != tf.float32.as_datatype_enum:
                continue
            own = "outputs" if node.op.startswith("FakeQuant") else "output"
            # A function names a result by its port.
            ports = (f":{own}:0", f":{result.name}:0") if is_function else ("", "")
            nodes.append(node)
            nodes[-1].name = exact = f"{node.name}/prelite_exact"
            operands = [node.input[0], exact + ports[0]]
            call = nodes.add(name=f"{node.name}/prelite_perturbed", op=name, input=operands)
            found.append((node, call.name + ports[1]))
    graph.library.function.append(traced.function_def)
    return found


def perturbed(values: Any, share: float, random: np.random.Generator) -> Any:
    """Return the values, each moved up or down by `share` of itself.

    Whole numbers stay, as they may be counts or indices.
    """
    moved = values * (1 + share * random.choice([-1, 1], np.shape(values)))
    return np.where(values == np.round(values), values, moved).astype(values.dtype)


def divides_in_float64(graph: Any) -> bool:
    divisions = (node for node in _all_nodes(graph) if node.op == "RealDiv")
    return any(_attribute(node, "T").type == tf.float64.as_datatype_enum for node in divisions)


def _is_random(node: Any) -> bool:
    return str(node.op).startswith(("Random", "Truncated", "Multinomial", "ParameterizedTrunc"))


def _all_nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    yield from (node for function in graph.library.function for node in function.node_def)


def _attribute(holder: Any, key: str) -> Any:
    """Return an attribute, or an empty one. Indexing would add the key."""
    return holder.attr.get(key) or tf.compat.v1.AttrValue()


def _keep(repeated: Any, is_kept: Any) -> None:
    for position in reversed(range(len(repeated))):
        if not is_kept(repeated[position]):
            del repeated[position]


def _callees(nodes: Iterable[Any]) -> Iterator[str]:
    for node in nodes:
        yield node.op
        values = list(node.attr.values())
        for value in values:
            for target in (value.func, *value.list.func):
                yield target.name
                values += target.attr.values()


def _handle(name: str) -> Any:
    node = tf.compat.v1.NodeDef(name=name, op="VarHandleOp")
    node.attr["shared_name"].s = name.encode()
    node.attr["dtype"].type = tf.bool.as_datatype_enum
    node.attr["shape"].shape.SetInParent()
    return node


def _mark(function: Any, flag: str) -> None:
    nodes, signature = function.node_def, function.signature
    nodes.append(_handle(flag))
    true = nodes.add(name=f"{flag}/true", op="Const")
    true.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(True))
    operands = [f"{flag}:resource:0", f"{true.name}:output:0"]
    write = nodes.add(name=f"{flag}/write", op="AssignVariableOp", input=operands)
    true.attr["dtype"].type = write.attr["dtype"].type = tf.bool.as_datatype_enum
    signature.is_stateful = True
    signature.control_output.append(flag)
    function.control_ret[flag] = write.name
    # A caller that takes the function to be stateless runs only what the results need.
    for position, result in enumerate(signature.output_arg):
        if result.type != tf.resource.as_datatype_enum:
            operands = [function.ret[result.name], f"^{write.name}"]
            copy = nodes.add(name=f"{flag}/{position}", op="Identity", input=operands)
            copy.attr["T"].type = result.type
            function.ret[result.name] = f"{copy.name}:output:0"
