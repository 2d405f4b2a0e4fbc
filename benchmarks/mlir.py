"""Reading and printing MLIR text, against TensorFlow's own parser and printer."""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import Figure, run_process
from prelite.formats.mlir.text import print_mlir, read_mlir

OPS = 10_000
CONSTANT_BYTES = 100_000_000
_TYPE = "tensor<?x8xf32>"


def chain(count: int) -> str:
    """A graph as TensorFlow exports one. Every fourth op is a constant of its own."""
    lines = [f"func.func @main(%v0: {_TYPE}) -> {_TYPE} {{", "  %result = tf_executor.graph {"]
    for index in range(1, count + 1):
        last = f"%v{index - 1}"
        op = (
            f'"tf.Relu"({last}) {{device = ""}} : ({_TYPE}) -> {_TYPE}',
            f'"tf.Const"() <{{value = dense<{index}.0> : tensor<f32>}}> {{device = ""}}'
            " : () -> tensor<f32>",
            f'"tf.AddV2"(%v{index - 2}, {last}) {{device = "/device:CPU:0"}}'
            f" : ({_TYPE}, tensor<f32>) -> {_TYPE}",
            f'"tf.Identity"({last}) {{device = ""}} : ({_TYPE}) -> {_TYPE}',
        )[index % 4]
        awaited = f"(%c{index - 2})" if index % 4 == 3 else ""
        lines.append(f"    %v{index}, %c{index} = tf_executor.island{awaited} wraps {op}")
    lines += [f"    tf_executor.fetch %v{count} : {_TYPE}", "  }", f"  return %result : {_TYPE}"]
    return "\n".join([*lines, "}\n"])


def measure(folder: Path, rounds: int) -> list[Figure]:
    # Memory is measured first, because a child's peak memory starts at its parent's.
    memory = _memory(folder)
    import tensorflow as tf

    def ours(text: str) -> str:
        return print_mlir(read_mlir(text, "chain.mlir"))

    def peer(text: str) -> str:
        return tf.mlir.experimental.run_pass_pipeline(text, "")

    small, large = chain(OPS), chain(10 * OPS)
    if peer(ours(small)) != peer(small):
        raise RuntimeError("the graph changed on its way through prelite")
    runs = [(ours, small), (peer, small), (ours, large)]
    times = [[_seconds(*run) for run in runs] for _ in range(rounds)]
    our_time, peer_time, large_time = map(statistics.median, zip(*times, strict=True))
    return [
        Figure("10,000 ops", "s", our_time, peer_time, 3),
        Figure("100,000 ops, against our 10,000", "s", large_time, our_time, 12),
        memory,
    ]


def _seconds(run: Callable[[str], str], text: str) -> float:
    gc.collect()  # Otherwise this run would pay for the garbage of the one before.
    start = time.process_time()
    run(text)
    return time.process_time() - start


def _memory(folder: Path) -> Figure:
    source, output = folder / "constant.mlir", folder / "out.mlir"
    type = f"tensor<{CONSTANT_BYTES // 8}xf32>"
    with source.open("w") as stream:
        stream.write(f'func.func @main() -> {type} {{\n  %0 = "tf.Const"() <{{value = dense<"0x')
        stream.writelines("0000803F00000040" * 62_500 for _ in range(CONSTANT_BYTES // 10**6))
        stream.write(f'"> : {type}}}> : () -> {type}\n  return %0 : {type}\n}}\n')
    cost = run_process([Path(sys.executable).with_name("prelite-opt"), source, "-o", output])
    if output.stat().st_size < CONSTANT_BYTES:
        raise RuntimeError("the constant was not written back")
    size = source.stat().st_size / 1e6
    return Figure("peak memory, against the file's size", "MB", cost.megabytes, size, 4)
