import os
import subprocess
import sys
import zipfile

import pytest

from fixtures import graphs as g

SCRIPT = """
import sys
from prelite.cli.opt import main
from prelite.worker import TENSORFLOW
assert main(sys.argv[1:]) == 0
assert "tensorflow" not in sys.modules
print("worker" if TENSORFLOW.pid else "alone", file=sys.stderr)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache with XDG_CACHE_HOME")
def test_only_a_missing_or_damaged_cache_starts_the_worker(tmp_path):
    (source := tmp_path / "in.pb").write_bytes(g.chain_of_calls(3).SerializeToString())
    outputs = []

    def run():
        # A new hash seed each time, to show that no set's order reaches the output.
        settings = {"XDG_CACHE_HOME": str(tmp_path), "PYTHONHASHSEED": str(len(outputs))}
        command = [sys.executable, "-c", SCRIPT, source, "-p", "select-implementation,trim-library"]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, check=True)
        outputs.append(done.stdout)
        return done.stderr.decode().strip()

    assert [run(), run()] == ["worker", "alone"]
    (cache,) = (tmp_path / "prelite").iterdir()
    content = bytearray(cache.read_bytes())
    content[len(content) // 2] ^= 0xFF
    cache.write_bytes(content)
    assert zipfile.ZipFile(cache).testzip()
    assert [run(), run()] == ["worker", "alone"]
    assert len(set(outputs)) == 1
    assert b"ScaleCpu" in outputs[0]
