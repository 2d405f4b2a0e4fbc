"""The rewrites that leave out work, each run before and after in LiteRT."""

from collections import Counter

import numpy as np
import pytest

from fixtures import quantizing
from fixtures.small_files import read_ops, runner
from fixtures.tflite_examples import module_of
from prelite.driver.context import new_context
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite_passes.ir import Type
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.types import FLOAT32
from prelite_passes.optimization.optimize import Optimize
from prelite_passes.tflite.work import work_of

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def dense(b, x, units, activation="NONE", weights=None, keep=True):
    weights = weights or (normal(units, x.shape[-1]) / x.shape[-1] ** 0.5, normal(units))
    options = {"keep_num_dims": keep, "fused_activation_function": activation}
    return b.op("tfl.fully_connected", x, *weights, **options)


def conv(b, x, filters, size=1, stride=1, padding="SAME", activation="NONE"):
    weights = normal(filters, size, size, x.shape[-1]) / size / x.shape[-1] ** 0.5
    options = {"stride_h": stride, "stride_w": stride, "fused_activation_function": activation}
    return b.op("tfl.conv_2d", x, weights, normal(filters), padding=padding, **options)


def norm(b, x):
    centred = x - b.mean(x, -1, keep=True)
    gain = b.op("tfl.rsqrt", b.mean(b.square(centred), -1, keep=True) + 1e-3)
    return centred * (gain * (1 + normal(x.shape[-1]) / 8)) + normal(x.shape[-1]) / 4


def attention(b, x, mask=lambda scores: scores):
    def heads(order):
        return b.transpose(b.reshape(dense(b, x, 16), [*x.sizes[:2], 2, 8]), order)

    weights = b.op("tfl.softmax", mask((heads([0, 2, 1, 3]) @ heads([0, 2, 3, 1])) * 0.35))
    joined = b.transpose(weights @ heads([0, 2, 1, 3]), [0, 2, 1, 3])
    return dense(b, b.reshape(joined, [*joined.sizes[:2], 16]), x.shape[-1])


def block(b, x):
    x = x + attention(b, norm(b, x))
    return x + dense(b, b.op("tfl.gelu", dense(b, norm(b, x), 64)), x.shape[-1])


class Rewritten:
    """A file of one input, before and after. Making it compares their results."""

    def __init__(self, shape, body, quantize=None, within=2e-5, sizes=(1, 3, 40), **options):
        def results(b, x):
            found = body(b, x)
            return found if isinstance(found, list) else [found]

        self.before = write_tflite(module_of([Type(FLOAT32, shape)], results))
        shapes = dict.fromkeys(tuple(size or n for size in shape) for n in sizes)
        inputs = [normal(*each) for each in shapes]
        if quantize:
            self.before = quantizing.quantized(self.before, [{"x0": x} for x in inputs], quantize)
        module, context = read_tflite(self.before), new_context()
        work = sum(map(work_of, opcodes.all_operators(module)))
        Optimize(keep_integers=True, **options).run(module, context)
        self.share = sum(map(work_of, opcodes.all_operators(module))) / work
        self.after, self.rewrites = write_tflite(module), context.remarks.rewrites
        self.ops = Counter(op.kind for op in read_ops(self.after))
        for x in inputs:
            self.compare(x, within)

    def compare(self, x, within=2e-5):
        for xnnpack in False, True:
            wanted, found = (runner(each, xnnpack)(x0=x) for each in (self.before, self.after))
            for name, expected in wanted.items():
                limit = within * np.abs(np.nan_to_num(expected)).max(initial=0)
                np.testing.assert_allclose(found[name], expected, 0, limit, strict=True)


@pytest.mark.parametrize("shape", [(2, 40, 32), (None, 40, 32), (None, None, 32)])
@pytest.mark.parametrize("key", [0, -1, slice(-2, None), slice(None, 3)], ids=str)
def test_an_encoder_computes_only_the_queries_that_are_read(shape, key):
    found = Rewritten(shape, lambda b, x: block(b, x)[:, key])
    assert found.rewrites["unread_rows"] == 1
    assert None in shape[1:] or found.share < 0.3


@pytest.mark.parametrize("mode", ["dynamic", "int8"])
def test_rows_and_units_are_cut_from_quantized_layers(mode):
    def body(b, x):
        return b.gather(dense(b, dense(b, x, 64, "RELU"), 96)[:, 5:9], [7, 90, 2], 2)

    assert Rewritten((1, 40, 32), body, mode).share < 0.1


