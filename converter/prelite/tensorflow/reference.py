"""Worker job: run a SavedModel on the CPU, for the numbers that its TFLite file should give."""

import functools
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import loader_impl

from prelite.common.calls import Call, Outcome, Refusal, SavedGraph
from prelite.tensorflow import graph_edits
from prelite.tensorflow.float64 import widen
from prelite.tensorflow.folders import in_empty_folder, readable
from prelite_passes.errors import PreliteError

_LACKS_KERNEL = re.compile(
    r"No OpKernel was registered to support Op '\w+'|No registered '\w+' OpKernel"
    r"|Could not find device for node: .*|Op type not registered '\w+'"
    r"|[^\n.]*(only supports? (the )?N[D]?HWC|N[D]?HWC[^\n.]* only)[^\n.]*"
    r"|Gradients for grouped convolutions are not supported on CPU"
)
_INITIALIZERS = ("saved_model_main_op", "legacy_init_op", "table_initializer")
_INIT_SIGNATURE = "__saved_model_init_op"
# These take time, and change the arithmetic. Inlining and the choice of twins stay on.
_REWRITES_OFF = (
    *("arithmetic_optimization", "remapping", "layout_optimizer", "shape_optimization"),
    *("loop_optimization", "dependency_optimization", "common_subgraph_elimination"),
)
_FIRST_CALL_SECONDS, _LEAST_SECONDS, _PATIENCE = 120, 3, 20
"""A loop may never end on a generated input. A call gets `_PATIENCE` times the slowest so far."""


def run(
    graph: SavedGraph, calls: Sequence[Call], fresh: bool, also: Mapping[str, str] | None = None
) -> list[Outcome]:
    """Make the calls in order. `fresh` loads the model anew, which resets its variables.

    `also` names more tensors to give with the outputs.
    """
    if fresh:
        _load.cache_clear()
    with in_empty_folder():
        try:
            model = _load(graph)
        except Exception as error:
            if (refusal := _refusal(error)).lacks_kernel:
                return [refusal] * len(calls)
            raise
        outcomes: list[Outcome] = []
        for call in calls:
            before = outcomes[-1] if outcomes and isinstance(outcomes[-1], dict) else {}
            try:
                outcomes.append(model.answer(call.signature, call.inputs_after(before), also or {}))
            except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError) as error:
                if not (refusal := _refusal(error)).lacks_kernel:  # No other input would do better.
                    raise PreliteError(f"the source model cannot run: {refusal.reason}") from None
                outcomes.append(refusal)
            except (tf.errors.OpError, TypeError, ValueError) as error:
                outcomes.append(_refusal(error))
        return outcomes


def reached(graph: SavedGraph) -> set[str]:
    """The watched functions that have run since the model was loaded."""
    model = _load(graph)
    return {name for name, is_set in model.session.run(model.flags).items() if is_set}


def is_random(graph: SavedGraph) -> bool:
    return graph_edits.reseed(_meta_graph(graph).graph_def)


class _Model:
    def __init__(self, graph: SavedGraph) -> None:
        meta_graph = _meta_graph(graph)
        self._signatures = meta_graph.signature_def
        self._slowest: dict[str, float] = {}
        self.flags = graph_edits.watch(meta_graph.graph_def, graph.watched)
        random = np.random.default_rng(graph.seed)
        if graph.seed:
            graph_edits.reseed(meta_graph.graph_def)
        if graph.perturbation:
            graph_edits.perturb_constants(meta_graph.graph_def, graph.perturbation, random)
            graph_edits.perturb_sums(meta_graph.graph_def, graph.perturbation, random)
            graph_edits.perturb_roundings(meta_graph.graph_def, graph.perturbation, random)
        if graph.is_float64:
            widen(meta_graph.graph_def)
        self._has_loop = graph_edits.has_loop(meta_graph.graph_def)
        graph_edits.place_on_cpu(meta_graph.graph_def)
        self.session = _session(meta_graph.graph_def)
        folder = str(readable(graph.folder))
        assets = loader_impl.get_asset_tensors(folder, meta_graph)
        present = {node.name for node in meta_graph.graph_def.node}
        assets = {key: path for key, path in assets.items() if key.partition(":")[0] in present}
        if (saver := meta_graph.saver_def).restore_op_name:
            path = {saver.filename_tensor_name: f"{folder}/variables/variables"}
            self.session.run(saver.restore_op_name, path)
        self.session.run(_initializers(meta_graph), assets)
        if graph.perturbation:
            self._perturb_variables(graph.perturbation, random)

    def answer(self, name: str, inputs: Mapping[str, Any], also: Mapping[str, str]) -> Outcome:
        signature, start = self._signatures[name], time.perf_counter()
        slowest = self._slowest.get(name)
        seconds = max(_LEAST_SECONDS, _PATIENCE * slowest) if slowest else _FIRST_CALL_SECONDS
        results = self.session.run(
            {**{key: output.name for key, output in signature.outputs.items()}, **also},
            {signature.inputs[key].name: value for key, value in inputs.items()},
            tf.compat.v1.RunOptions(timeout_in_ms=int(1e3 * seconds) if self._has_loop else 0),
        )
        self._slowest[name] = max(slowest or 0, time.perf_counter() - start)
        return {key: _array(value) for key, value in results.items()}

    def _perturb_variables(self, share: float, random: np.random.Generator) -> None:
        with (graph := self.session.graph).as_default():
            ops = graph.get_operations()
            handles = [op.outputs[0] for op in ops if op.type in ("VarHandleOp", "VariableV2")]
            handles = [each for each in handles if each.op.get_attr("dtype") == tf.float32]
            is_set = self.session.run([_variable_op("test", each) for each in handles])
            handles = [each for each, has_value in zip(handles, is_set, strict=True) if has_value]
            values = self.session.run([_variable_op("read", each) for each in handles])
            moved = (graph_edits.perturbed(value, share, random) for value in values)
            writes = zip(handles, moved, strict=True)
            self.session.run([_variable_op("write", *pair) for pair in writes])


