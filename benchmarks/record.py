"""Keeping the figures in docs/benchmarks.json, and the table and chart that show them."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import asdict
from html import escape
from pathlib import Path

from benchmarks.measure import Figure

DOCS = Path(__file__).parents[1] / "docs"
_TABLE = re.compile(r"(?s)(<!-- figures -->\n).*?(<!-- end of figures -->)")
_ROW, _LEFT, _DECADE = 18, 400, 100
"""The chart's measures, in pixels."""

Results = dict[str, list[Figure]]


def record(name: str, figures: list[Figure], order: Iterable[str]) -> None:
    """Replace one benchmark's figures. Those of a benchmark that is not in `order` go."""
    store, page = DOCS / "benchmarks.json", DOCS / "benchmarks.md"
    stored = json.loads(store.read_text()) if store.exists() else {}
    stored[name] = [
        asdict(each) | {side: float(f"{getattr(each, side):.4g}") for side in ("ours", "peer")}
        for each in figures
    ]
    stored = {each: stored[each] for each in order if each in stored}
    store.write_text(json.dumps(stored, indent=1) + "\n")
    results = {key: [Figure(**each) for each in rows] for key, rows in stored.items()}
    page.write_text(_TABLE.sub(lambda m: m[1] + table(results) + m[2], page.read_text()))
    (DOCS / "benchmarks.svg").write_text(chart(results))


def cells(figure: Figure) -> list[str]:
    sides = (f"{_number(value)} {figure.unit}".strip() for value in (figure.ours, figure.peer))
    target = ""
    if figure.target is not None:
        target = f"{'≥' if figure.at_least else '≤'} {figure.target:g}"
        target += ", missed" if figure.shortfall > 1 else ""
    return [figure.label, *sides, _number(figure.ratio), target]


def table(results: Results) -> str:
    lines = ["| benchmark | figure | prelite | peer | ratio | target |", "|---" * 6 + "|"]
    for name, figures in results.items():
        for index, figure in enumerate(figures):
            lines.append(
                f"| {' | '.join(['' if index else f'[{name}](#{name})', *cells(figure)])} |"
            )
    return "\n".join(lines) + "\n"


def chart(results: Results) -> str:
    """For each benchmark with targets, the figure that does worst against its own."""
    worst = {
        name: max(aimed, key=lambda each: each.shortfall)
        for name, figures in results.items()
        if (aimed := [each for each in figures if each.target is not None])
    }
    height, one = _ROW * (len(worst) + 2), _x(1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_x(100) + 60}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for ratio in 0.01, 0.1, 1, 10, 100:
        parts.append(f'<path d="M{_x(ratio)} 0V{height - _ROW}" stroke="#ddd"/>')
        parts.append(f'<text x="{_x(ratio)}" y="{height - 4}" text-anchor="middle">{ratio}</text>')
    for index, (name, figure) in enumerate(worst.items()):
        y, end = _ROW * index + 8, _x(figure.ratio)
        colour = "#d55e00" if figure.shortfall > 1 else "#0072b2"
        parts += [
            f'<text x="4" y="{y + 10}">{escape(f"{name}: {figure.label}")}</text>',
            f'<path d="M{one} {y + 6}H{end}" stroke="{colour}" stroke-width="12"/>',
            f'<path d="M{_x(figure.target)} {y - 2}v16" stroke="black" stroke-width="2"/>',
            f'<text x="{_x(100) + 8}" y="{y + 10}">{_number(figure.ratio)}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def _x(ratio: float) -> int:
    return _LEFT + round(_DECADE * (2 + math.log10(min(max(ratio, 0.01), 100))))


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
