"""Non-maximum suppression.

LiteRT's kernel differs from TensorFlow's in four ways. It pads its result. It takes boxes of equal
score in no fixed order. It also drops a box whose overlap is exactly the threshold. And it takes a
box again and again unless that box suppresses itself, which one with no area does not.
"""

import numpy as np

from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    floats,
    integers,
    lowers,
    usual,
)

_LOWEST = float(np.finfo(np.float32).min)
_BOXES, _SCORES = floats(24, 4, low=0, high=2), floats(24, low=-1, high=1)


def suppress(
    b: Builder, boxes: Expr, scores: Expr, most: Expr, overlap: Expr, least_score: Expr | float
) -> tuple[Expr, Expr]:
    """The indices of the boxes that stay, padded to `most`, and how many there are."""
    count = scores.size(0)
    # TopK keeps equals in order, and a box's rank then stands in for its score.
    ordered, order = b.results("TopKV2", scores, count)
    ranks = b.where(ordered > least_score, b.cast(count - b.range(count), FLOAT32), 0.0)
    threshold = b.minimum(overlap * (1 + 2.0**-23) + 1e-30, 1.0)
    kept, found = b.final(
        "NonMaxSuppressionV4",
        *(b.gather(_set_apart(b, boxes, overlap), order), ranks, most, threshold, 0.5),
        pad_to_max_output_size=True,
    )
    padded = b.concat([order, [0]], 0)  # There may be no box to pick the padding from.
    return b.gather(padded, b.where(b.range(most) < found, kept, count)), found


def _set_apart(b: Builder, boxes: Expr, overlap: Expr) -> Expr:
    """Each box that can neither suppress nor be suppressed becomes a square of its own."""
    sides = boxes[:, 2:] - boxes[:, :2]
    is_inert = (b.abs(sides[:, :1] * sides[:, 1:]) <= 0.0) | (overlap >= 1.0)
    extent = b.max(b.concat([b.abs(boxes), np.ones((1, 4))], 0), [0, 1])
    left = b.cast(b.range(boxes.size(0)), FLOAT32)[:, None] * [2, 0, 2, 0] + [2, 0, 3, 1]
    return b.where(is_inert, left * extent, boxes)


def overlaps(b: Builder, box: Expr, boxes: Expr) -> Expr:
    """Intersection over union, along the last axis. The low corner of each box must be first."""
    sides = b.relu(
        b.minimum(box[..., 2:], boxes[..., 2:]) - b.maximum(box[..., :2], boxes[..., :2])
    )
    shared = sides[..., 0] * sides[..., 1]
    first, second = ((x[..., 2] - x[..., 0]) * (x[..., 3] - x[..., 1]) for x in (box, boxes))
    return b.where(shared > 0.0, shared / (first + second - shared), 0.0)


def _soften(
    b: Builder, boxes: Expr, scores: Expr, most: Expr, overlap: Expr, least: Expr, sigma: Expr
) -> list[Expr]:
    """Take the best box and lower the scores of those that it overlaps, until none is left."""
    boxes = b.concat([boxes, np.zeros((1, 4))], 0)  # So that there is always a best one.
    corners = boxes[:, :2], boxes[:, 2:]
    boxes = b.concat([b.minimum(*corners), b.maximum(*corners)], 1)
    is_soft, places, slots = sigma > 0.0, b.range(boxes.size(0)), b.range(most)
    steepness = b.where(is_soft, -0.5 / sigma, 0.0)

    def take(found: Expr, scores: Expr, kept: Expr, kept_scores: Expr) -> list[Expr]:
        best = b.op("ArgMax", scores, 0, output_type=INT32)
        shares = overlaps(b, b.gather(boxes, best), boxes)
        is_out = b.equal(places, best) | (scores <= least) | (~is_soft & (shares > overlap))
        lowered = b.where(is_out, _LOWEST, scores * b.exp(steepness * shares * shares))
        is_next = b.equal(slots, found)
        kept_scores = b.where(is_next, b.gather(scores, best), kept_scores)
        return [found + 1, lowered, b.where(is_next, best, kept), kept_scores]

    found, _, kept, kept_scores = b.loop(
        lambda found, scores, *_: (found < most) & (b.max(scores, 0) > b.maximum(least, _LOWEST)),
        take,
        [0, b.concat([scores, [_LOWEST]], 0), b.zeros([most], INT32), b.zeros([most], FLOAT32)],
    )
    return [kept, kept_scores, found]


@lowers(
    "NonMaxSuppression",
    because=LACKING,
    examples=[example(_BOXES, _SCORES, 9, iou_threshold=0.3)],
)
def first_version(
    b: Builder, boxes: Expr, scores: Expr, most: Expr, *, iou_threshold: float
) -> Expr:
    return b.op("NonMaxSuppressionV2", boxes, scores, most, iou_threshold)


@lowers(
    "NonMaxSuppressionV2",
    "NonMaxSuppressionV3",
    because="LiteRT pads the result, and breaks ties in another way",
    examples=[
        example(_BOXES, _SCORES, 30, 0.5, op="NonMaxSuppressionV2"),
        example(_BOXES, _SCORES, 20, 0.25, 0.0, op="NonMaxSuppressionV3"),
        example(_BOXES, _SCORES, integers(high=9), 0.0, -np.inf, op="NonMaxSuppressionV3"),
        example(_BOXES, _SCORES, 30, 1.0, floats(low=0, high=1), op="NonMaxSuppressionV3"),
    ],
)
def cut_to_found(
    b: Builder,
    boxes: Expr,
    scores: Expr,
    most: Expr,
    overlap: Expr,
    least_score: Expr | None = None,
) -> Expr:
    threshold = _LOWEST if least_score is None else least_score
    kept, found = suppress(b, boxes, scores, most, overlap, threshold)
    return kept[:found]


