import os
import shutil
import subprocess
import sys

import platformdirs
import pytest

from fixtures import graphs as g

SCRIPT = """
import sys
from prelite.cli.opt import main
from prelite.workers.tensorflow import TENSORFLOW
assert main(sys.argv[1:]) == 0
assert "tensorflow" not in sys.modules
print("worker" if TENSORFLOW.pid else "alone", file=sys.stderr)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache with XDG_CACHE_HOME")
def test_only_a_damaged_cache_starts_the_worker(tmp_path):
    (source := tmp_path / "in.pb").write_bytes(g.chain_of_calls(3).SerializeToString())
    outputs = []

    def run():
        # A new hash seed each time, to show that no set's order reaches the output.
        settings = {"XDG_CACHE_HOME": str(tmp_path), "PYTHONHASHSEED": str(len(outputs))}
        command = [sys.executable, "-c", SCRIPT, source, "-p", "select-implementation,trim-library"]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, check=True)
        outputs.append(done.stdout)
        return done.stderr.decode().strip()

    # Building the graph has filled the user's cache; a copy of it saves one start of TensorFlow.
    folder = shutil.copytree(platformdirs.user_cache_path("prelite"), tmp_path / "prelite")
    assert run() == "alone"
    for cache in folder.glob("*.zip"):
        content = bytearray(cache.read_bytes())
        content[len(content) // 2] ^= 0xFF
        cache.write_bytes(content)
    assert [run(), run()] == ["worker", "alone"]
    assert len(set(outputs)) == 1
    assert b"ScaleCpu" in outputs[0]
