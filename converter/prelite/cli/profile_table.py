"""A profile as text."""

from collections.abc import Iterator, Mapping, Sequence

from rich.filesize import decimal

from prelite.driver.profiling import LayerProfile, TimedCall

_ROWS_SHOWN = 25


def profile_rows(
    layers: Sequence[LayerProfile], calls: Sequence[TimedCall]
) -> Iterator[tuple[str, str]]:
    for call in calls:
        own = [layer for layer in layers if layer.signature == call.signature]
        yield "profile" if call.problem is None else "not timed", call_text(call, own)
        total = total_time(own)
        yield "", f"{'time':>9} {'share':>6} {'size':>9}  {'kernel':<7}  layer"
        for layer in own[:_ROWS_SHOWN]:
            yield "", f"{_figures([layer], total)}  {layer.kernel or '':<7}  {_described(layer)}"
        if rest := own[_ROWS_SHOWN:]:
            yield "", f"{_figures(rest, total)}  {'':<7}  {len(rest)} more, in --json and --html"


def call_text(call: TimedCall, layers: Sequence[LayerProfile]) -> str:
    if call.microseconds is None:
        return f"{call.signature}: {call.problem}"
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in call.input_shapes.items())
    total, in_plain = total_time(layers), total_time([each for each in layers if each.plain_ops])
    plain = f", {in_plain / total:.0%} of it in layers with plain kernels" if in_plain else ""
    return (
        f"{call.signature}({shapes}) takes {duration(call.microseconds)}; "
        f"its layers add up to {duration(total)}{plain}"
    )


def total_time(layers: Sequence[LayerProfile]) -> float:
    return sum(layer.microseconds or 0 for layer in layers)


def duration(microseconds: float) -> str:
    for unit, size in ("s", 1e6), ("ms", 1e3):
        if microseconds >= 0.9995 * size:
            return f"{microseconds / size:.{3 if microseconds < 999 * size else 6}g} {unit}"
    return f"{microseconds:.{0 if microseconds >= 100 else 1}f} us"


def ops_text(ops: Mapping[str, int]) -> str:
    return ", ".join(op if count == 1 else f"{count} {op}" for op, count in ops.items())


def _figures(layers: Sequence[LayerProfile], total: float) -> str:
    time = total_time(layers)
    timed = f"{duration(time):>9} {time / total:>6.1%}" if total else " " * 16
    return f"{timed} {decimal(sum(layer.bytes for layer in layers)):>9}"


def _described(layer: LayerProfile) -> str:
    plain = f"; plain: {ops_text(layer.plain_ops)}" if layer.kernel == "mixed" else ""
    return f"{layer.name}   ({ops_text(layer.ops)}{plain})"
