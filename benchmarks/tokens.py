"""The time and the memory of a token, in a language model whose cache prelite derived."""

import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import prelite
from benchmarks import stock
from benchmarks.measure import Figure, in_new_process

_POSITION, _TIMED = 128, 4
"""The last tokens up to this position are timed. The cache has another size for each."""
_TOKENS = np.random.default_rng(0).integers(50257, size=(1, _POSITION), dtype=np.int32)
_PEERS = {
    "stock's hand-written step": 0.5,
    "stock's file of all positions": 0.2,
    "ONNX Runtime's step": None,
    "reading the weights once": 2.5,
}

Timer = Callable[[], tuple[float, np.ndarray]]
"""A function that returns the seconds that a token takes, and the logits for the last one."""


def measure(folder: Path, rounds: int) -> list[Figure]:
    whole, step, window, onnx = in_new_process(_export, folder)
    ours = folder / "stream.tflite"
    ours.write_bytes(prelite.convert(whole, streaming=True, quantize="dynamic").content)
    return _figures(ours, step, window, onnx, rounds)


def _figures(ours: Path, step: Path, window: Path, onnx: Path, rounds: int) -> list[Figure]:
    timers = _stream(ours), _stock_step(step), _stock_window(window), _onnx_step(onnx)
    weights = np.frombuffer(ours.read_bytes(), np.uint64, ours.stat().st_size // 8)
    runs = [[*(each() for each in timers), _timed(weights.max)] for _ in range(rounds)]
    for _, logits in runs[0][1:-1]:  # All the files have to be of the same model.
        assert np.corrcoef(logits.ravel(), runs[0][0][1].ravel())[0, 1] > 0.99
    token, *peers = 1e3 * np.min([[seconds for seconds, _ in each] for each in runs], 0)
    figures = [
        Figure(f"a token, against {label}", "ms", token, peer, target, headline=True)
        for (label, target), peer in zip(_PEERS.items(), peers, strict=True)
    ]
    label, memory = "memory beside the cache, against the file", in_new_process(_memory, ours)
    return [*figures, Figure(label, "MB", memory, weights.nbytes / 1e6, 1.3, headline=True)]


def _export(folder: Path) -> tuple[Path, Path, Path, Path]:
    from benchmarks import random_decoder

    step, window = folder / "step.tflite", folder / "window.tflite"
    step.write_bytes(stock.in_mode(random_decoder.export_step(folder / "step"), "dynamic"))
    window.write_bytes(
        stock.in_mode(random_decoder.export_whole(folder / "window", _POSITION), "dynamic")
    )
    whole = random_decoder.export_whole(folder / "whole", None)
    return whole, step, window, random_decoder.export_onnx_step(folder / "step.onnx")


def _runner(path: Path):
    return Interpreter(str(path), num_threads=1).get_signature_runner("serving_default")


def _timed(work: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    start = time.thread_time()
    result = work()
    return time.thread_time() - start, result


def _fastest(step: Callable[[int], np.ndarray]) -> tuple[float, np.ndarray]:
    runs = [_timed(lambda at=at: step(at)) for at in range(_POSITION - _TIMED, _POSITION)]
    return min(seconds for seconds, _ in runs), runs[-1][1]


def _start(runner) -> dict[str, np.ndarray]:
    details = runner.get_input_details().items()
    return {name: np.zeros(d["shape"], d["dtype"]) for name, d in details if name != "x"}


def _advance(runner, states: dict[str, np.ndarray], tokens: np.ndarray) -> np.ndarray:
    results = runner(x=tokens, **states)
    states.update({name: results[name] for name in states})
    return results["logits"]


def _stream(path: Path) -> Timer:
    runner = _runner(path)
    _advance(runner, prompted := _start(runner), _TOKENS[:, : _POSITION - _TIMED])

    def timer() -> tuple[float, np.ndarray]:
        states = dict(prompted)
        return _fastest(lambda at: _advance(runner, states, _TOKENS[:, at : at + 1]))

    return timer


def _stock_step(path: Path) -> Timer:
    runner = _runner(path)

    def step(at: int) -> np.ndarray:
        return runner(x=_TOKENS[:, at : at + 1], at=np.array(at, np.int32))["logits"]

    for at in range(_POSITION - _TIMED):
        step(at)
    return lambda: _fastest(step)


def _stock_window(path: Path) -> Timer:
    runner = _runner(path)
    return lambda: _timed(lambda: runner(x=_TOKENS)["logits"])


def _onnx_step(path: Path) -> Timer:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    ports = session.get_inputs()[2:]
    prompted = {p.name: np.zeros([*p.shape[:2], 0, p.shape[3]], np.float32) for p in ports}

    def step(caches: dict[str, np.ndarray], at: int) -> np.ndarray:
        inputs = {"x": _TOKENS[:, at : at + 1], "at": np.int32([at])}
        logits, *joined = session.run(None, inputs | caches)
        caches.update(zip(list(caches), joined, strict=True))
        return logits

    for at in range(_POSITION - _TIMED):
        step(prompted, at)

    def timer() -> tuple[float, np.ndarray]:
        caches = dict(prompted)
        return _fastest(lambda at: step(caches, at))

    return timer


def _memory(path: Path) -> float:
    """Return the most megabytes that generating takes beside the mapped file and the cache."""

    def private() -> float:
        return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    before, runner = private(), _runner(path)
    states, most = _start(runner), 0.0
    for part in np.split(_TOKENS, range(16, _POSITION), 1):
        _advance(runner, states, part)
        most = max(most, private() - before)
    return (most - sum(each.nbytes for each in states.values())) / 1e6