_load = functools.lru_cache(maxsize=1)(_Model)


def _variable_op(role: str, handle: Any, value: Any = None) -> Any:
    ops, is_resource = tf.raw_ops, handle.dtype == tf.resource
    if role == "test" and is_resource:
        return ops.VarIsInitializedOp(resource=handle)
    if role == "test":
        return ops.IsVariableInitialized(ref=handle)
    if role == "read":
        return ops.ReadVariableOp(resource=handle, dtype=tf.float32) if is_resource else handle
    if is_resource:
        return ops.AssignVariableOp(resource=handle, value=value)
    return ops.Assign(ref=handle, value=value)


def _meta_graph(graph: SavedGraph) -> Any:
    loader = loader_impl.SavedModelLoader(str(readable(graph.folder)))
    meta_graph = loader.get_meta_graph_def_from_tags(graph.tags)
    signatures, saver = meta_graph.signature_def, meta_graph.saver_def
    roots = [saver.restore_op_name, saver.filename_tensor_name, *_initializers(meta_graph)]
    for name in graph.signatures or signatures:
        ports = (*signatures[name].inputs.values(), *signatures[name].outputs.values())
        roots += [port.name for port in ports]
    graph_edits.keep_needed(meta_graph.graph_def, roots)
    return meta_graph


def _initializers(meta_graph: Any) -> list[str]:
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return [each.name for each in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
    collections = meta_graph.collection_def
    first = next((key for key in _INITIALIZERS if key in collections), None)
    return list(collections[first].node_list.value) if first else []


def _session(graph_def: Any) -> Any:
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    rewrites = config.graph_options.rewrite_options
    rewrites.min_graph_nodes = -1  # Select twins in small graphs too.
    for name in _REWRITES_OFF:
        setattr(rewrites, name, rewrites.OFF)
    if graph_edits.divides_in_float64(graph_def):
        # Folding makes n / 49 a product with 1 / 49, which is less than 1 at n = 49.
        rewrites.constant_folding = rewrites.OFF
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return tf.compat.v1.Session(graph=graph, config=config)


def _array(value: Any) -> Any:
    return np.asarray(value, object if isinstance(value, bytes) else None)


def _refusal(error: Exception) -> Refusal:
    text = str(error)
    if isinstance(error, tf.errors.DeadlineExceededError):
        return Refusal("a loop does not end", lacks_kernel=False, is_timeout=True)
    if match := _LACKS_KERNEL.search(text):
        needs_onednn = "HWC" in match[0] or "grouped" in match[0]
        return Refusal(match[0].strip(), lacks_kernel=True, needs_onednn=needs_onednn)
    # The cause comes just before the node's name, after a Python stack from the model's author.
    lines = [line.strip() for line in text.partition("[[{{")[0].splitlines() if line.strip()]
    reason = lines[-1][:300] if lines else type(error).__name__
    remedy = "upgrade TensorFlow" if "is not supported by this build" in reason else ""
    return Refusal(reason, lacks_kernel=False, remedy=remedy)
