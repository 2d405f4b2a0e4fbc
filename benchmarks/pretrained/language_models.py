"""Two language models, converted with `streaming=True` and no other code."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import prelite
from benchmarks.measure import in_new_process
from benchmarks.pretrained.decoders import GPT, LLAMA, export_gpt, export_llama

_ACTS_27_AND_28 = 44027001, 44028031
_PASSAGES, _TOKENS_OF_A_PASSAGE, _TOKENS_OF_A_PROMPT, _GREEDY_TOKENS = 4, 257, 16, 64
_TARGETS = {(GPT, "dynamic"): (1.03, 0.3), (GPT, "int4"): (1.15, 0.17)}
"""The largest perplexity and size, as multiples of the float file's."""


def _passages(name: str) -> np.ndarray:
    """Return passages of the World English Bible, which is in the public domain, as tokens."""
    import pythonbible
    from transformers import AutoTokenizer

    bible = pythonbible.get_bible(pythonbible.Version.WORLD_ENGLISH, "plain_text_readers")
    tokenizer = AutoTokenizer.from_pretrained(name)
    count = _PASSAGES * _TOKENS_OF_A_PASSAGE
    text = bible.get_scripture(*_ACTS_27_AND_28)
    tokens = tokenizer(text, truncation=True, max_length=count).input_ids
    return np.int32(tokens).reshape(_PASSAGES, -1)


def _greedy_in_tensorflow(folder: str, prompt: list[int]) -> list[int]:
    import tensorflow as tf

    model, tokens = tf.saved_model.load(folder), list(prompt)
    for _ in range(_GREEDY_TOKENS):
        logits = model.signatures["serving_default"](input_ids=np.int32([tokens]))["logits"]
        tokens.append(int(np.argmax(logits[0, -1])))
    return tokens[len(prompt) :]


class _Stream:
    def __init__(self, content: bytes) -> None:
        self._step = Interpreter(model_content=content).get_signature_runner("serving_default")
        details = self._step.get_input_details()
        del details["input_ids"]
        self._start = {name: np.zeros(d["shape"], d["dtype"]) for name, d in details.items()}

    def logits(self, chunks: Iterable[list[int]]) -> Iterator[np.ndarray]:
        states = self._start
        for chunk in chunks:
            states = self._step(input_ids=np.int32([chunk]), **states)
            yield states.pop("logits")[0]

    def greedy(self, prompt: list[int]) -> list[int]:
        chunks = [prompt]
        for logits in self.logits(chunks):
            chunks.append([int(logits[-1].argmax())])
            if len(chunks) > _GREEDY_TOKENS:
                break
        return [token for (token,) in chunks[1:]]

    def perplexity(self, passages: np.ndarray) -> float:
        """Return the perplexity, with each passage fed as a prompt and then token by token."""
        losses = []
        for tokens in passages.tolist():
            singles = ([each] for each in tokens[_TOKENS_OF_A_PROMPT:-1])
            rows = np.concatenate(list(self.logits([tokens[:_TOKENS_OF_A_PROMPT], *singles])))
            rows -= rows.max(1, keepdims=True)
            losses.append(np.log(np.exp(rows).sum(1)) - rows[np.arange(len(rows)), tokens[1:]])
        return float(np.exp(np.mean(losses)))


def _checks(name: str, folder: str) -> Iterator[tuple[str, bool]]:
    passages = _passages(name)
    prompt = passages[0, :_TOKENS_OF_A_PROMPT].tolist()
    wanted = in_new_process(_greedy_in_tensorflow, folder, prompt)
    for mode in None, "dynamic", "int4":
        result = prelite.convert(folder, streaming=True, quantize=mode)
        stream, verification = _Stream(result.content), result.report.verification
        perplexity, size = stream.perplexity(passages), len(result.content)
        line = f"{name}, {mode or 'float'}: {verification.status}, perplexity {perplexity:.2f}"
        if mode is None:
            floats = np.array([perplexity, size])
            same = np.equal(stream.greedy(prompt), wanted)
            line += f", {size / 1e6:.0f} MB, {same.sum()} of {same.size} greedy tokens the source's"
            holds = same.all()
        else:
            shares = (perplexity, size) / floats
            line += f" ({shares[0] - 1:+.1%}), {shares[1]:.3f} of float's size"
            line += f", KL divergence {verification.worst.kl_divergence:.2g} on random tokens"
            holds = (shares <= _TARGETS.get((name, mode), np.inf)).all()
        yield line, holds and verification.status == "passed"


def checks() -> Iterator[tuple[str, bool]]:
    """Yield a line of figures for each file, and whether they meet their targets."""
    for name, export in (GPT, export_gpt), (LLAMA, export_llama):
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(export, Path(folder))
            yield from _checks(name, folder)
