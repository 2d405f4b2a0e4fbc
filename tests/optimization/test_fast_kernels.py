"""The rewrites for XNNPACK's kernels, on whole networks and on random programs and geometries."""

from collections import Counter

import numpy as np
import pytest

from fixtures import quantizing, small_files
from fixtures.tflite_examples import module_of
from prelite.driver.context import new_context
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite_passes.ir import Type
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.types import FLOAT32
from prelite_passes.optimization.optimize import Optimize

TO_FIRST, TO_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def file_of(shape, body):
    return write_tflite(module_of([Type(FLOAT32, shape)], body))


def optimized(before, *shapes, within=1e-5):
    """Returns the new file's ops and the rewrites, once it has given the old file's results."""
    Optimize().run(module := read_tflite(before), context := new_context())
    after = write_tflite(module)
    for shape in shapes:
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        wanted, found = (small_files.runner(each)(x0=x) for each in (before, after))
        assert found.keys() == wanted.keys()
        for name in wanted:
            np.testing.assert_allclose(found[name], wanted[name], within, within, strict=True)
    return list(opcodes.all_operators(read_tflite(after))), context.remarks.rewrites


def transposed_elements(nodes):
    return sum(np.prod(node.output.type.shape) for node in nodes if node.op == "tfl.transpose")


def channels_first_block(b, x):
    random = np.random.default_rng(0)

    def convolved(y):
        weights, bias = random.normal(size=(4, 1, 1, y.shape[1])), random.normal(size=4)
        y = b.op("tfl.conv_2d", b.transpose(y, TO_LAST), weights, bias, padding="VALID")
        return b.transpose(y, TO_FIRST)

    y = x + convolved(b.tanh(convolved(x)) * random.normal(size=(4, 1, 1)))
    y = b.concat([y * b.sigmoid(b.mean(y, [2, -1], keep=True)), x], 1)
    return [b.mean(convolved(b.pad(y, 2, 1, 0)), [2, 3])]


@pytest.mark.parametrize("mode", [None, "int8"])
def test_a_channels_first_network_keeps_only_the_transpose_of_its_input(mode):
    content = file_of((None, 4, 5, 6), channels_first_block)
    if mode:
        samples = small_files.samples_of(x0=np.random.default_rng(1).normal(size=(8, 1, 4, 5, 6)))
        content = quantizing.quantized(content, samples, mode)
    nodes, _ = optimized(content, (1, 4, 5, 6), (3, 4, 5, 6), within=0.1 if mode else 1e-5)
    assert Counter(node.op for node in nodes)["tfl.transpose"] == 1


