"""Keeping every figure in docs/benchmarks.json, and the headline ones in a table."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from benchmarks.measure import Figure

DOCS = Path(__file__).parents[1] / "docs"
_TABLE = re.compile(r"(?s)(<!-- figures -->\n).*?(<!-- end of figures -->)")

Results = dict[str, list[Figure]]


def record(name: str, figures: list[Figure], order: Iterable[str]) -> None:
    """Replace one benchmark's figures, and drop those of any benchmark that is not in `order`."""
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


def cells(figure: Figure) -> list[str]:
    sides = (f"{_number(value)} {figure.unit}".strip() for value in (figure.ours, figure.peer))
    target = ""
    if figure.target is not None:
        target = f"{'≥' if figure.at_least else '≤'} {figure.target:g}"
        target += ", missed" if figure.shortfall > 1 else ""
    return [figure.label, *sides, _number(figure.ratio), target]


def table(results: Results) -> str:
    """Each benchmark's headline figures, or else the one that does worst against its target."""
    lines = ["| benchmark | figure | prelite | peer | ratio | target |", "|---" * 6 + "|"]
    for name, figures in results.items():
        shown = [each for each in figures if each.headline]
        for figure in shown or [max(figures, key=lambda each: each.shortfall)]:
            lines.append(f"| {' | '.join([f'[{name}](#{name})', *cells(figure)])} |")
    return "\n".join(lines) + "\n"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
