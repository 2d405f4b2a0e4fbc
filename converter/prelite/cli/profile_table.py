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
        yield "profile", call_text(call, own)
        total = total_time(own)
        yield "", f"{'time':>9} {'share':>6} {'size':>9}  {'kernel':<7}  layer" if own else ""
        for layer in own[:_ROWS_SHOWN]:
            yield "", f"{_figures([layer], total)}  {layer.kernel or '':<7}  {_described(layer)}"
        if rest := own[_ROWS_SHOWN:]:
            yield "", f"{_figures(rest, total)}  {'':<7}  {len(rest)} more, in --json and --html"


def call_text(call: TimedCall, layers: Sequence[LayerProfile]) -> str:
    if call.microseconds is None:
        return f"{call.signature} was not timed, as {call.problem}"
    total = total_time([layer for layer in layers if layer.signature == call.signature])
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in call.input_shapes.items())
    plain = f", {call.plain_share:.0%} of it in plain kernels" if call.plain_share else ""
    return (
        f"{call.signature}({shapes}) takes {duration(call.microseconds)}; "
        f"its layers add up to {duration(total)}{plain}"
    )


def total_time(layers: Sequence[LayerProfile]) -> float:
    return sum(layer.microseconds or 0 for layer in layers)


def duration(microseconds: float) -> str:
    units = ("s", 1e6), ("ms", 1e3)
    unit, size = next((each for each in units if microseconds >= each[1]), ("us", 1))
    number = microseconds / size
    return f"{number:.{(number < 100) + (number < 10)}f} {unit}"


def ops_text(ops: Mapping[str, int]) -> str:
    return ", ".join(op if count == 1 else f"{count} {op}" for op, count in ops.items())


def _figures(layers: Sequence[LayerProfile], total: float) -> str:
    time = total_time(layers)
    timed = f"{duration(time):>9} {time / total:>6.1%}" if total else " " * 16
    return f"{timed} {decimal(sum(layer.bytes for layer in layers)):>9}"


def _described(layer: LayerProfile) -> str:
    plain = f"; plain: {ops_text(layer.plain_ops)}" if layer.kernel == "mixed" else ""
    return f"{' + '.join([layer.name, *layer.merged])}   ({ops_text(layer.ops)}{plain})"