def test_a_slice_stays_behind_a_value_that_is_also_read_whole_or_at_other_rows():
    def body(b, x):
        y, z = dense(b, x, 64), dense(b, x, 64)
        return [y[:, 0], y, z[:, 0], z[:, 1], b.op("tfl.softmax", dense(b, x, 64))[..., :2]]

    assert not Rewritten((1, 40, 32), body).rewrites


@pytest.mark.parametrize(
    ("size", "window", "mode"), [(16, 3, None), (15, 2, None), (16, 3, "int8")]
)
def test_a_stride_of_pointwise_readers_moves_into_the_block_before(size, window, mode):
    def body(b, x):
        y = b.relu(x + conv(b, conv(b, x, 16, window, activation="RELU"), 16))
        return [conv(b, y, 8, stride=2), conv(b, y, 4, stride=2, padding="VALID")]

    assert Rewritten((1, size, size, 16), body, mode).share < 0.4


def random_step(b, x, random):
    axis, sizes = int(random.integers(x.rank)), list(x.shape)
    steps = [
        lambda: dense(b, x, sizes[-1], "RELU"),
        lambda: b.tanh(x) * x,
        lambda: x + normal(*(n if random.integers(2) else 1 for n in sizes[axis:])),
        lambda: x - b.mean(x, axis, keep=True),
        lambda: b.transpose(x, random.permutation(x.rank).tolist()),
        lambda: b.reshape(x, random.permutation(sizes).tolist()),
        lambda: b.op("tfl.softmax", x),
        lambda: b.op("tfl.batch_matmul", x, b.tanh(x), adj_x=axis == 0, adj_y=axis != 0),
        lambda: b.concat([x, b.sin(x)], axis),
        lambda: b.max(b.stack([x, b.cos(x)], axis), int(random.integers(x.rank + 1))),
        lambda: b.pad(x, axis, 1, 2),
        lambda: b.gather(x, random.integers(sizes[axis], size=sizes[axis]).tolist(), axis),
        lambda: x.along(axis, slice(None, None, -1)),
        lambda: x * 0.7,
    ]
    return steps[random.integers(len(steps))]()


def test_random_programs_keep_their_results_when_a_slice_moves_up():
    def body(b, x):
        for _ in range(5):
            x = random_step(b, x, random)
        keys = [slice(None), 0, -1, slice(1, 2), slice(None, None, 3)]
        return x[tuple(keys[at] for at in random.integers(len(keys), size=3))]

    random = np.random.default_rng(1)
    found = [Rewritten((12, 12, 16), body, within=1e-4) for _ in range(60)]
    assert sum("unread_rows" in each.rewrites for each in found) > 30


def test_shared_weights_are_not_cut_if_the_file_would_grow_too_much():
    weights = normal(1024, 64), normal(1024)

    def body(units):
        def both(b, x):
            shared = [b.expr(each) for each in weights]
            return [dense(b, x, 0, weights=shared), dense(b, -x, 0, weights=shared)[..., :units]]

        return both

    assert [len(Rewritten((1, 8, 64), body(n)).rewrites) for n in (100, 600)] == [1, 0]


def test_a_dense_layer_between_computed_shapes_keeps_its_rank():
    def body(b, x):
        rows = dense(b, b.reshape(x, [-1, 32]), 8, keep=False)
        return [b.reshape(rows, [*x.sizes[:2], 8])]

    assert Rewritten((None, None, 32), body).ops == {"FULLY_CONNECTED": 1}


def each_step(b, x, layer, axis=1, order=range(4)):
    return b.stack([layer(x.along(axis, step), step) for step in order], axis)


@pytest.mark.parametrize("batch", [1, 2, None])
def test_equal_steps_run_as_a_batch(batch):
    filters, weights = (normal(5, 3, 3, 3), normal(5)), (normal(6, 45), normal(6))
    spread = normal(3, 2, 2, 3) / 4

    def layer(x, _):
        b = x.emitter
        x = b.op("tfl.transpose_conv", b.shape(x), spread, x, padding="SAME")
        y = b.op("tfl.conv_2d", x, *filters, padding="VALID")[:, 1:, :3]
        y = dense(b, b.reshape(y, [y.size(0), 45]), 6, "RELU", weights, keep=False)
        return b.op("tfl.softmax", y - b.mean(y, 1, keep=True) * weights[1][None])

    def body(b, x):
        return each_step(b, each_step(b, x, lambda x, _: b.tanh(x)), layer)

    ops = Rewritten((batch, 4, 6, 6, 3), body, sizes=(1, 3)).ops
    assert (ops["TANH"], ops["CONV_2D"], ops["SOFTMAX"]) == (1, 1, 1)


