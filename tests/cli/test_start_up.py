"""What the commands leave unimported, and the lists that let them."""

import subprocess
import sys

import platformdirs
import pytest

from fixtures import graphs as g
from prelite.cli.opt.listing import pass_listing
from prelite_passes.registry import built_in_passes

SCRIPT = """
import atexit, sys
from prelite.cli.opt import main
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
sys.exit(main())
"""


@pytest.mark.parametrize("flag", ["--help", "--select-implementation"])
def test_neither_numpy_nor_another_pass_is_imported(flag, tmp_path):
    (source := tmp_path / "in.pb").write_bytes(g.chain_of_calls(3).SerializeToString())
    pass_listing()
    command = [sys.executable, "-c", SCRIPT, source, flag]
    modules = subprocess.run(command, capture_output=True, check=True).stderr.decode().split()
    assert not {"numpy", "prelite_passes.presets.for_tflite"}.intersection(modules)


def test_each_pass_is_listed_under_its_own_name():
    assert all(name == step.name for name, step in built_in_passes().items())


@pytest.mark.parametrize("content", ["{", "[]", '{"stamp": [], "rows": []}'])
def test_a_damaged_or_stale_listing_is_rebuilt(content, tmp_path, monkeypatch):
    expected = pass_listing()
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path)
    (tmp_path / "passes.json").write_text(content)
    assert [pass_listing(), pass_listing()] == [expected, expected]