@lowers(
    "NonMaxSuppressionV4",
    because="LiteRT always pads the result, and breaks ties in another way",
    examples=[
        example(_BOXES, _SCORES, 20, 0.5, 0.0, pad_to_max_output_size=pad) for pad in (False, True)
    ],
)
def with_count(
    b: Builder,
    boxes: Expr,
    scores: Expr,
    most: Expr,
    overlap: Expr,
    least_score: Expr,
    *,
    pad_to_max_output_size: bool,
) -> list[Expr]:
    kept, found = suppress(b, boxes, scores, most, overlap, least_score)
    return [kept if pad_to_max_output_size else kept[:found], found]


@lowers(
    "NonMaxSuppressionV5",
    because="LiteRT always pads the result, and applies the overlap threshold to soft suppression",
    examples=[
        example(_BOXES, _SCORES, 20, 0.5, 0.0, 0.0),
        example(_BOXES, _SCORES, 20, 0.5, 0.0, 0.0, pad_to_max_output_size=True),
        example(_BOXES, floats(24, low=0, high=1, edges=False), 20, 0.3, 0.2, 0.5),
        example(
            _BOXES,
            floats(24, low=0, high=1, edges=False),
            9,
            1.0,
            0.2,
            floats(low=0.1, high=1),
            pad_to_max_output_size=True,
        ),
    ],
)
def with_scores(
    b: Builder,
    boxes: Expr,
    scores: Expr,
    most: Expr,
    overlap: Expr,
    least_score: Expr,
    sigma: Expr,
    *,
    pad_to_max_output_size: bool,
) -> list[Expr]:
    if sigma.constant is not None and not sigma.constant:
        kept, found = suppress(b, boxes, scores, most, overlap, least_score)
        picked = b.gather(b.concat([scores, [0.0]], 0), kept)
        kept_scores = b.where(b.range(most) < found, picked, 0.0)
    else:
        kept, kept_scores, found = _soften(b, boxes, scores, most, overlap, least_score, sigma)
    if pad_to_max_output_size:
        return [kept, kept_scores, found]
    return [kept[:found], kept_scores[:found], found]


@lowers(
    "CombinedNonMaxSuppression",
    because=LACKING,
    needs="constant limits on the number of boxes",
    examples=[
        example(
            usual(2, 24, q, 4, low=-0.1, high=1.2, least=1),
            usual(2, 24, 3, least=1),
            each,
            total,
            0.4,
            least,
            pad_per_class=q > 1,
            clip_boxes=q == 1,
        )
        for q, each, total, least in [(1, 4, 9, 0.0), (3, 2, 40, -np.inf), (1, 30, 99, 1.5)]
    ],
)
def combined(
    b: Builder,
    boxes: Expr,
    scores: Expr,
    each: Expr,
    total: Expr,
    overlap: Expr,
    least: Expr,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> list[Expr]:
    """Each class of each picture is one step of a loop, which looks only at boxes that score."""
    (batch, count, classes), kinds = (
        scores.sizes,
        boxes.need_size(2, "the number of boxes for each place"),
    )
    most, wanted = (int(limit.need_constant("a limit")) for limit in (each, total))
    if pad_per_class:
        wanted = min(wanted, most * scores.need_size(2, "the number of classes"))
    most, steps = min(most, wanted), b.product([batch, classes])
    by_class = b.reshape(b.transpose(scores, [0, 2, 1]), [steps, count])
    table = b.reshape(boxes, [-1, 4])
    busy = b.indices(b.max(by_class, 1) > least)

    def step(number: Expr, best: Expr, rows: Expr) -> list[Expr]:
        row = b.gather(busy, number)
        places = b.indices((own := b.gather(by_class, row)) > least)
        own, places = b.gather(own, places), (row // classes * count + places) * kinds + row % kinds
        kept, found = suppress(b, b.gather(table, places), own, b.expr(most), overlap, least)
        new = b.where(b.range(most) < found, b.gather(own, kept), _LOWEST), b.gather(places, kept)
        return [
            b.op("XlaDynamicUpdateSlice", old, x[None], [row, 0])
            for old, x in zip((best, rows), new, strict=True)
        ]

    empty = b.full([steps, most], _LOWEST, FLOAT32), b.zeros([steps, most], INT32)
    found = b.repeat(busy.size(0), step, *empty)
    best, rows = (b.reshape(x, [batch, b.product([classes, most])]) for x in found)
    best, order = b.results("TopKV2", b.pad(best, 1, 0, wanted, _LOWEST), wanted)
    is_found = best > _LOWEST
    picked = b.gather(table, b.gather(b.pad(rows, 1, 0, wanted), order, 1, batch_dims=1))
    return [
        b.where(is_found[..., None], b.clip(picked, 0.0, 1.0) if clip_boxes else picked, 0.0),
        b.where(is_found, best, 0.0),
        b.where(is_found, b.cast(order // most, FLOAT32), 0.0),
        b.sum(b.cast(is_found, INT32), 1),
    ]
