"""Runs the examples in MediaPipe Tasks and in LiteRT.js, and prints a table of their errors.

The argument is the folder that has MediaPipe in `mediapipe`, and LiteRT.js in `node_modules`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import prelite
from benchmarks.apps.examples import LABELS, RATE, examples

HERE = Path(__file__).parent


def results_of(command, jobs, path, **environment):
    path.write_text(json.dumps(jobs, default=np.ndarray.tolist))
    with (log := path.with_suffix(".log")).open("w") as stream:
        done = subprocess.run(
            [*command, path],
            env=os.environ | environment,
            stdout=stream,
            stderr=stream,
            timeout=300,
        )
    if done.returncode:
        sys.exit(f"{command[0]} failed with status {done.returncode}; see {log}")
    return json.loads(path.with_suffix(".out").read_text())


def compared(example, result, scale=1, zero_point=0):
    """Return whether the result is right, and a text for the table."""
    if "error" in result:
        return False, f"refused: {' '.join(result['error'].split())[:200]}"
    if result.get("labels", LABELS) != LABELS:
        return False, f"labels {result['labels']}"
    scores = (np.array(result["scores"]) - zero_point) * scale
    error = abs(scores - np.ravel(example.expected)).max()
    return error <= example.tolerance, f"{error:.0e}"


def in_mediapipe(example, result, report):
    """Return whether MediaPipe's result is as expected, and a text for the table.

    prelite has to warn of the files that MediaPipe refuses, and of no others.
    """
    warnings = [each.message for each in report.remarks if each.message.startswith("MediaPipe")]
    is_right, text = compared(example, result)
    if example.refusal:
        is_named = any(example.refusal in each for each in warnings)
        return ("error" in result and is_named), "refused, as warned" if "error" in result else text
    return is_right and not warnings, "; ".join([text, *warnings])


def in_browser(example, result, report):
    scales = report.quantization.ports["serving_default"] if report.quantization else {}
    output = report.signatures["serving_default"].outputs[0]
    return compared(example, result, *scales.get(output, ()))


def main(folder):
    jobs, reports, cases = [], [], examples()
    for number, each in enumerate(cases):
        done = prelite.convert(each.model, labels=LABELS, **{"batch_size": 1} | each.flags)
        (file := folder / f"{number}.tflite").write_bytes(done.content)
        tensors = [
            {"dtype": t.dtype.name, "shape": t.shape, "data": t.ravel()} for t in each.tensors
        ]
        job = {"task": each.task, "input": each.given, "rate": RATE, "tensors": tensors}
        jobs.append({"file": str(file), **job})
        reports.append(done.report)
    command = ["unshare", "-n", "-r", sys.executable, HERE / "in_mediapipe.py"]
    site = str(folder / "mediapipe")
    tasks = results_of(command, jobs, folder / "mediapipe.json", PYTHONPATH=site)
    shown = [job for job, each in zip(jobs, cases, strict=True) if each.in_browser]
    pages = iter(results_of(["node", HERE / "in_litert.mjs", folder], shown, folder / "node.json"))
    print("| file | task | largest error in MediaPipe | in LiteRT.js |\n|---|---|---|---|")
    failures = 0
    for each, result, report in zip(cases, tasks, reports, strict=True):
        cells = [in_mediapipe(each, result, report)]
        cells.append(
            in_browser(each, next(pages), report) if each.in_browser else (True, "not run")
        )
        failures += sum(not is_right for is_right, _ in cells)
        texts = (text if is_right else f"FAILED: {text}" for is_right, text in cells)
        print(f"| {each.name} | {each.task} | {' | '.join(texts)} |")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute()))
