"""Non-maximum suppression.

LiteRT's kernel differs from TensorFlow's in four ways. It pads its result. It takes boxes of equal
score in no fixed order. It also drops a box whose overlap is exactly the threshold. And it selects
a box repeatedly unless that box suppresses itself, which a box with no area does not.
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
    b: Builder,
    boxes: Expr,
    scores: Expr,
    max_boxes: Expr,
    max_iou: Expr,
    score_threshold: Expr | float,
) -> tuple[Expr, Expr]:
    """Returns the indices of the selected boxes, padded to `max_boxes`, and their number."""
    if boxes.known_shape is None or scores.known_shape is None:
        boxes, scores = b.reshape(boxes, [-1, 4]), b.reshape(scores, [-1])
    count = scores.size(0)
    # TopKV2 is a stable sort. Using each box's rank as its score then leaves no ties.
    ordered, order = b.results("TopKV2", scores, count)
    ranks = b.where(ordered > score_threshold, b.cast(count - b.range(count), FLOAT32), 0.0)
    threshold = b.minimum(max_iou * (1 + 2.0**-23) + 1e-30, 1.0)
    kept, found = b.final(
        "NonMaxSuppressionV4",
        *(
            b.gather(_isolate_inert_boxes(b, boxes, max_iou), order),
            ranks,
            max_boxes,
            threshold,
            0.5,
        ),
        pad_to_max_output_size=True,
    )
    padded = b.concat([order, [0]], 0)  # There may be no box to pick the padding from.
    return b.gather(padded, b.where(b.range(max_boxes) < found, kept, count)), found


def _isolate_inert_boxes(b: Builder, boxes: Expr, max_iou: Expr) -> Expr:
    """Replaces each box that can neither suppress nor be suppressed by an isolated square."""
    sides = boxes[:, 2:] - boxes[:, :2]
    is_inert = (b.abs(sides[:, :1] * sides[:, 1:]) <= 0.0) | (max_iou >= 1.0)
    extent = b.max(b.concat([b.abs(boxes), np.ones((1, 4))], 0), [0, 1])
    squares = b.cast(b.range(boxes.size(0)), FLOAT32)[:, None] * [2, 0, 2, 0] + [2, 0, 3, 1]
    return b.where(is_inert, squares * extent, boxes)


def _intersection_over_union(b: Builder, box: Expr, boxes: Expr) -> Expr:
    """Computes the intersection over union. Each box must have its low corner first."""
    sides = b.relu(
        b.minimum(box[..., 2:], boxes[..., 2:]) - b.maximum(box[..., :2], boxes[..., :2])
    )
    intersection = sides[..., 0] * sides[..., 1]
    first, second = ((x[..., 2] - x[..., 0]) * (x[..., 3] - x[..., 1]) for x in (box, boxes))
    return b.where(intersection > 0.0, intersection / (first + second - intersection), 0.0)


def _soft_suppress(
    b: Builder,
    boxes: Expr,
    scores: Expr,
    max_boxes: Expr,
    max_iou: Expr,
    score_threshold: Expr,
    sigma: Expr,
) -> list[Expr]:
    """Runs soft suppression as a loop.

    Each step selects the best box, and multiplies every other score by exp(-iou**2 / (2 * sigma)).
    """
    boxes = b.concat([boxes, np.zeros((1, 4))], 0)  # ArgMax needs at least one box.
    corners = boxes[:, :2], boxes[:, 2:]
    boxes = b.concat([b.minimum(*corners), b.maximum(*corners)], 1)
    is_soft, indices, slots = sigma > 0.0, b.range(boxes.size(0)), b.range(max_boxes)
    decay = b.where(is_soft, -0.5 / sigma, 0.0)

    def take(found: Expr, scores: Expr, kept: Expr, kept_scores: Expr) -> list[Expr]:
        best = b.op("ArgMax", scores, 0, output_type=INT32)
        iou = _intersection_over_union(b, b.gather(boxes, best), boxes)
        is_removed = (
            b.equal(indices, best) | (scores <= score_threshold) | (~is_soft & (iou > max_iou))
        )
        lowered = b.where(is_removed, _LOWEST, scores * b.exp(decay * iou * iou))
        is_next = b.equal(slots, found)
        kept_scores = b.where(is_next, b.gather(scores, best), kept_scores)
        return [found + 1, lowered, b.where(is_next, best, kept), kept_scores]

    found, _, kept, kept_scores = b.loop(
        lambda found, scores, *_: (
            (found < max_boxes) & (b.max(scores, 0) > b.maximum(score_threshold, _LOWEST))
        ),
        take,
        [
            0,
            b.concat([scores, [_LOWEST]], 0),
            b.zeros([max_boxes], INT32),
            b.zeros([max_boxes], FLOAT32),
        ],
    )
    return [kept, kept_scores, found]


@lowers(
    "NonMaxSuppression",
    because=LACKING,
    examples=[example(_BOXES, _SCORES, 9, iou_threshold=0.3)],
)
def suppression_v1(
    b: Builder, boxes: Expr, scores: Expr, max_boxes: Expr, *, iou_threshold: float
) -> Expr:
    return b.op("NonMaxSuppressionV2", boxes, scores, max_boxes, iou_threshold)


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
def suppression_v2_v3(
    b: Builder,
    boxes: Expr,
    scores: Expr,
    max_boxes: Expr,
    max_iou: Expr,
    score_threshold: Expr | None = None,
) -> Expr:
    threshold = _LOWEST if score_threshold is None else score_threshold
    kept, found = suppress(b, boxes, scores, max_boxes, max_iou, threshold)
    return kept[:found]


@lowers(
    "NonMaxSuppressionV4",
    because="LiteRT always pads the result, and breaks ties in another way",
    examples=[
        example(_BOXES, _SCORES, 20, 0.5, 0.0, pad_to_max_output_size=pad) for pad in (False, True)
    ],
)
def suppression_v4(
    b: Builder,
    boxes: Expr,
    scores: Expr,
    max_boxes: Expr,
    max_iou: Expr,
    score_threshold: Expr,
    *,
    pad_to_max_output_size: bool,
) -> list[Expr]:
    kept, found = suppress(b, boxes, scores, max_boxes, max_iou, score_threshold)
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
def suppression_v5(
    b: Builder,
    boxes: Expr,
    scores: Expr,
    max_boxes: Expr,
    max_iou: Expr,
    score_threshold: Expr,
    sigma: Expr,
    *,
    pad_to_max_output_size: bool,
) -> list[Expr]:
    if sigma.constant is not None and not sigma.constant:
        kept, found = suppress(b, boxes, scores, max_boxes, max_iou, score_threshold)
        picked = b.gather(b.concat([scores, [0.0]], 0), kept)
        kept_scores = b.where(b.range(max_boxes) < found, picked, 0.0)
    else:
        kept, kept_scores, found = _soft_suppress(
            b, boxes, scores, max_boxes, max_iou, score_threshold, sigma
        )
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
def combined_suppression(
    b: Builder,
    boxes: Expr,
    scores: Expr,
    per_class: Expr,
    total: Expr,
    max_iou: Expr,
    score_threshold: Expr,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> list[Expr]:
    """Loops over the pairs of an image and a class in which some score exceeds the threshold."""
    (batch, count, classes), boxes_per_anchor = (
        scores.sizes,
        boxes.need_size(2, "the number of boxes per anchor"),
    )
    max_boxes, max_total = (
        int(limit.need_constant("its limit on the number of boxes")) for limit in (per_class, total)
    )
    if pad_per_class:
        max_total = min(max_total, max_boxes * scores.need_size(2, "the number of classes"))
    max_boxes, steps = min(max_boxes, max_total), b.product([batch, classes])
    by_class = b.reshape(b.transpose(scores, [0, 2, 1]), [steps, count])
    table = b.reshape(boxes, [-1, 4])
    active_rows = b.indices(b.max(by_class, 1) > score_threshold)

    def step(number: Expr, best: Expr, rows: Expr) -> list[Expr]:
        row = b.gather(active_rows, number)
        indices = b.indices((row_scores := b.gather(by_class, row)) > score_threshold)
        row_scores, indices = (
            b.gather(row_scores, indices),
            (row // classes * count + indices) * boxes_per_anchor + row % boxes_per_anchor,
        )
        kept, found = suppress(
            b, b.gather(table, indices), row_scores, b.expr(max_boxes), max_iou, score_threshold
        )
        new = (
            b.where(b.range(max_boxes) < found, b.gather(row_scores, kept), _LOWEST),
            b.gather(indices, kept),
        )
        return [
            b.op("XlaDynamicUpdateSlice", old, x[None], [row, 0])
            for old, x in zip((best, rows), new, strict=True)
        ]

    empty = b.full([steps, max_boxes], _LOWEST, FLOAT32), b.zeros([steps, max_boxes], INT32)
    found = b.repeat(active_rows.size(0), step, *empty)
    best, rows = (b.reshape(x, [batch, b.product([classes, max_boxes])]) for x in found)
    best, order = b.results("TopKV2", b.pad(best, 1, 0, max_total, _LOWEST), max_total)
    is_found = best > _LOWEST
    picked = b.gather(table, b.gather(b.pad(rows, 1, 0, max_total), order, 1, batch_dims=1))
    return [
        b.where(is_found[..., None], b.clip(picked, 0.0, 1.0) if clip_boxes else picked, 0.0),
        b.where(is_found, best, 0.0),
        b.where(is_found, b.cast(order // max_boxes, FLOAT32), 0.0),
        b.sum(b.cast(is_found, INT32), 1),
    ]
