"""These are the streaming rules for positions, and for values of each pair of steps."""

from dataclasses import replace

from prelite_passes.ir import Value
from prelite_passes.rewrite.expr import Expr
from prelite_passes.streaming.attention.causality import DIAGONAL, FUTURE, MaskAnalysis
from prelite_passes.streaming.attention.emitter import SubgraphEmitter
from prelite_passes.streaming.attention.plan import Plan, longest_length, plan_of
from prelite_passes.streaming.attention.products import key_product
from prelite_passes.streaming.attention.subgraph import SOFTMAXES, Kind, View, collect
from prelite_passes.streaming.axis_links import PRODUCTS, Links, product_labels
from prelite_passes.streaming.dependence import NotStreamableError, Pairs, PerStep, Timing
from prelite_passes.streaming.editor import NodeEditor
from prelite_passes.streaming.site import Attention, Site


def take_positions(site: Site, position: int, axis: int) -> None:
    """Give an operand that does not depend on the signal the entries for the chunk's positions."""
    site.require_separate_time_axis()
    root = View(site.node.inputs[position], axis)
    masks = MaskAnalysis(collect(root, site.sizes, site.dependences), site.sizes)
    plan = plan_of(root, masks, None, site.dependences)
    sequence, at = site.first, site.position
    if any(term.kind not in (Kind.FILLED, Kind.INVARIANT) for term in plan.terms.values()):
        site.limit_length(longest_length(plan, masks, sees_all_steps=False), sequence.timing)
        timing = sequence.timing.with_boundary_op(site.node)
        site.sequences[at] = replace(sequence, timing=timing)

    def edit(editor: NodeEditor) -> None:
        window = editor.windows.window(editor, editor.input(at), sequence.axis, sequence.timing, 0)
        editor.set_input(position, SubgraphEmitter(editor, window, plan).emit(root))

    site.edits.append(edit)


def on_pairs(site: Site, links: Links, pairs: dict[int, Pairs]) -> Pairs | PerStep:
    """Follow an op on values of pairs. One that sums over the keys completes the attention."""
    node, (position, first) = site.node, next(iter(pairs.items()))
    operands: dict[int, Pairs | PerStep] = {**pairs, **site.sequences}
    unknown = NotStreamableError(
        f"has no streaming rule for what {first.origin.op} '{first.origin.name}' gives, which has "
        "the signal's length on two axes"
    )
    if not operands.keys() <= links.keys():
        raise unknown
    timing = common_timing([each.timing for each in operands.values()])
    images = {links[at][axis] for at, each in operands.items() for axis in each.axes}
    axes = sorted(axis for axis in images if axis is not None)
    is_softmax = node.op in SOFTMAXES and first.axes[1] == len(links[0]) - 1
    if is_softmax:
        return first
    if len(axes) == len(images) == 2:
        if node.op != "Reshape" and not _keeps_lengths(site, position, first, axes):
            raise unknown
        return Pairs((axes[0], axes[1]), timing, first.origin)
    is_reduction = node.op in ("Sum", "Max", "Any", "All", *PRODUCTS) and len(pairs) == 1
    kept = [axis for axis in first.axes if links[position][axis] is not None]
    if not is_reduction or len(axes) != 1 or len(kept) != 1:
        raise unknown
    (key_axis,) = {*first.axes} - {*kept}
    _attend(site, position, View(node.inputs[position], kept[0], key_axis), axes[0], timing)
    return PerStep(axes[0], timing=timing.with_boundary_op(node))


def common_timing(timings: list[Timing]) -> Timing:
    if len({(each.rate, each.lag, each.shortfall) for each in timings}) > 1 or timings[0].lag < 0:
        raise NotStreamableError("pairs the steps of sequences that are not aligned")
    boundary_op = next(filter(None, (each.boundary_op for each in timings)), None)
    history = max(each.history for each in timings)
    return replace(timings[0], history=history, boundary_op=boundary_op)