def test_steps_that_differ_or_mix_samples_stay():
    offsets = normal(2, 8)

    def body(b, x):
        shared = [b.tanh(x[:, step]) for step in range(4)]
        return [
            each_step(b, x, lambda x, _: dense(b, x, 8)),
            each_step(b, x, lambda x, step: x * (2.0 + step)),
            each_step(b, x, lambda x, _: x - b.mean(x, 0, keep=True)),
            each_step(b, x, lambda x, _: x + offsets),
            each_step(b, x, lambda x, _: b.sin(x), order=(0, 2, 1, 3)),
            each_step(b, x, lambda x, _: b.sin(x), order=(0, 1, 2)),
            b.stack(shared),
            shared[2],
        ]

    assert not Rewritten((2, 4, 8), body).rewrites


@pytest.mark.parametrize("batch", [2, None])
def test_means_sums_and_pools_move_before_linear_layers(batch):
    def body(b, x):
        window = {"filter_height": 3, "filter_width": 3, "stride_h": 2, "stride_w": 2}
        pool = {"padding": "SAME", "fused_activation_function": "RELU", **window}
        return [
            b.mean(conv(b, x, 24), [1, 2]),
            b.sum(dense(b, x, 24), -2, keep=True),
            b.sum(dense(b, x, 24), [1, 2]),
            b.op("tfl.average_pool_2d", conv(b, x, 24), **pool),
            b.sum(b.reshape(conv(b, x, 24), [-1, 64, 24]), 1),
            b.mean(b.reshape(conv(b, x, 24), [-1, 24, 64]), 1),
            b.mean(conv(b, x, 24, activation="RELU"), [1, 2]),
            b.mean(conv(b, x, 24, size=3), [1, 2]),
            b.mean(dense(b, x, 24), [1, 3]),
        ]

    assert Rewritten((batch, 8, 8, 16), body, sizes=(1, 3)).rewrites == {"means_before_layers": 5}


def repeated(b, x):
    tiled = b.tile(b.reshape(x, [-1, 6, 1, 6, 16]), [1, 1, 3, 1, 1])
    return b.reshape(tiled, [-1, 18, 6, 16])


@pytest.mark.parametrize(("batch", "mode", "count"), [(None, None, 3), (1, "int8", 2)])
def test_pointwise_convolutions_move_before_upsampling(batch, mode, count):
    def body(b, x):
        def resized(kind, size):
            to = Type(FLOAT32, (batch, size, size, 16))
            return b.op(f"tfl.resize_{kind}", x, [size, size], half_pixel_centers=True, to=to)

        return [
            conv(b, resized("bilinear", 15), 8, activation="RELU"),
            conv(b, resized("nearest_neighbor", 15), 8, activation="RELU6"),
            conv(b, repeated(b, x), 12),
            conv(b, resized("bilinear", 5), 64),
            conv(b, resized("bilinear", 12), 8, size=3),
        ]

    found = Rewritten((batch, 6, 6, 16), body, mode, sizes=(1, 2))
    assert found.rewrites == {"pointwise_before_upsampling": count}


CAUSAL = np.tri(260, dtype=bool)
MASKS = {
    "causal": (lambda b, s: b.where(CAUSAL, s, -2e38), 2),
    "filled": (lambda b, s: b.where(~CAUSAL, -np.inf, s), 2),
    "added": (lambda b, s: s + np.where(CAUSAL, 0, -1e9), 2),
    "window": (lambda b, s: b.where(CAUSAL & ~np.tri(260, k=-20, dtype=bool), s, -1e9), 2),
    "an empty row": (lambda b, s: b.where(np.tri(260, k=-1, dtype=bool), s, -1e9), 1),
    "gaps": (lambda b, s: b.where(CAUSAL & (np.arange(260) % 2 == 0), s, -1e9), 1),
}


@pytest.mark.parametrize("name", MASKS)
def test_attention_with_a_constant_mask_skips_hidden_blocks(name):
    mask, blocks = MASKS[name]
    found = Rewritten((None, 260, 8), lambda b, x: attention(b, x, lambda s: mask(b, s)), sizes=[2])
    assert blocks == found.ops["SOFTMAX"] <= found.ops["MINIMUM"]


