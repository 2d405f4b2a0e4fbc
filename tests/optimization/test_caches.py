"""The rewrites for a decoder's step with its own cache, each run before and after in LiteRT."""

from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from fixtures import quantizing
from fixtures.small_files import run
from fixtures.tflite_examples import module_of
from prelite.driver.context import new_context
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite_passes.ir import Tensor, Type
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.tfl.signatures import DEFAULT_KEY, set_signatures, signatures_of
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.optimization.optimize import Optimize
from prelite_passes.tflite.state_variables import hold_states

RANDOM = np.random.default_rng(0)
POSITION = ()
"""The shape of an input that is an integer, and differs from call to call."""


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def module_for(shapes, body):
    """A letter in a shape is an open size."""
    opened = (tuple(None if isinstance(n, str) else n for n in shape) for shape in shapes)
    return module_of([Type(FLOAT32 if shape else INT32, shape) for shape in opened], body)


def calls_for(shapes, **sizes):
    """The last position is past the end, where an update moves back."""
    return [
        {
            f"x{at}": normal(*(sizes.get(n, n) for n in shape)) if shape else np.array(step, "i4")
            for at, shape in enumerate(shapes)
        }
        for step in (0, 5, 1000)
    ]


def optimized(before, calls):
    """The new module and the rewrites' counts, after comparing the results of these calls."""
    module, context = read_tflite(before), new_context()
    Optimize(keep_integers=True).run(module, context)
    after = write_tflite(module)
    for xnnpack in False, True:
        wanted, found = (run(each, calls, xnnpack) for each in (before, after))
        for name, expected in wanted.items():
            np.testing.assert_allclose(found[name], expected, 1e-5, 2e-5, strict=True)
    return module, Counter(context.remarks.rewrites)


def checked(shapes, body, **sizes):
    return optimized(write_tflite(module_for(shapes, body)), calls_for(shapes, **sizes))


def copies(module, least):
    """By op, how many results have at least this many elements, where an open size counts as 64."""
    return Counter(
        node.op.removeprefix("tfl.")
        for node in opcodes.all_operators(module)
        for value in node.outputs
        if np.prod([size or 64 for size in value.type.shape or ()]) >= least
    )


def times(b, x, y, adj_x=False, adj_y=False):
    return b.op("tfl.batch_matmul", x, y, adj_x=adj_x, adj_y=adj_y)


def merged(b, x):
    return b.reshape(x, [x.size(0), 6, x.size(3), 16])


def widened(b, x):
    return b.broadcast_to(x[:, :, None], [x.size(0), 2, 3, x.size(2), 16])


def by_rows(b, x, rows):
    parts = b.split(x, 2, 1)
    return b.concat([parts[row] for row in rows], 1)


REPEATS = {
    "repeat": lambda b, x: merged(b, b.op("tfl.tile", b.expand(x, 2), [1, 1, 3, 1, 1])),
    "broadcast": lambda b, x: merged(b, widened(b, x)),
    "stack": lambda b, x: merged(b, b.stack([x] * 3, 2)),
    "ones": lambda b, x: merged(b, b.expand(x, 2) * np.ones((3, 1, 1), "f")),
    "scaled": lambda b, x: 1.0 - merged(b, widened(b, x)) * 0.25,
    "gather": lambda b, x: b.gather(x, [0, 0, 0, 1, 1, 1], 1),
    "split": lambda b, x: by_rows(b, x, [0, 0, 0, 1, 1, 1]),
    "tile": lambda b, x: b.op("tfl.tile", x, [1, 3, 1, 1]),
    "concat": lambda b, x: b.concat([x] * 3, 1),
    "gather in turns": lambda b, x: b.gather(x, [0, 1] * 3, 1),
}


def attend(b, q, k, v):
    return times(b, b.op("tfl.softmax", times(b, q, k, adj_y=True)), v)


