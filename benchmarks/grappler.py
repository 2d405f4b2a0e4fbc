"""The peer, one Grappler optimizer alone: `python -m benchmarks.grappler OPTIMIZER IN FETCH OUT`"""

import sys
from pathlib import Path

from tensorflow.core.protobuf import config_pb2, meta_graph_pb2
from tensorflow.python.grappler import tf_optimizer


def configuration(optimizer: str) -> config_pb2.ConfigProto:
    config = config_pb2.ConfigProto()
    options = config.graph_options.rewrite_options
    for field in options.DESCRIPTOR.fields:
        if field.enum_type and field.enum_type.name == "Toggle":
            setattr(options, field.name, options.ON if field.name == optimizer else options.OFF)
    options.disable_model_pruning = True
    options.memory_optimization = options.NO_MEM_OPT
    options.meta_optimizer_iterations = options.ONE
    options.min_graph_nodes = -1
    return config


def optimize(optimizer: str, content: bytes, fetch: str) -> bytes:
    meta_graph = meta_graph_pb2.MetaGraphDef()
    meta_graph.graph_def.ParseFromString(content)
    meta_graph.collection_def["train_op"].node_list.value.append(fetch)
    config = configuration(optimizer)
    return tf_optimizer.OptimizeGraph(config, meta_graph).SerializeToString()


def main(optimizer: str, source: str, fetch: str, target: str) -> None:
    Path(target).write_bytes(optimize(optimizer, Path(source).read_bytes(), fetch))


if __name__ == "__main__":
    main(*sys.argv[1:])
