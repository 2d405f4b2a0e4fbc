"""Giving each recurrent layer the form in which TFLite is to run it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

from prelite_passes.analysis.flow import live_nodes
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.interfaces import awaits_selection, is_tagged_lstm
from prelite_passes.cleanup.simplify import Simplify
from prelite_passes.errors import PreliteError
from prelite_passes.functions.inline import Inliner
from prelite_passes.functions.trim import TrimLibrary, reachable_from
from prelite_passes.ir import Function, Module, Node, Rewriter, Uses, walk
from prelite_passes.ir.calls import callee_name
from prelite_passes.ir.opcodes import WHILES
from prelite_passes.ops.families import CUDNN_OPS
from prelite_passes.pipeline import Context, Layer, Pass, option
from prelite_passes.recurrent.cudnn import CudnnOp
from prelite_passes.recurrent.forms import AUTO, SHARED, Forms, LayerWriter, refusal
from prelite_passes.recurrent.loops import carries_state, from_loop, reads_a_sequence
from prelite_passes.recurrent.naming import layer_name
from prelite_passes.recurrent.recurrence import LAYER_NAME, NotRecurrentError, Recurrence
from prelite_passes.recurrent.sharing import SharingWriter
from prelite_passes.recurrent.tagged import WrongTagError, check_tag, from_tagged_call
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.outline import outline_regions

_Writer = TypeVar("_Writer", bound=LayerWriter)

_UNFUSABLE = "_prelite_unfusable"
"""An attribute of a loop that comes from a function whose tag was wrong. It holds the reason."""


@dataclass(frozen=True)
class LowerRecurrences(Pass):
    """Write each recurrent layer as the fused op, as a dense loop, or unrolled.

    Layers are found in functions tagged `lstm_`, in cuDNN ops, and in plain loops. A tagged
    function is run beside a reference LSTM before its tag is believed. A loop is accepted only if
    its dataflow proves it an LSTM, a GRU or a simple RNN; any other stays as it is, with a remark
    that says why the closest match failed. See [Recurrent layers](recurrent.md).
    """

    name = "lower-recurrences"

    form: Forms = option(
        AUTO, "auto, fused, loop, split, shared or unrolled; or LAYER=FORM, with ; between several"
    )
    no_fusion: str = option("", "a reason why no layer can be fused")
    finder: Literal["all", "tagged", "cudnn", "loop"] = option(
        "all", "run one finder alone, to see its step"
    )

    diagonals: bool = option(
        True, "keep an IndyLSTM's recurrent weights as diagonals when it fuses"
    )

    compact: bool = option(
        False,
        "take one step per iteration and share loops only on request, for Micro and quantizers",
    )

    loops: bool = option(True, "whether the runtime has loops; if not, auto unrolls fixed steps")

    def run(self, module: Module, context: Context) -> None:
        writer = self.writer(module, context, SharingWriter)
        self.find_layers(module, context, writer)
        if writer.write_held(context):
            Simplify().run(module, context)
        writer.check_names()

    def writer(self, module: Module, context: Context, kind: type[_Writer]) -> _Writer:
        settings = {"diagonals": self.diagonals, "compact": self.compact, "loops": self.loops}
        return kind(module, self.form, context.remarks, self.no_fusion, **settings)

    def find_layers(self, module: Module, context: Context, writer: LayerWriter) -> None:
        lowering = _Lowering(module, context, writer)
        if any(node.op == "WhileRegion" for each in module.all_functions() for node in walk(each)):
            outline_regions(module)
        lowering.simplify()
        if self.finder in ("all", "tagged") and any(map(is_tagged_lstm, module.functions)):
            lowering.lower_tagged_calls()
            lowering.simplify()
        loops = WHILES if self.finder in ("all", "loop") else ()
        lowering.lower_nodes({*loops, *(CUDNN_OPS if self.finder in ("all", "cudnn") else ())})
        lowering.simplify()


@dataclass(frozen=True)
class _Site:
    function: Function
    node: Node
    analysis: Analysis
    uses: Uses
    rewriter: Rewriter

    @property
    def name(self) -> str:
        return layer_name(self.function, self.node)

    @property
    def where(self) -> str:
        return self.function.where(self.node)

    def builder(self) -> Builder:
        return Builder.before(self.node, self.rewriter, self.analysis)


class _Lowering:
    def __init__(self, module: Module, context: Context, writer: LayerWriter) -> None:
        self._module = module
        self._context = context
        self._writer = writer

    def simplify(self) -> None:
        Simplify().run(self._module, self._context)

    def lower_tagged_calls(self) -> None:
        """Lower each call of a tagged LSTM, or else inline it, so that its loop is found later."""
        module, inlined = self._module, set()
        for site in self._sites(lambda node: (callee_name(node) or "") in module.functions):
            callee = module.functions[site.node.attrs["f"].name]
            is_ready = is_tagged_lstm(callee) and not awaits_selection(site.node, callee)
            if is_ready and not self._lower_by_tag(site, callee):
                inlined.add(site.node)

        def objection(call: Node, callee: Function) -> str | None:
            return None if call in inlined else ""

        Inliner(module, self._context, objection, keep_guarded=False).run()
        TrimLibrary().run(module, self._context)

    def lower_nodes(self, ops: set[str]) -> None:
        """Lower loops and cuDNN ops in one sweep, so that the layers are listed in order."""
        for site in self._sites(lambda node: node.op in ops):
            if site.node.op in WHILES:
                self._lower_loop(site)
                continue
            try:
                op = CudnnOp(site.function, site.node, site.analysis, site.uses)
            except NotRecurrentError as miss:
                raise PreliteError(f"cannot lower {site.node.op}: {miss}", site.where) from None
            if op.is_packed:
                message = (
                    "several layers or directions share one vector, whose layout only cuDNN defines"
                )
                self._context.remarks.warn(f"{message}; check the result on a GPU", site.where)
            results = op.write(site.builder(), self._writer.write)
            site.rewriter.replace(site.node, [each.value for each in results])

    def _sites(self, wanted: Callable[[Node], bool]) -> Iterator[_Site]:
        module = self._module
        analysis = analyze(module, self._context)
        fused = reachable_from(module, filter(is_tagged_lstm, module.functions))
        for function in analysis.functions:
            nodes = list(filter(wanted, live_nodes(module, function)))
            if nodes and function.name not in fused:
                uses = Uses(function)
                with Rewriter(module, function) as rewriter:
                    yield from (_Site(function, node, analysis, uses, rewriter) for node in nodes)

    def _lower_by_tag(self, site: _Site, callee: Function) -> bool:
        loops = [node for node in walk(callee) if node.op in WHILES]
        try:
            layer = from_tagged_call(site.function, site.node, callee, site.analysis, site.uses)
            check_tag(layer, callee, site.analysis, self._context)
        except NotRecurrentError as miss:
            if isinstance(miss, WrongTagError):
                message = f"'{callee.name}' is tagged as an LSTM, but {miss}"
                self._context.remarks.warn(f"{message}; it is written as ordinary ops", site.where)
                for loop in loops:
                    loop.attrs[_UNFUSABLE] = "its tag is wrong"
            if not loops:
                self._leave(site, Layer(site.name, "lstm", "unrolled", reason=str(miss)))
            return False
        self._replace(site, layer)
        return True

    def _lower_loop(self, site: _Site) -> None:
        if LAYER_NAME in site.node.attrs or not carries_state(site.node, site.analysis):
            return
        try:
            layer = from_loop(site.function, site.node, site.analysis, site.uses)
        except NotRecurrentError as miss:
            is_named = site.name in dict(self._writer.forms.by_layer)
            if is_named or reads_a_sequence(site.node, site.analysis):
                self._leave(site, Layer(site.name, "custom", "loop", reason=str(miss)))
        else:
            self._replace(site, layer, site.node.attrs.get(_UNFUSABLE, ""))

    def _leave(self, site: _Site, layer: Layer) -> None:
        if (asked := self._writer.forms.of(layer.name)) not in ("auto", "loop", SHARED, layer.form):
            raise refusal(layer.name, asked, layer.reason)
        self._writer.record(layer, site.where)

    def _replace(self, site: _Site, layer: Recurrence, unfusable: str = "") -> None:
        b = site.builder()
        outputs = self._writer.write(b, layer.with_boolean_mask(b), unfusable, site.where)
        for value, role in layer.readers.items():
            new = outputs[role].value
            if value.node is not site.node:
                site.rewriter.substitute(value.node, [new], [new.node])
            else:
                site.rewriter.redirect(value, new)
        # The old node read only constants, so nothing has to wait for it, and it can be removed.
        for node in walk(site.function) if site.uses.is_awaited(site.node) else ():
            node.controls = [control for control in node.controls if control is not site.node]