def test_blocks_that_will_be_quantized_add_their_mask():
    def body(b, x):
        return attention(b, x, lambda scores: MASKS["window"][0](b, scores))

    found = Rewritten((1, 260, 8), body, integers=True)
    assert (found.ops["SOFTMAX"], found.ops["MINIMUM"], found.ops["SELECT_V2"]) == (2, 0, 0)


@pytest.mark.parametrize("is_adjoint", [False, True])
def test_transposed_scores_come_from_swapped_operands(is_adjoint):
    def body(b, x):
        keys = b.tanh(x) if is_adjoint else b.transpose(b.tanh(x), [0, 1, 3, 2])
        scores = b.op("tfl.batch_matmul", b.transpose(x, [0, 2, 1, 3]), keys, adj_y=is_adjoint)
        return b.transpose(b.op("tfl.reshape", scores, [-1, 5, 5, 5]), [0, 1, 3, 2])

    found = Rewritten((None, 5, 5, 3), body).rewrites
    assert found == {"needless_reshapes": 1, "swapped_products": 1}


@pytest.mark.parametrize(("offset", "size", "count"), [(0.0, 6, 1), (1.0, 6, 0), (0.0, 3, 0)])
def test_a_batch_norm_over_rows_becomes_a_layer_norm(offset, size, count):
    def body(b, x):
        turned = b.transpose(b.reshape(x, [1, -1, size, 1]), [0, 2, 3, 1])
        mean = b.mean(turned, [0, 1, 2])
        variance = b.mean(b.op("tfl.squared_difference", turned, mean), [0, 1, 2])
        gain = b.full(b.shape(mean), 1.0, FLOAT32) * b.op("tfl.rsqrt", variance + 1e-3)
        y = turned * gain + (b.full(b.shape(mean), offset, FLOAT32) - mean * gain)
        return b.reshape(b.transpose(y, [0, 3, 1, 2]), b.shape(x))

    assert Rewritten((None, None, 6), body).rewrites["layer_norm_without_transposes"] == count


def test_a_padding_mask_hides_infinity_and_keeps_a_wholly_masked_row():
    def body(b, x):
        flags = b.broadcast_to(x[:, :1] > 0.0, [2, 32, 32]) & np.ones((32, 32), bool)
        return [b.op("tfl.softmax", b.where(flags, x, fill)) for fill in (-1e9, -3.0)]

    found, x = Rewritten((2, 32, 32), body), normal(2, 32, 32)
    assert found.ops["MINIMUM"] == 1
    x[0, 0], x[1, 0, :2], x[1, 5, 0], x[1, 6, 1] = -1, (-1, 1), np.inf, np.nan
    found.compare(x)


def test_scales_and_shifts_fold_into_the_layers_beside_them():
    found = Rewritten((2, 40, 32), block)
    assert (found.ops["MUL"], found.ops["ADD"]) == (2, 4)

    def body(b, x):
        y = conv(b, x / 127.5 - 1.0, 16, 3, padding="VALID", activation="RELU")
        y = y * (1 + normal(16) / 8) + normal(16)
        y = b.op("tfl.depthwise_conv_2d", y, normal(1, 2, 2, 16), normal(16), padding="VALID")
        return b.op("tfl.sub", normal(16), y * normal(16), fused_activation_function="RELU")

    assert set(Rewritten((1, 20, 20, 3), body).ops) == {"CONV_2D", "DEPTHWISE_CONV_2D"}


def test_quantized_weights_take_a_factor_in_their_scales():
    found = Rewritten((1, 40, 64), attention, "dynamic")
    assert not found.ops["MUL"]


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (lambda b, x: conv(b, x + 1.0, 8, 3), {}),
        (lambda b, x: conv(b, x - 1000.0, 8), {}),
        (lambda b, x: conv(b, x * np.geomspace(1, 100, 16), 8), {}),
        (lambda b, x: conv(b, x * normal(12, 16), 8), {}),
        (lambda b, x: conv(b, x, 8, activation="RELU") * -2.0, {}),
        (lambda b, x: [y := x * 2.0, conv(b, y, 8)], {}),
        (lambda b, x: conv(b, x * np.linspace(1, 2, 16), 8), {"integers": True}),
        (lambda b, x: conv(b, x * 1e-4, 8), {"runtime": "gpu"}),
    ],
)
def test_a_scale_stays_where_folding_would_be_wrong_or_noisy(body, options):
    assert not Rewritten((1, 12, 12, 16), body, **options).rewrites
