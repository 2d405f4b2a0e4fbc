"""`make pretrained`: two trained models from Hugging Face, in `dynamic`."""

import os
import tempfile
from pathlib import Path

import numpy as np

import prelite
from benchmarks.measure import in_new_process

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SPEECH = "openai/whisper-tiny"
_TOKENS, _LARGEST_SHARE = 24, 0.35
_SUBJECTS = ("The film", "Her second novel", "Dinner at the harbour", "Our trip last spring")
_VERDICTS = (
    "was a delight from start to finish.",
    "dragged on and went nowhere.",
    "is not perfect, but it has real charm.",
    "left us cold, despite all the praise.",
    "could hardly have been better.",
    "was neither good nor memorable.",
)


def _export_sentiment(folder: Path) -> dict[str, np.ndarray]:
    import tensorflow as tf
    from transformers import AutoTokenizer, TFAutoModelForSequenceClassification

    model = TFAutoModelForSequenceClassification.from_pretrained(SENTIMENT)
    spec = tf.TensorSpec((1, _TOKENS), tf.int32)

    @tf.function(input_signature=[spec, spec])
    def serve(input_ids, attention_mask):
        return {"logits": model(input_ids=input_ids, attention_mask=attention_mask).logits}

    tf.saved_model.save(model, folder, signatures=serve)
    sentences = [f"{subject} {verdict}" for subject in _SUBJECTS for verdict in _VERDICTS]
    tokens = AutoTokenizer.from_pretrained(SENTIMENT)(
        sentences, padding="max_length", max_length=_TOKENS
    )
    return {name: np.int32(tokens[name]) for name in ("input_ids", "attention_mask")}


def _export_speech(folder: Path) -> dict[str, np.ndarray]:
    import tensorflow as tf
    from transformers import TFWhisperForConditionalGeneration, WhisperFeatureExtractor

    model = TFWhisperForConditionalGeneration.from_pretrained(SPEECH)

    @tf.function(input_signature=[tf.TensorSpec((1, 80, 3000))])
    def serve(features):
        return {"tokens": model.generate(features, max_new_tokens=_TOKENS)}

    tf.saved_model.save(model, folder, signatures=serve)
    seconds = np.arange(32000) / 16000
    sounds = [0.1 * np.sin(2 * np.pi * pitch * seconds**2) for pitch in (0, 100, 400)]
    found = WhisperFeatureExtractor.from_pretrained(SPEECH)(sounds, sampling_rate=16000)
    return {"features": np.float32(found["input_features"])}


def main() -> None:
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    for name, export in (SENTIMENT, _export_sentiment), (SPEECH, _export_speech):
        with tempfile.TemporaryDirectory() as folder:
            inputs = in_new_process(export, Path(folder))
            result = prelite.convert(folder, quantize="dynamic", inputs=inputs)
            share = len(result.content) / len(prelite.convert(folder, verify=False).content)
        status = result.report.verification.status
        print(f"{name}: {status}, {share:.3f} of float's size", flush=True)
        if status != "passed" or share > _LARGEST_SHARE:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