def _keeps_lengths(site: Site, position: int, pairs: Pairs, axes: list[int]) -> bool:
    """A slice may drop the last steps, and its axes are linked all the same."""
    before = site.sizes.shape(site.node.inputs[position])
    after = site.sizes.shape(site.node.outputs[0])
    return all(after[axis] == before[pairs.axes[0]] for axis in axes)


def _attend(site: Site, position: int, root: View, result_axis: int, timing: Timing) -> None:
    """Stream the op that reduces the root over its keys."""
    node, sizes, dependences = site.node, site.sizes, site.dependences
    terms = collect(root, sizes, dependences)
    masks = MaskAnalysis(terms, sizes)
    scores = [
        t.operands[0] for v, t in terms.items() if v.value.node.op in SOFTMAXES and t.operands
    ]
    neutral = int(node.op == "All")
    masked, neutrals = ([*scores, root], {}) if node.op == "Max" else (scores, {root: neutral})
    left_context = masks.left_context(masked, neutrals)
    diagonal = masks.at(DIAGONAL)
    if any(diagonal[view].is_masked for view in masked):
        raise NotStreamableError(
            "is attention that hides each step from itself. The first step then sees no key, and "
            "the softmax gives it an average of all the steps, later ones included"
        )
    plan = plan_of(root, masks, left_context, dependences)
    values = _values(site, position, root) if node.op in PRODUCTS else {}
    product = key_product(node, values, sizes, dependences) if values else None
    if node.op in PRODUCTS and not product:
        raise NotStreamableError(
            "multiplies attention's weights by something other than its values"
        )
    sequence = _any_sequence(plan, product.cache.source if product else None, site)
    site.limit_length(longest_length(plan, masks, sees_all_steps=left_context is None), timing)
    future = masks.at(FUTURE)
    site.attention = Attention(
        weakest_fill=max((future[view].fill.high for view in masked), default=None),
        may_hide_all_keys=any(diagonal[view].may_be_masked for view in masked),
    )
    inputs = tuple(node.inputs)

    def edit(editor: NodeEditor) -> None:
        b, (chunk, axis) = editor.builder, sequence
        window = editor.windows.window(editor, b.wrap(chunk), axis, timing, left_context)
        emitter = SubgraphEmitter(editor, window, plan)
        weights: Expr = emitter.emit(root, [product] if product else [])
        is_maximum = node.op == "Max"
        weights = (
            emitter.masked(root, weights) if is_maximum else emitter.filled(root, weights, neutral)
        )
        if product:
            result_sizes = emitter.sizes_of(View(node.output, result_axis))
            result = product.build(b, weights, emitter.cache_of(product), result_sizes)
        else:
            (result,) = emitter.copy_of(node, [weights, b.expr(sizes.facts[inputs[1]].array)])
        editor.replace_node(result)

    site.edits.append(edit)


def _values(site: Site, position: int, root: View) -> dict[int, View]:
    """Return the views of a product's operands, if the other one is a sequence along the keys."""
    labels, _ = product_labels(site.node, site.sizes)
    values = site.sequences.get(1 - position)
    if len(labels) != 2 or values is None or values.merged_from:
        return {}
    if labels[1 - position][values.axis] != labels[position][root.key_axis or 0]:
        return {}
    return {position: root, 1 - position: View(site.node.inputs[1 - position], None, values.axis)}


def _any_sequence(plan: Plan, values: Value | None, site: Site) -> tuple[Value, int]:
    """Return a sequence that is cached for the attention, and its time axis."""
    keys = [each.cache.source for each in plan.products.values()]
    keys += [
        v.value for v, t in plan.terms.items() if t.kind == Kind.SEQUENCE and v.key_axis is not None
    ]
    for value in filter(None, (*keys, values)):
        if isinstance(dependence := site.dependences[value], PerStep):
            return value, dependence.axis
    raise NotStreamableError("sums over the pairs of steps, and none of their keys is a sequence")
