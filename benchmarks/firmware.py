"""`make firmware MICRO=DIR`: the manual's snippets, built with Micro's source and run."""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks.record import DOCS
from fixtures.oracle import normal
from fixtures.shell import run_script
from fixtures.streams import network

_COMPILER = os.environ.get("CXX", "g++")
_DOWNLOADS = "tensorflow/lite/micro/tools/make/downloads"
_HEADERS = ("flatbuffers/include", "gemmlowp", "ruy")
_NOT_NEEDED = re.compile(r"test|fake|mock|kernel_runner|/array\.cc|experimental")
_LIMIT = 0.05
"""Of the largest error, as a share of the outputs' range."""
_MAIN = """
#include <algorithm>
#include <cmath>
#include <cstdio>

int main() {
  auto* interpreter = StartModel();
  if (!interpreter) return 1;
  for (int call = 0;; ++call) {
    TfLiteTensor* x = interpreter->input(g_model_input_x_index);
    for (size_t at = 0; at < x->bytes; ++at) {
      float value;
      if (std::scanf("%f", &value) != 1) return 0;
      float stored = std::round(value / g_model_input_x_scale) + g_model_input_x_zero_point;
      x->data.int8[at] = std::clamp(stored, -128.f, 127.f);
    }
    if (INVOKE != kTfLiteOk) return 2;
    TfLiteTensor* y = interpreter->output(g_model_output_output_0_index);
    for (size_t at = 0; at < y->bytes; ++at) {
      int steps = y->data.int8[at] - g_model_output_output_0_zero_point;
      std::printf("%g\\n", steps * g_model_output_output_0_scale);
    }
  }
}
"""


def main(micro: Path) -> None:
    includes = [micro, *(micro / _DOWNLOADS / each for each in _HEADERS)]
    if missing := [str(each) for each in includes if not each.is_dir()]:
        sys.exit(f"{missing[0]} is missing; see docs/firmware.md")
    flags = [
        "-std=c++17",
        "-DTF_LITE_STATIC_MEMORY",
        "-DTF_LITE_DISABLE_X86_NEON",
        "-fno-exceptions",
    ]
    flags += [f"-isystem{each}" for each in includes]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        _build_library(micro, flags)
        snippets = re.findall(
            r"(?s)```cpp title=(\S+)\n(.*?)```", (DOCS / "firmware.md").read_text()
        )
        for name, text in snippets:
            Path(name).write_text(text)
        errors = [_error(*case, flags) for case in _cases()]
    sys.exit(max(errors) > _LIMIT)


def _build_library(micro: Path, flags: list[str]) -> None:
    root = micro / "tensorflow/lite/micro"
    parts = ("", "arena_allocator", "kernels", "memory_planner", "tflite_bridge")
    sources = [path for part in parts for path in (root / part).glob("*.cc")]
    sources += [path for path in (micro / "tensorflow").rglob("*.cc") if root not in path.parents]
    wanted = [path for path in sources if not _NOT_NEEDED.search(str(path.relative_to(micro)))]

    # Reading the schema takes most of each file's time, so it is compiled once.
    Path("schema.h").write_text('#include "tensorflow/lite/schema/schema_generated.h"\n')
    subprocess.run([_COMPILER, *flags, "-xc++-header", "schema.h", "-oschema.h.gch"], check=True)

    def compile_one(number: int, source: Path) -> str:
        command = [_COMPILER, *flags, "-include", "schema.h", "-c", source, "-o", f"{number}.o"]
        subprocess.run(command, check=True)
        return f"{number}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, range(len(wanted)), wanted))
    subprocess.run(["ar", "rcs", "micro.a", *objects], check=True)


def _cases() -> list[tuple[str, keras.Model, str]]:
    x = keras.Input(batch_shape=(1, 12, 3), name="x")
    keras.utils.set_random_seed(0)
    stateful = keras.Model(x, layers.Dense(2)(layers.GRU(6, stateful=True)(x)))
    causal = layers.Conv1D(4, 3, padding="causal"), layers.LSTM(5, return_sequences=True)
    stream = network((12, 3), *causal, layers.Dense(2))
    return [
        ("plain", network((12, 3), layers.Conv1D(4, 3), layers.LSTM(5), layers.Dense(2)), ""),
        ("stateful", stateful, ""),
        ("stream, with ports", stream, "--streaming"),
        ("stream, with variables", stream, "--streaming --state variables"),
    ]


def _error(label: str, model: keras.Model, options: str, flags: list[str]) -> float:
    model.export("model", verbose=False, input_signature=[tf.TensorSpec((1, 12, 3), name="x")])
    np.savez("data.npz", x=(samples := normal(100, 12, 3)))
    target = "--runtime micro --quantize int8 --calibration data.npz --quantize-io"
    run_script(f"prelite convert model -o model.cc {target} --strip {options}")
    has_ports = options == "--streaming"
    invoke = "Step(interpreter, call == 0)" if has_ports else "interpreter->Invoke()"
    head = '#include "start.h"\n' + '#include "step.h"\n' * has_ports
    Path("main.cc").write_text(head + _MAIN.replace("INVOKE", invoke))
    sources = ["main.cc", "model.cc", "micro.a"]
    subprocess.run([_COMPILER, *flags, "-Wall", "-Werror", *sources, "-o", "main"], check=True)
    calls = samples[: 1 if options else 8, None]
    given = " ".join(map(str, calls.ravel()))
    got = np.float32(subprocess.check_output(["./main"], input=given, text=True).split())
    want = np.ravel([model(each) for each in calls])
    error = float(np.abs(got - want).max() / np.ptp(want))
    print(f"{label}: off by {error:.1%} of the outputs' range at most (limit {_LIMIT:.0%})")
    return error


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
