"""Whole files through `legalize`. Each rule's own forms are among its examples."""

import numpy as np
import pytest

from fixtures import small_files
from fixtures.random_high_ranks import random_file
from fixtures.tflite_examples import module_of
from prelite.common.calls import Call
from prelite.driver.context import new_context
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.runtimes import litert
from prelite_passes.ir import Type
from prelite_passes.ir.types import FLOAT32
from prelite_passes.targets.gpu import GPU
from prelite_passes.tflite.legalize import Legalize

SEEDS = range(60)


def legalized(content, runtime="gpu"):
    Legalize(runtime).run(module := read_tflite(content), new_context())
    return write_tflite(module)


def result_of(content, inputs):
    return small_files.runner(content, xnnpack=False)(**inputs)["y0"]


def test_random_programs_of_high_rank_go_wholly_to_the_gpu_and_keep_their_results():
    compared = 0
    for seed in SEEDS:
        before, inputs = random_file(seed)
        after = legalized(before)
        assert GPU.objection_to(read_tflite(after)) is None, seed
        found = result_of(after, inputs)
        if takes_every_rank(before):
            np.testing.assert_allclose(found, result_of(before, inputs), 1e-4, 1e-4, err_msg=seed)
            compared += 1
    assert compared >= 15


def takes_every_rank(content):
    """LiteRT's own kernels abort on some ops above rank 5."""
    return all(len(each.shape) <= 5 for each in small_files.parse(content).subgraphs[0].tensors)


@pytest.mark.parametrize("order", [(0, 1, 3, 2, 4, 5), (5, 3, 1, 4, 2, 0), (1, 0, 3, 2, 5, 4)])
def test_a_transpose_of_rank_six_is_numpys(order):
    x = np.arange(2 * 3 * 2 * 4 * 3 * 2, dtype=np.float32)
    shape = [2, 3, 2, 4, 3, 2]
    module = module_of(
        [Type(FLOAT32, x.shape)],
        lambda b, x: [b.reshape(b.transpose(b.reshape(x, shape), order), [-1])],
    )
    found = result_of(legalized(write_tflite(module)), {"x0": x})
    np.testing.assert_array_equal(found, x.reshape(shape).transpose(order).ravel())


def test_an_output_that_is_an_input_gets_a_tensor_of_its_own():
    module = module_of([Type(FLOAT32, (2,))], lambda b, x: [x, b.tanh(x)])
    content, x = legalized(write_tflite(module)), np.array([0.5, -2], np.float32)
    assert GPU.objection_to(read_tflite(content)) is None
    (found,) = litert.jobs.run("compiled", content, [Call("serving_default", {"x0": x})])
    np.testing.assert_array_equal(found["y0"], x)


def test_an_open_batch_gets_its_stored_size_and_so_no_shape_is_computed():
    def body(b, x):
        resized = b.op("tfl.resize_bilinear", x, [4, 4], to=Type(FLOAT32, (None, 4, 4, 3)))
        return [b.reshape(resized[:, 0], [resized.size(0) * 4, 3])[1]]

    before = write_tflite(module_of([Type(FLOAT32, (None, 2, 2, 3))], body))
    after = legalized(before)
    assert GPU.objection_to(read_tflite(after)) is None
    inputs = {"x0": np.random.default_rng(0).normal(size=(1, 2, 2, 3)).astype(np.float32)}
    np.testing.assert_array_equal(result_of(after, inputs), result_of(before, inputs))


def test_a_runtime_that_takes_the_ops_keeps_the_file():
    content = next(each for each, _ in map(random_file, SEEDS) if takes_every_rank(each))
    assert legalized(content, "interpreter") == content != legalized(content)
