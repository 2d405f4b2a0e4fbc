"""A trained classifier of sentences and a speech recognizer, in `dynamic` and `int4`."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import prelite
from benchmarks.measure import in_new_process

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SPEECH = "openai/whisper-tiny"
_TOKENS, _LEAST_AGREEMENT = 24, 0.95
_LARGEST_SHARES = {"dynamic": 0.35, "int4": 0.2}
_SUBJECTS = ("The film", "Her second novel", "Dinner at the harbour", "Our trip last spring")
_VERDICTS = (
    "was a delight from start to finish.",
    "dragged on and went nowhere.",
    "is not perfect, but it has real charm.",
    "left us cold, despite all the praise.",
    "could hardly have been better.",
    "was neither good nor memorable.",
)
_UNSEEN_SUBJECTS = (
    *("This camera", "The hotel near the station", "His latest album", "The museum's new wing"),
    *("What the chef calls a tasting menu", "The sequel", "My phone's update", "The lecture"),
)
_UNSEEN_VERDICTS = (
    "exceeded every hope I had.",
    "is a waste of time and money.",
    "starts badly and only slowly wins you over.",
    "looks splendid but has nothing to say.",
    "is fine, I suppose.",
    "is about what you would expect.",
    "is not as bad as people claim.",
    "made me laugh, though not on purpose.",
    "has its flaws, and so do we all.",
    "will divide opinion for years.",
    "costs twice as much as it did last year.",
    "never quite lives up to its promise.",
    "is quiet, odd and strangely moving.",
    "should have come with a warning.",
    "does the job and little more.",
    "was the talk of the town in March.",
    "is too long by half, yet I would not cut a thing.",
    "kept me awake all night.",
    "is hard to love and harder to forget.",
    "gets the small things right.",
)
"""Many of these are mixed or neutral, as a decision near the boundary is the first to change."""

Inputs = dict[str, np.ndarray]


def _tokens(subjects: tuple[str, ...], verdicts: tuple[str, ...]) -> Inputs:
    from transformers import AutoTokenizer

    sentences = [f"{subject} {verdict}" for subject in subjects for verdict in verdicts]
    tokens = AutoTokenizer.from_pretrained(SENTIMENT)(
        sentences, padding="max_length", max_length=_TOKENS, truncation=True
    )
    return {name: np.int32(tokens[name]) for name in ("input_ids", "attention_mask")}


def _export_sentiment(folder: Path) -> tuple[Inputs, Inputs]:
    """Returns samples for the conversion, and others on which to judge its decisions."""
    import tensorflow as tf
    from transformers import TFAutoModelForSequenceClassification

    model = TFAutoModelForSequenceClassification.from_pretrained(SENTIMENT)
    spec = tf.TensorSpec((1, _TOKENS), tf.int32)

    @tf.function(input_signature=[spec, spec])
    def serve(input_ids, attention_mask):
        return {"logits": model(input_ids=input_ids, attention_mask=attention_mask).logits}

    tf.saved_model.save(model, folder, signatures=serve)
    return _tokens(_SUBJECTS, _VERDICTS), _tokens(_UNSEEN_SUBJECTS, _UNSEEN_VERDICTS)


def _export_speech(folder: Path) -> tuple[Inputs, None]:
    import tensorflow as tf
    from transformers import TFWhisperForConditionalGeneration, WhisperFeatureExtractor

    model = TFWhisperForConditionalGeneration.from_pretrained(SPEECH)

    @tf.function(input_signature=[tf.TensorSpec((1, 80, 3000))])
    def serve(features):
        return {"tokens": model.generate(features, max_new_tokens=_TOKENS)}

    tf.saved_model.save(model, folder, signatures=serve)
    seconds = np.arange(32000) / 16000
    sounds = [0.1 * np.sin(2 * np.pi * pitch * seconds**2) for pitch in range(0, 600, 50)]
    found = WhisperFeatureExtractor.from_pretrained(SPEECH)(sounds, sampling_rate=16000)
    return {"features": np.float32(found["input_features"])}, None


def _decisions(content: bytes, inputs: Inputs) -> np.ndarray:
    runner = Interpreter(model_content=content).get_signature_runner("serving_default")
    calls = (dict(zip(inputs, rows, strict=True)) for rows in zip(*inputs.values(), strict=True))
    logits = [runner(**{k: row[None] for k, row in call.items()})["logits"] for call in calls]
    return np.concatenate(logits).argmax(1)


def _check(
    name: str, folder: str, mode: str, floats: bytes, inputs: Inputs, unseen: Inputs | None
) -> tuple[str, bool]:
    result = prelite.convert(folder, quantize=mode, inputs=inputs)
    status, share = result.report.verification.status, len(result.content) / len(floats)
    line = f"{name}, {mode}: {status}, {share:.3f} of float's size"
    holds = status == "passed" and share <= _LARGEST_SHARES[mode]
    if unseen:
        same = _decisions(result.content, unseen) == _decisions(floats, unseen)
        line += f", {same.sum()} of its {same.size} decisions"
        holds &= same.mean() >= _LEAST_AGREEMENT
    return line, holds


def checks() -> Iterator[tuple[str, bool]]:
    """Yield a line of figures for each file, and whether they meet their targets."""
    models = (
        (SENTIMENT, _export_sentiment, ("dynamic", "int4")),
        (SPEECH, _export_speech, ("dynamic",)),
    )
    for name, export, modes in models:
        with tempfile.TemporaryDirectory() as folder:
            samples = in_new_process(export, Path(folder))
            floats = prelite.convert(folder, verify=False).content
            yield from (_check(name, folder, mode, floats, *samples) for mode in modes)