@pytest.mark.parametrize(
    ("batch", "steps", "length"), [(1, 1, 64), (2, 5, 64), (1, 1, "s"), ("n", "t", "s")]
)
def test_shared_heads_are_not_copied_however_they_are_repeated(batch, steps, length):
    def body(b, q, k, v):
        return [attend(b, q, repeat(b, k), repeat(b, v)) for repeat in REPEATS.values()]

    shapes = [(batch, 6, steps, 16), *[(batch, 2, length, 16)] * 2]
    module, rewrites = checked(shapes, body, n=2, t=3, s=7)
    assert rewrites["grouped_queries"] >= 2 * (len(REPEATS) - 3 * (steps == "t"))
    assert steps == "t" or not copies(module, 6 * 64 * 16)


def test_a_cache_may_be_empty_and_its_batch_may_broadcast():
    def body(b, q, k):
        return [times(b, q, REPEATS["repeat"](b, k), adj_y=True)]

    before = write_tflite(module_for([("n", 6, "t", 16), ("m", 2, "s", 16)], body))
    module, rewrites = optimized(before, calls_for([(2, 6, 3, 16), (1, 2, 4, 16)]))
    assert rewrites["grouped_queries"] == 1
    empty = calls_for([(2, 6, 3, 16), (2, 2, 0, 16)])[:1]  # XNNPACK refuses it in either file.
    assert run(write_tflite(module), empty, xnnpack=False)["y0"].shape == (1, 2, 6, 3, 0)


def test_the_shared_operand_may_be_on_either_side_and_either_way_round():
    def body(b, q, k):
        results = []
        for name, is_left, adj_q, adj_k in product(("gather", "tile"), *[(False, True)] * 3):
            keys = REPEATS[name](b, k)
            keys = b.move_axis(keys, -1, -2) if adj_k == is_left else keys
            rows = b.move_axis(q, -1, -2) if adj_q != is_left else q
            operands = (keys, rows, adj_k, adj_q) if is_left else (rows, keys, adj_q, adj_k)
            results.append(times(b, *operands))
        return results

    assert checked([(2, 6, 2, 16), (2, 2, 64, 16)], body)[1]["grouped_queries"] == 16


def test_one_head_serves_all_queries_and_heads_may_be_merged_with_the_batch():
    def body(b, q, one, two):
        flat = b.reshape(widened(b, two), [12, 64, 16])
        return [
            times(b, q, one, adj_y=True),
            times(b, q, b.op("tfl.tile", one, [1, 6, 1, 1]), adj_y=True),
            times(b, b.reshape(q, [12, 1, 16]), flat, adj_y=True),
        ]

    shapes = [(2, 6, 1, 16), (2, 1, 64, 16), (2, 2, 64, 16)]
    assert checked(shapes, body)[1]["grouped_queries"] == 3


def test_heads_that_are_not_plain_copies_stay():
    def body(b, q, k, other):
        keys = [
            b.gather(k, [0, 0, 1, 0, 1, 1], 1),
            b.gather(k, [1, 1, 1, 0, 0, 0], 1),
            by_rows(b, k, [0, 0, 0, 0, 1, 1]),
            b.concat([k, other, k], 1),
            b.concat([k] * 3, 1) * normal(6, 1, 1),
            merged(b, b.expand(k, 2) * normal(3, 1, 1)),
            b.reshape(b.op("tfl.tile", k, [1, 1, 1, 3]), [1, 6, 64, 16]),
        ]
        longer = times(b, q[:, :2], b.op("tfl.tile", k, [1, 1, 3, 1]), adj_y=True)
        one_query = times(b, q[:, :1], REPEATS["tile"](b, k), adj_y=True)
        return [longer, one_query, *(times(b, q, each, adj_y=True) for each in keys)]

    assert not checked([(1, 6, 1, 16), *[(1, 2, 64, 16)] * 2], body)[1]["grouped_queries"]


