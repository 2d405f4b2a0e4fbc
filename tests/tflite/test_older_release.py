"""`oldest_runtime`: older forms of ops, and the errors where there is none."""

import numpy as np
import pytest

import prelite
from fixtures import oracle, small_files, tflite_examples
from prelite.formats.tflite.writer import write_tflite
from prelite_passes.errors import UsageError
from prelite_passes.ir import Type
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.rewrite.rule import rules_of
from prelite_passes.tflite import older_forms

RULES = rules_of(older_forms)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_an_older_form_computes_the_same(rule):
    tflite_examples.check_rule(rule)


def file_of(body, *types):
    return write_tflite(tflite_examples.module_of(types, body))


def release_of(result):
    return tuple(map(int, result.report.deployment.min_runtime_version.split(".")[:2]))


@pytest.fixture(scope="module")
def layers():
    """Its channels differ in size, so that one scale for all of them is another file."""
    weights = oracle.normal(48, 32) * np.linspace(0.1, 0.3, 48, dtype=np.float32)[:, None]

    def body(b, x):
        y = b.op("tfl.fully_connected", x, weights, oracle.normal(48), keep_num_dims=True)
        y = b.op("tfl.dynamic_update_slice", y, y[:, :1], np.int32([0, 2, 0]))
        return [b.op("tfl.gelu", b.op("tfl.mirror_pad", y, [[0, 0], [1, 0], [0, 0]]))]

    return file_of(body, Type(FLOAT32, (1, 4, 32)))


@pytest.mark.parametrize(
    ("mode", "release", "scales", "lacking"),
    [
        (None, (2, 8), 0, {"GELU", "DYNAMIC_UPDATE_SLICE"}),
        ("dynamic", (2, 14), 1, set()),
        ("dynamic", (2, 17), 48, set()),
        ("int8", (2, 9), 1, set()),
        ("int8", (2, 10), 48, set()),
        ("int16x8", (2, 12), 48, {"GELU", "DYNAMIC_UPDATE_SLICE"}),
    ],
)
def test_only_what_the_release_lacks_is_given_up(layers, mode, release, scales, lacking):
    data = {"calibration": oracle.normal(40, 4, 32)} if mode in ("int8", "int16x8") else {}
    oldest = "{}.{}".format(*release)
    result = prelite.convert(layers, quantize=mode, oldest_runtime=oldest, verify=False, **data)
    assert release_of(result) <= release
    assert {"GELU", "DYNAMIC_UPDATE_SLICE"} - set(oracle.ops(result.content)) == lacking
    tensors = small_files.parse(result.content).subgraphs[0].tensors
    (stored,) = (each.quantization for each in tensors if list(each.shape) == [48, 32])
    assert (0 if stored is None or stored.scale is None else len(stored.scale)) == scales
    x = oracle.normal(40, 4, 32)[:1]
    found, wanted = (small_files.runner(each)(x0=x)["y0"] for each in (result.content, layers))
    assert small_files.rms(found - wanted) <= (0.04 if mode else 1e-6) * small_files.rms(wanted)


@pytest.mark.parametrize("seed", range(6))
def test_an_update_of_any_window_is_exact(seed):
    random = np.random.default_rng(seed)
    shape = tuple(map(int, random.integers(1, 5, rank := random.integers(1, 5))))
    window = tuple(int(random.integers(1, size + 1)) for size in shape)
    before = file_of(
        lambda b, *operands: [b.op("tfl.dynamic_update_slice", *operands)],
        *(Type(FLOAT32, shape), Type(FLOAT32, window), Type(INT32, (int(rank),))),
    )
    after = prelite.convert(before, oldest_runtime="2.8", verify=False).content
    assert "DYNAMIC_UPDATE_SLICE" not in oracle.ops(after)
    for starts in random.integers(-2, 6, (8, rank), np.int32):
        feeds = {"x0": oracle.normal(*shape), "x1": oracle.normal(*window, seed=1), "x2": starts}
        np.testing.assert_equal(*(small_files.runner(each)(**feeds) for each in (after, before)))


def test_an_op_with_no_older_form_is_named_with_its_layer_and_its_release():
    def body(b, x):
        y = b.op("tfl.bitwise_xor", x, x + 1)
        y.value.node.name = "hashing"
        return [y + 1]

    source = file_of(body, Type(INT32, (4,)))
    message = "TFLite 2.12 lacks BITWISE_XOR, which needs 2.13, in 'hashing'"
    with pytest.raises(prelite.PreliteError, match=message):
        prelite.convert(source, oldest_runtime="2.12")
    assert release_of(prelite.convert(source, oldest_runtime="2.13")) == (2, 13)


@pytest.mark.parametrize(("release", "is_float"), [((2, 21), True), ((2, 22), False)])
def test_an_op_whose_integer_kernel_came_later_stays_float(release, is_float):
    def body(b, x):
        y = b.op("tfl.fully_connected", x, oracle.normal(8, 8), None)
        return [b.op("tfl.tile", y, np.int32([1, 2]))]

    options = {"quantize": "int16x8", "calibration": oracle.normal(20, 8), "verify": False}
    oldest = "{}.{}".format(*release)
    result = prelite.convert(file_of(body, Type(FLOAT32, (1, 8))), oldest_runtime=oldest, **options)
    assert release_of(result) <= release and (release_of(result) == (2, 22)) != is_float
    assert result.report.quantization.float_ops == ({"TILE": 1} if is_float else {})


def test_a_mode_that_came_later_is_refused(layers):
    with pytest.raises(UsageError, match=r"TFLite 2\.20 has no kernels for int4"):
        prelite.convert(layers, quantize="int4", oldest_runtime="2.20")
