"""Filling in the page's template. Every value passes through `plain`, and is then escaped."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
from rich.filesize import decimal

from prelite.api.inspect import Inspection
from prelite.cli import display, profile_table
from prelite.cli.common import plain
from prelite.cli.ports import tensor_text
from prelite.driver.profiling import LayerProfile
from prelite.driver.report import Report
from prelite.quantization.search import LayerError


@dataclass(frozen=True)
class _Row:
    name: str
    layer: LayerProfile | None
    """The layer's profile, or None for a group of layers whose error was measured together."""
    error: LayerError | None


def render_page(
    model: Path, report: Report, file: Inspection | None, *, is_source: bool = False
) -> bytes:
    """Return the page. `file` describes the converted file, or with `is_source` the given one."""
    script = files(__package__).joinpath("sorting.js").read_text("utf-8")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: plain(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bytes": decimal,
        "duration": profile_table.duration,
        "ops": profile_table.ops_text,
        "tensor": tensor_text,
    }
    contents, layers = file and file.file, (file and file.profile) or []
    runtimes = report.deployment.runtimes if report.deployment else {}
    errors = report.quantization.layers if report.quantization and not is_source else ()
    page = environment.get_template("page.html").render(
        title=model.absolute().name,
        report=report,
        verdict=None if report.blockers else display.verdict(report.verification),
        is_source=is_source,
        file=contents,
        signatures=file.signatures if file else report.signatures,
        runtimes=contents.runtimes if contents and is_source else runtimes,
        calls=[
            profile_table.call_text(call, layers) for call in (file.timed_calls if file else ())
        ],
        layers=layers,
        errors=errors,
        rows=list(_rows(layers, errors)),
        total_time=profile_table.total_time(layers),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode()


def _rows(layers: Sequence[LayerProfile], errors: Sequence[LayerError]) -> Iterator[_Row]:
    by_name, names = {each.name: each for each in errors}, {layer.name for layer in layers}
    yield from (_Row(layer.name, layer, by_name.get(layer.name)) for layer in layers)
    yield from (_Row(each.name, None, each) for each in errors if each.name not in names)