def test_random_moves_before_a_product_keep_its_result():
    random = np.random.default_rng(1)

    def moved(b, x):
        axis, count = int(random.integers(x.rank)), int(random.integers(2, 4))
        tiled = [count if at == axis else 1 for at in range(x.rank)]
        sizes = list(x.shape)
        joined = [*sizes[:axis], -1, *sizes[axis + 2 :]]
        moves = [
            lambda: b.transpose(x, random.permutation(x.rank).tolist()),
            lambda: b.op("tfl.tile", x, tiled),
            lambda: b.gather(x, np.repeat(range(sizes[axis]), count).tolist(), axis),
            lambda: b.stack([x] * count, axis) if x.rank < 5 else x,
            lambda: b.reshape(x, joined) if x.rank > 3 else x,
            lambda: b.reshape(x, sizes[::-1]),
        ]
        return moves[random.integers(len(moves))]()

    def body(b, k, pool):
        results = []
        for _ in range(60):
            x = moved(b, moved(b, moved(b, k)))
            shape = [*x.shape[:-2], 2, x.shape[-2]]
            q = b.reshape(pool[: int(np.prod(shape))], shape)
            results.append(times(b, q, x))
        return results

    assert checked([(2, 3, 12, 10), (30_000,)], body)[1]["grouped_queries"] >= 10


def test_heads_in_integers_are_grouped_too():
    shapes = [(1, 6, 1, 16), *[(1, 2, 64, 16)] * 2]
    repeat, calls = REPEATS["gather"], calls_for(shapes)
    module = module_for(shapes, lambda b, q, k, v: [attend(b, q, repeat(b, k), repeat(b, v))])
    before = quantizing.quantized(write_tflite(module), calls, "int8")
    assert optimized(before, calls)[1]["grouped_queries"] == 2


@pytest.mark.parametrize("length", [128, "s"])
def test_a_product_reads_a_long_cache_as_it_lies(length):
    def body(b, q, k, many):
        shared = b.move_axis(k, -1, -2)
        return [
            times(b, q, b.move_axis(k, -1, -2)),
            times(b, times(b, q, k, adj_y=True), b.move_axis(k, -1, -2), adj_y=True),
            times(b, k, b.move_axis(q, -1, -2)),
            times(b, k, q, adj_y=True),
            times(b, shared, times(b, q, shared), adj_y=True),
            times(b, many, b.move_axis(k, -1, -2)),
        ]

    shapes = [(1, 2, 1, 16), (1, 2, length, 16), (1, 2, 40, 16)]
    rewrites = checked(shapes, body, s=9)[1]
    assert (rewrites["absorbed_transposes"], rewrites["columns_as_rows"]) == (2, 3)


def updated(b, cache, rows, start):
    return b.op("tfl.dynamic_update_slice", cache, rows, start)


def restacked(b, layers, axis):
    used = (b.sum(part, 1) for pair in layers for part in pair)
    return [b.stack([b.stack(pair, axis) for pair in layers], axis), *used]


def parts_of(cache, axis):
    before = (slice(None),) * axis
    pairs = [cache[(*before, layer)] for layer in range(2)]
    return [[pair[(*before, side)] for side in range(2)] for pair in pairs]


def with_rows(parts, rows, add):
    return [[add(parts[i][j], rows * (2.0 * i + j)) for j in range(2)] for i in range(2)]


@pytest.mark.parametrize(("axis", "grows"), [(1, False), (0, False), (0, True), (1, True)])
def test_a_stacked_cache_is_copied_once_on_its_way_in_and_once_on_its_way_out(axis, grows):
    def body(b, cache, rows, at):
        start = b.stack([0, at, 0, 0])

        def add(part, new):
            return b.concat([part, new], 1) if grows else updated(b, part, new, start)

        return restacked(b, with_rows(parts_of(cache, axis), rows, add), axis)

    shape = [3, "s" if grows else 64, 2, 8]
    shapes = [(*shape[:axis], 2, 2, *shape[axis:]), (3, 2, 2, 8), POSITION]
    module, _ = checked(shapes, body, s=5)
    adding = "concatenation" if grows else "dynamic_update_slice"
    assert copies(module, 3 * 64 * 2 * 8) == {"strided_slice": 4, adding: 5}


