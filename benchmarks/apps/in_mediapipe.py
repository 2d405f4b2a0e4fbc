"""Runs the jobs of a JSON file in MediaPipe Tasks, and writes their results beside it.

MediaPipe says that it sends metrics, so this is started under `unshare -n`.
"""

import json
import socket
import sys
from pathlib import Path

import numpy as np


def scores_of(result):
    categories = sorted(result.classifications[0].categories, key=lambda each: each.index)
    return {
        "labels": [c.category_name for c in categories],
        "scores": [c.score for c in categories],
    }


def run(job):
    import mediapipe as mp
    from mediapipe.tasks.python import BaseOptions, audio, text, vision
    from mediapipe.tasks.python.components.containers import AudioData

    task, given = job["task"], job["input"]
    module = {"TextClassifier": text, "AudioClassifier": audio}.get(task, vision)
    options = getattr(module, f"{task}Options")(BaseOptions(model_asset_path=job["file"]))
    with getattr(module, task).create_from_options(options) as runner:
        if task == "TextClassifier":
            return scores_of(runner.classify(given))
        if task == "AudioClassifier":
            clip = AudioData.create_from_array(np.float32(given), job["rate"])
            return scores_of(runner.classify(clip)[0])
        picture = mp.Image(mp.ImageFormat.SRGB, np.uint8(given))
        if task == "ImageClassifier":
            return scores_of(runner.classify(picture))
        masks = [mask.numpy_view().squeeze() for mask in runner.segment(picture).confidence_masks]
        return {"labels": list(runner.labels), "scores": np.stack(masks, -1).ravel().tolist()}


def main(path):
    if any(name != "lo" for _, name in socket.if_nameindex()):
        sys.exit("MediaPipe must have no network: run this under unshare -n")
    results = []
    for job in json.loads(path.read_text()):
        try:
            results.append(run(job))
        except (RuntimeError, ValueError, NotImplementedError) as error:
            results.append({"error": str(error)})
    path.with_suffix(".out").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
