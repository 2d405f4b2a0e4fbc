"""The header, as a compiler reads it."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import prelite
from fixtures import small_files
from fixtures.modules import save
from fixtures.oracle import normal
from fixtures.shell import run_script
from fixtures.streams import network
from prelite.formats.tflite.c_source import Micro, c_files

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def constants(*names):
    prints = "".join(f'std::printf("%.9g ", double(g_m_{name}));' for name in names)
    Path("main.cc").write_text(f'#include <cstdio>\n#include "m.h"\nint main() {{ {prints} }}')
    flags = ["-std=c++17", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run(["g++", *flags, "main.cc", "m.cc", "-o", "main"], check=True)
    return [float(word) for word in subprocess.check_output(["./main"], text=True).split()]


def interpreter():
    content = bytes.fromhex("".join(re.findall(r"0x(\w\w),", Path("m.cc").read_text())))
    return Interpreter(model_content=content)


def test_a_stream_gets_its_indices_scales_and_wiring():
    network((None, 3), layers.Conv1D(4, 3), layers.LSTM(5, name="memory")).save("m.keras")
    np.savez("data.npz", x=normal(9, 8, 3))
    flags = "--batch-size 1 --runtime micro --streaming --quantize int8 --calibration data.npz"
    run_script(f"prelite convert m.keras -o m.cc {flags} --quantize-io")
    file = interpreter()
    inputs, outputs = file.get_input_details(), file.get_output_details()
    runner = file.get_signature_runner("serving_default")
    named = runner.get_input_details(), runner.get_output_details()
    for side, ports, by_name in zip(("input", "output"), (inputs, outputs), named, strict=True):
        for name, port in by_name.items():
            parts = (f"{side}_{name}_{part}" for part in ("index", "scale", "zero_point"))
            index, scale, zero = constants(*parts)
            assert ports[int(index)]["index"] == port["index"]
            assert (np.float32(scale), zero) == port["quantization"]
    states = named[0].keys() - {"x"}
    pairs = [f"state_{side}s[{n}]" for n in range(len(states)) for side in ("input", "output")]
    count, size, *places = map(int, constants("state_count", "state_size", *pairs))
    wired = {
        (inputs[given]["index"], outputs[returned]["index"])
        for given, returned in zip(places[::2], places[1::2], strict=True)
    }
    assert wired == {(named[0][name]["index"], named[1][name]["index"]) for name in states}
    assert (count, size) == (4, sum(named[0][name]["shape"].prod() for name in states))


def test_any_names_become_distinct_identifiers():
    names = ["a b", "a_b", "a-b", "温度", "湿度", '*/ "x"\n#error\\', "7__up"]
    spec = {"x": tf.TensorSpec([1])}
    model = save(Path("m"), serving_default=(lambda x: [x + n for n in range(1, 8)], spec))
    file = small_files.parse(prelite.convert(model, verify=False).content)
    for port in file.signatureDefs[0].outputs:
        port.name = names[int(port.name[-1:])].encode()
    for path, text in c_files(Path("m.cc"), small_files.serialize(file), None).items():
        path.write_bytes(text)
    identifiers = ["a_b_1", "a_b", "a_b_2", "port", "port_1", "x_error", "7_up"]
    assert constants(*(f"output_{each}_index" for each in identifiers)) == [*range(7)]
    assert constants("input_x_scale", "variable_count") == [0, 0]


def test_only_our_own_header_is_replaced():
    total = tf.Variable(tf.zeros([3]))
    save(
        Path("m"), total, serving_default=(lambda x: total.assign_add(x), {"x": tf.TensorSpec([3])})
    )
    Path("m.h").write_text("int mine();\n")
    assert b"m.h: error" in run_script("not prelite convert m -o m.cc 2>&1")
    assert Path("m.h").read_text() == "int mine();\n" and not Path("m.cc").exists()
    Path("m.h").write_bytes(b"\xef\xbb\xbf// Written by prelite.\r\n")
    run_script("prelite convert m -o m.cc")
    assert constants("variable_count") == [1]


@pytest.fixture
def small_file():
    graph = small_files.Graph()
    content = graph.finish(state=graph.dense(graph.input("state", (1, 3)), normal(3, 3)))
    Path("m.tflite").write_bytes(content)
    return content


_PRINTS_THE_FILE = """
#include <stdio.h>
#include "m.h"
#include "m.h"
static char arena[g_m_arena_size];
int main(void) {
  fwrite(g_m_data, 1, g_m_size, stdout);
  return (size_t)g_m_data % 16 || sizeof arena != 4096
      || g_m_state_inputs[0] || g_m_input_state_scale;
}
"""


@pytest.mark.parametrize("name", ["m.c", "m.h"])
def test_c_compiles_as_c_and_links_with_cpp(small_file, name):
    micro = Micro(4096, ["FULLY_CONNECTED"])
    for path, text in c_files(Path(name), small_file, micro, ["state"]).items():
        path.write_bytes(text)
    flags = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run(["gcc", "-std=c11", *flags, "-c", "m.c"], check=True)
    for compiler, main in ("gcc", "main.c"), ("g++", "main.cc"):
        Path(main).write_text(_PRINTS_THE_FILE)
        subprocess.run([compiler, *flags, main, "m.o", "-o", "main"], check=True)
        assert subprocess.check_output(["./main"]) == small_file


def test_no_command_puts_a_flatbuffer_under_the_name_of_c(small_file):
    for command in "prelite finish m.tflite", "prelite-opt m.tflite --emit tflite":
        assert b"only `prelite convert` writes C" in run_script(f"not {command} -o m.h 2>&1")
    assert not Path("m.h").exists()
    Path("m.c").write_text("int mine;\n")
    assert b"m.c: error" in run_script("not prelite convert m.tflite -o m.h 2>&1")
    run_script("prelite convert m.tflite -o other.h")
    assert all(Path(f"other.{end}").read_text().startswith("// Written") for end in "ch")