def test_a_stack_stays_unless_each_part_returns_to_its_place_with_the_same_update():
    def body(b, cache, other, rows, at):
        start, parts = b.stack([0, at, 0]), parts_of(cache, 0)

        def add(part, new):
            return updated(b, part, new, start)

        stacks = [with_rows(parts[::-1], rows, add)]
        stacks.append(with_rows([parts[0], parts_of(other, 0)[1]], rows, add))
        for last in (
            updated(b, parts[1][1], rows, b.stack([0, at + 1, 0])),
            add(parts[1][1], rows[:, :1]),
            add(parts[1][1] * 2.0, rows),
        ):
            stacks.append(with_rows(parts, rows, add))
            stacks[-1][1][1] = last
        across = b.stack([b.stack(pair, 0) for pair in with_rows(parts, rows, add)], 1)
        return [across, *(restacked(b, each, 0)[0] for each in stacks)]

    shapes = [*[(2, 2, 1, 64, 16)] * 2, (1, 2, 16), POSITION]
    assert not checked(shapes, body)[1]["updates_of_the_stack"]


@pytest.mark.parametrize(("shape", "count"), [((2, 3, 2, 64, 8), 2), ((2, 3, 1, 2, 64, 8), 0)])
def test_unpacking_twice_becomes_slices_of_a_rank_that_older_runtimes_take(shape, count):
    def body(b, x, kept):
        parts = [part for pair in b.unstack(x, 2) for part in b.unstack(pair, 3)]
        return [*map(b.tanh, parts), (pair := kept[0]), b.tanh(pair[1])]

    assert checked([shape, shape], body)[1]["parts_in_one_slice"] == count


def test_a_part_is_not_cut_out_for_its_length_alone():
    def body(b, x):
        return [b.shape(x[0]), b.shape(kept := x[1]), kept, b.shape(x[:, 1:])]

    assert checked([(2, "s", 64)], body, s=3)[1]["shapes_without_tensors"] == 1


def held(add, read):
    """The file of a step whose cache `x0` is a variable, with `reset` as a second writer."""

    def body(b, cache, rows, q, at):
        new = add(b, cache, rows, at)
        return [new, read(b, q, new)]

    shapes = [(1, 64, 2, 16), (1, 1, 2, 16), (1, 2, 1, 16), POSITION]
    module = module_for(shapes, body)
    entry = signatures_of(module)[DEFAULT_KEY]
    set_signatures(module, {DEFAULT_KEY: replace(entry, output_positions={"x0": 0, "y": 1})})
    hold_states(module, {DEFAULT_KEY: ["x0"]}, with_reset=True)
    for node in module.functions["start"].body.nodes:
        if node.op in opcodes.CONSTANTS:
            node.attrs["value"] = Tensor.of(normal(*shapes[0]))
    calls = [{k: v for k, v in call.items() if k != "x0"} for call in calls_for(shapes)]
    return write_tflite(module), calls


def at_position(b, cache, rows, at):
    return updated(b, cache, rows, b.stack([0, at, 0, 0]))


def by_head(b, q, cache):
    return times(b, q, b.transpose(cache, [0, 2, 3, 1]))


def by_one_hot(b, cache, rows, at):
    here = b.reshape(
        b.cast(b.op("tfl.equal", np.arange(64, dtype="i4"), at), FLOAT32), [1, 64, 1, 1]
    )
    return cache * (1.0 - here) + rows * here


UPDATES = {
    "at a position": at_position,
    "computed start": lambda b, c, rows, at: updated(b, c, rows, at * np.int32([0, 1, 0, 0])),
    "constant start": lambda b, cache, rows, at: updated(b, cache, rows, [0, 7, 0, 0]),
    "sliding": lambda b, cache, rows, at: b.concat([cache[:, 1:, :, :], rows], 1),
    "one-hot": by_one_hot,
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_cache_in_a_variable_is_stored_heads_first(name):
    module, rewrites = optimized(*held(UPDATES[name], by_head))
    assert rewrites["transposed_variables"] == 1
    assert not copies(module, 64 * 2 * 16)["transpose"]


def test_a_variable_keeps_its_layout_if_that_saves_no_transpose():
    def both_ways(b, q, cache):
        return b.sum(by_head(b, q, cache), [1, 2]) + b.op("tfl.softmax", cache)[:, :, 0, 0]

    def reversed_rows(b, cache, rows, at):
        return at_position(b, b.op("tfl.reverse_v2", cache, [1]), rows, at)

    for add, read in (at_position, both_ways), (reversed_rows, by_head):
        assert not optimized(*held(add, read))[1]["transposed_variables"]