def random_step(b, x, others, random):
    axis, kind = int(random.integers(4)), random.integers(12)
    size, alike = x.shape[axis], [each for each in others if each.shape == x.shape]
    if kind < 4:
        return b.transpose(x, [TO_FIRST, TO_LAST][kind % 2])
    steps = [
        lambda: b.tanh(x) - alike[random.integers(len(alike))],
        lambda: random.normal(size=x.shape[axis:]) - x,
        lambda: b.pad(x, axis, 1, 0, 0.5),
        lambda: b.concat([x, alike[0]], axis - 4),
        lambda: x * b.max(x, axis, keep=True),
        lambda: x[tuple(slice(size // 2, None) if n == axis else slice(9) for n in range(4))],
        lambda: b.split(x, 2, axis)[1] if size % 2 == 0 else b.slice(x, axis, size // 2, 1),
        lambda: b.op("tfl.softmax", x),
    ]
    return steps[kind - 4]()


def test_random_programs_keep_their_results_and_never_transpose_more():
    changed = 0
    for seed in range(25):

        def body(b, x, random=np.random.default_rng(seed)):  # noqa: B008
            values = [x]
            for _ in range(12):
                source = values[-1 if random.random() < 0.8 else random.integers(len(values))]
                values.append(random_step(b, source, values, random))
            return [values[-1], b.sum(values[-2], [1, int(random.choice([0, 2, 3]))]), values[6]]

        before = file_of((2, 3, 4, 5), body)
        nodes, rewrites = optimized(before, (2, 3, 4, 5))
        old = opcodes.all_operators(read_tflite(before))
        assert transposed_elements(nodes) <= transposed_elements(old), seed
        changed += "cancelled_transposes" in rewrites
    assert changed > 5


def group_norm(b, x, groups, axes=None):
    random, members = np.random.default_rng(0), x.shape[-1] // groups
    grouped = b.reshape(x, [*x.sizes[:-1], groups, members])
    axes = axes or [*range(1, x.rank - 1), -1]
    centred = grouped - (mean := b.mean(grouped, axes, keep=True))
    scale = b.op("tfl.rsqrt", b.mean(b.square(centred), axes, keep=True) + 1e-3)
    y = centred * (scale * random.normal(size=(groups, members))) + random.normal(size=(groups, 1))
    return [b.reshape(y, b.shape(x)), mean, b.sum(centred * centred, axes), centred]


@pytest.mark.parametrize(
    ("declared", "shapes", "groups"),
    [
        ((1, 4, 5, 6), [(1, 4, 5, 6)], 2),
        ((None, 4, 5, 6), [(3, 4, 5, 6)], 6),
        ((None, None, None, 6), [(2, 3, 7, 6), (1, 1, 1, 6)], 3),
        ((2, 17, 6), [(2, 17, 6)], 1),
    ],
)
def test_a_group_norm_reduces_its_channels_first(declared, shapes, groups):
    nodes, rewrites = optimized(file_of(declared, lambda b, x: group_norm(b, x, groups)), *shapes)
    assert rewrites["group_norm_by_channel"] == 1
    read = [node.inputs[0].type.shape for node in nodes if node.op in ("tfl.mean", "tfl.sum")]
    assert all(len(shape) == len(declared) or shape[1] == 1 for shape in read)


@pytest.mark.parametrize(
    "body",
    [
        lambda b, x: group_norm(b, x, 2, axes=[1, 4]),
        lambda b, x: [b.mean(b.reshape(x, [1, 5, 4, 2, 3]), [1, 2, 4]) + 1.0],
    ],
)
def test_other_reductions_of_a_reshaped_tensor_stay(body):
    _, rewrites = optimized(file_of((1, 4, 5, 6), body), (1, 4, 5, 6))
    assert "group_norm_by_channel" not in rewrites


def depthwise(random):
    rows = int(random.choice([1, 3, 6, 7]))
    columns = int(random.integers(25 // rows + 1, 25 // rows + 6))
    is_dilated = random.random() < 0.4
    options = {"padding": str(random.choice(["SAME", "VALID"]))}
    for axis in "hw":
        options[f"dilation_{axis}_factor" if is_dilated else f"stride_{axis}"] = int(
            random.integers(1, 4)
        )
    least = (3 * rows, 3 * columns) if options["padding"] == "VALID" else (1, 1)
    shape = 2, *(int(size + random.integers(6)) for size in least), 8
    operands = random.normal(size=(1, rows, columns, 8)), random.normal(size=8)
    is_open = is_dilated or options["padding"] == "VALID"
    declared = (None, None, None, 8) if is_open else shape
    return declared, shape, lambda b, x: [b.op("tfl.depthwise_conv_2d", x, *operands, **options)]


def transposed_sizes(random, sizes, window, strides, padding):
    spare = [int(random.integers(stride)) for stride in strides]
    sides = zip(sizes, window, strides, spare, strict=True)
    return [
        n * s - more if padding == "SAME" else (n - 1) * s + k + more for n, k, s, more in sides
    ]


def transposed(random):
    sizes, window = random.integers(1, 7, (2, 2)).tolist()
    stride, padding = int(random.integers(2, 5)), str(random.choice(["SAME", "VALID"]))
    made = transposed_sizes(random, sizes, window, [stride] * 2, padding)
    weights, bias = random.normal(size=(9, *window, 8)), random.normal(size=9)
    options = {"padding": padding, "stride_h": stride, "stride_w": stride}

    def body(b, x):
        return [b.op("tfl.transpose_conv", [x.size(0), *made, 9], weights, x, bias, **options)]

    return (None, *sizes, 8), (2, *sizes, 8), body


def volume(random):
    window, strides = random.integers(1, 4, (2, 3)).tolist()
    sizes, padding = random.integers(3, 7, 3).tolist(), str(random.choice(["SAME", "VALID"]))
    options = {f"stride_{axis}": stride for axis, stride in zip("dhw", strides, strict=True)}
    weights, (scale, bias) = random.normal(size=(*window, 16, 16)) / 4, random.normal(size=(2, 16))
    made, is_transposed = (
        transposed_sizes(random, sizes, window, strides, padding),
        random.random() < 0.5,
    )

    def body(b, x):
        op, operands = "tfl.conv_3d", (x, weights)
        if is_transposed:
            op, operands = "tfl.conv_3d_transpose", ([2, *made, 16], weights, x)
        return [b.relu(b.op(op, *operands, None, padding=padding, **options) * scale + bias)]

    return (2, *sizes, 16), (2, *sizes, 16), body


@pytest.mark.parametrize(
    ("draw", "rewrite"),
    [
        (depthwise, "depthwise_in_pieces"),
        (transposed, "transposed_convolution_by_pixels"),
        (volume, "conv3d_as_conv2d"),
    ],
)
def test_convolutions_of_random_geometries_keep_their_results(draw, rewrite):
    for seed in range(12):
        declared, shape, body = draw(np.random.default_rng(seed))
        _, rewrites = optimized(file_of(declared, body), shape, within=1e-4)
        assert rewrite in rewrites, seed
