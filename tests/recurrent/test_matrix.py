"""A seeded part of the matrix; `make matrix` runs it all."""

import random

import pytest

import prelite
from fixtures import matrix


def seeded_part():
    """For each flavour, a model that must fuse whole and one that needs a loop."""
    choose = random.Random(0).choice
    return [
        choose([(f, n) for f, n in matrix.models() if (f, matrix.CASES[n].loops) == (kind, loops)])
        for kind in matrix.FLAVOURS
        for loops in (False, True)
    ]


@pytest.mark.parametrize(("flavour", "name"), seeded_part())
def test_converts_matches_keras_and_fuses(flavour, name, tmp_path):
    model = matrix.Model(flavour, name)
    folder = model.save(tmp_path / "model")
    for batch_size in matrix.BATCH_SIZES:
        content = prelite.convert(folder, batch_size=batch_size, verify=False).content
        matrix.assert_right(content, model.calls(batch_size))
        if batch_size:
            matrix.assert_fused(content, model.case)


@pytest.mark.parametrize("flavour", [matrix.KERAS_3, matrix.KERAS_3_GPU])
def test_only_the_gpu_host_exports_cudnn(flavour, tmp_path):
    graph = (matrix.Model(flavour, "gru").save(tmp_path / "model") / "saved_model.pb").read_bytes()
    assert (b"CudnnRNNV3" in graph) == (flavour == matrix.KERAS_3_GPU)
