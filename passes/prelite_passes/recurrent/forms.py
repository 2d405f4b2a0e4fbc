"""Choosing the form of each recurrent layer, and calling the writer for that form."""

from dataclasses import dataclass, replace
from typing import Final

from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ir import Module
from prelite_passes.pipeline import Layer, Remarks
from prelite_passes.pipeline.base import nearest
from prelite_passes.pipeline.remarks import Form
from prelite_passes.recurrent.cells import SPLIT_PARTS, split_product
from prelite_passes.recurrent.fused import FusedWriter, fusion_obstacle
from prelite_passes.recurrent.recurrence import Output, Outputs, Recurrence
from prelite_passes.recurrent.stepwise import MAX_UNROLLED_STEPS, write_loop, write_unrolled
from prelite_passes.rewrite.builder import Builder

EXACT_FORMS: tuple[Form, ...] = ("fused", "loop", "split", "unrolled")
"""The forms that a layer can take without a partner."""
SHARED: Final = "shared"
FASTEST = "fastest"
"""The name for whichever form wins when a conversion times them all. No pass takes it."""


@dataclass(frozen=True)
class Forms:
    default: str = "auto"
    by_layer: tuple[tuple[str, str], ...] = ()

    @staticmethod
    def parse(text: str, also: tuple[str, ...] = ()) -> "Forms":
        """Parse `FORM`, `LAYER=FORM`, or several of those with `;` between them."""
        entries = {name: form for name, _, form in (p.rpartition("=") for p in text.split(";"))}
        for form in entries.values():
            if form not in ("auto", *EXACT_FORMS, SHARED, *also):
                names = ", ".join(("auto", *EXACT_FORMS, SHARED))
                hint = f"the forms are {names} and, for convert, fastest"
                raise UsageError(f"unknown recurrent form '{form}'", hint=hint)
        return Forms(entries.pop("", "auto"), tuple(entries.items()))

    def of(self, layer: str) -> str:
        return dict(self.by_layer).get(layer, self.default)

    def __contains__(self, form: str) -> bool:
        return form in (self.default, *dict(self.by_layer).values())

    def with_layer(self, layer: str, form: str) -> "Forms":
        return Forms(self.default, tuple((dict(self.by_layer) | {layer: form}).items()))

    def replaced(self, old: str, new: str) -> "Forms":
        layers = tuple((layer, new if form == old else form) for layer, form in self.by_layer)
        return Forms(new if self.default == old else self.default, layers)

    def entries(self) -> list[str]:
        return [self.default, *(f"{layer}={form}" for layer, form in self.by_layer)]

    def __str__(self) -> str:
        return ";".join(self.entries())


AUTO = Forms()


def refusal(name: str, form: str, reason: str, flag: str = "") -> PreliteError:
    hint = f"give {flag}, or use --recurrent auto" if flag else "use --recurrent auto or loop"
    return PreliteError(f"the layer '{name}' cannot be {form}: {reason}", hint=hint)


class LayerWriter:
    def __init__(
        self,
        module: Module,
        forms: Forms,
        remarks: Remarks,
        no_fusion: str = "",
        *,
        diagonals: bool = True,
        compact: bool = False,
        loops: bool = True,
    ) -> None:
        self._loops = loops
        self.compact = compact
        self._diagonals = diagonals
        self._no_fusion = no_fusion
        self.forms = forms
        self.module = module
        self.remarks = remarks
        self._fused = FusedWriter()

    def write(self, b: Builder, layer: Recurrence, unfusable: str = "", where: str = "") -> Outputs:
        """Write the layer in its form, and return the outputs that its readers need.

        `unfusable` is a reason not to fuse it.
        """
        asked = self.forms.of(layer.name)
        reason, flag = (unfusable, "") if unfusable else fusion_obstacle(layer) or ("", "")
        if self._no_fusion and (flag or not reason):
            reason, flag = self._no_fusion, ""
        if asked == "fused" and reason:
            raise refusal(layer.name, asked, reason, flag)
        form: Form = "loop" if asked in ("loop", SHARED) or reason else "fused"
        most_unrolled = 1 if self._loops else MAX_UNROLLED_STEPS
        is_short = 0 < (layer.steps or 0) <= most_unrolled
        if asked == "unrolled" or (asked == "auto" and reason and is_short):
            form, outputs = "unrolled", self._unroll(b, layer)
        elif asked == "split":
            if layer.batch != 1 or layer.cell.units % SPLIT_PARTS:
                why = f"it needs a batch of 1, and units that are a multiple of {SPLIT_PARTS}"
                raise refusal(layer.name, asked, why, "--batch-size 1" if not layer.batch else "")
            form = "split"
            outputs = write_loop(b, layer, split_product, compact=self.compact)
        elif form == "loop":
            outputs = self.write_loop(b, layer)
        else:
            cell = layer.cell if self._diagonals else replace(layer.cell, diagonal=None)
            outputs = self._fused.write(b, replace(layer, cell=cell))
        reason = f"{reason}; {flag} would fuse it" if flag else reason
        kind, because = layer.cell.kind, reason if asked == "auto" else ""
        self.record(Layer(layer.name, kind, form, layer.cell.units, layer.steps, because), where)
        return with_views(b, layer, outputs)

    def write_loop(self, b: Builder, layer: Recurrence) -> Outputs:
        return write_loop(b, layer, compact=self.compact)

    def record(self, layer: Layer, where: str) -> None:
        self.remarks.layers.append(layer)
        because = f": {layer.reason}" if layer.reason else ""
        self.remarks.remark(f"'{layer.name}' is {_PHRASES[layer.form]}{because}", where)

    def check_names(self) -> None:
        known = [layer.name for layer in self.remarks.layers]
        for name in sorted(dict(self.forms.by_layer).keys() - known):
            hint = nearest(name, known) or f"the layers are: {', '.join(known) or 'none'}"
            raise PreliteError(f"no recurrent layer is named '{name}'", hint=hint)

    def _unroll(self, b: Builder, layer: Recurrence) -> Outputs:
        if not layer.steps:
            raise refusal(layer.name, "unrolled", "its number of steps is open", "--input-shape")
        if layer.steps > MAX_UNROLLED_STEPS:
            reason = f"it has {layer.steps:,} steps, and the limit is {MAX_UNROLLED_STEPS:,}"
            raise refusal(layer.name, "unrolled", reason)
        return write_unrolled(b, layer)


_PHRASES = {
    "fused": "fused",
    "loop": "a loop",
    "split": "a split loop",
    "unrolled": "unrolled",
}


def with_views(b: Builder, layer: Recurrence, outputs: Outputs) -> Outputs:
    """The outputs that the layer's readers need, some of which only rearrange the given ones."""
    roles = layer.readers.values()
    if Output.BATCH_MAJOR_SEQUENCE in roles:
        outputs[Output.BATCH_MAJOR_SEQUENCE] = b.transpose(outputs[Output.SEQUENCE], [1, 0, 2])
    if Output.LAST_AS_SEQUENCE in roles:
        outputs[Output.LAST_AS_SEQUENCE] = b.expand(outputs[Output.LAST], 0)
    return {role: outputs[role] for role in roles}
