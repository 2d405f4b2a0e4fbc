"""The load stage, and the state that all attempts at one model share."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from prelite.common.calls import Ports
from prelite.driver.context import new_context
from prelite.driver.options import CALIBRATED_MODES, Options
from prelite.driver.tflite_files import open_tflite
from prelite.formats import io
from prelite.formats.mlir.to_graph import DEFAULT_SIGNATURE
from prelite.formats.recognition import is_tflite_file
from prelite.formats.saved_model.cutting import cut
from prelite.formats.saved_model.port_order import put_in_order
from prelite.formats.saved_model.serving import chosen_signatures, keep_for_serving
from prelite.formats.saved_model.writer import write_saved_model
from prelite.formats.sources import Loading, Model, as_saved_model, is_graph
from prelite.samples import Stored
from prelite.workers.tensorflow import TENSORFLOW
from prelite_passes.analysis.inference import analyze
from prelite_passes.cleanup.simplify import Simplify
from prelite_passes.functions.trim import TrimLibrary
from prelite_passes.ir import Module
from prelite_passes.pipeline import PassManager
from prelite_passes.presets.for_tflite import PrepareForTflite
from prelite_passes.tflite.summary import quantization_mode

Progress = Callable[[str], object]


def quiet(stage: str) -> None:
    """Show no progress."""


@dataclass
class Workspace:
    model: Model
    options: Options
    """The options as the user gave them. An attempt may have others."""
    scratch: Path
    progress: Progress = quiet
    calibration: Stored | None = None
    inputs: Stored | None = None
    """The user's samples to verify with."""
    _loaded: tuple[Path, tuple[str, ...], dict[str, Ports]] | None = field(default=None, init=False)

    @cached_property
    def is_tflite(self) -> bool:
        return is_tflite_file(self.model)

    @cached_property
    def tflite(self) -> tuple[bytes, Module]:
        """The bytes and the module of a model that is a TFLite file. Neither may be changed."""
        assert isinstance(self.model, str | os.PathLike | bytes)
        return open_tflite(self.model)

    def load(self) -> Module:
        """Return the model as a SavedModel that the caller may change. It is exported only once."""
        options = self.options
        if self._loaded:
            folder, tags, order = self._loaded
            put_in_order(module := io.load(folder, tags=tags, trust=options.trust), order)
            return module
        loading = Loading(
            options.feeds, options.fetches, options.tags, options.custom_objects, options.trust
        )
        module = as_saved_model(self.model, self.scratch, loading)
        if is_cut := bool(options.feeds or options.fetches) and not is_graph(self.model):
            self._cut(module)
            write_saved_model(module, self.scratch / "cut")
        order = {k: Ports(tuple(s.inputs), tuple(s.outputs)) for k, s in module.signatures.items()}
        tags = tuple(module.origin.meta_graph.meta_info_def.tags)
        self._loaded = self.scratch / "cut" if is_cut else module.origin.folder, tags, order
        return self.load() if is_cut else module

    def _cut(self, module: Module) -> None:
        names = chosen_signatures(module, self.options.signatures, dense_only=False)
        if not self.options.signatures and DEFAULT_SIGNATURE in names:
            names = [DEFAULT_SIGNATURE]
        keep_for_serving(module, names)
        PassManager(PrepareForTflite.flattening()).run(module, context := new_context())
        for name in names:
            cut(analyze(module, context), name, self.options.feeds, self.options.fetches)
        keep_for_serving(module, names)
        Simplify().run(module, context)  # Redundant control edges would keep the cut nodes alive.
        keep_for_serving(module, names)
        TrimLibrary().run(module, context)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


@contextmanager
def open_workspace(
    model: Model,
    options: Options,
    progress: Progress = quiet,
    calibration: Stored | None = None,
    inputs: Stored | None = None,
) -> Iterator[Workspace]:
    if not (is_tflite := is_tflite_file(model)) or (options.is_calibrated and calibration):
        TENSORFLOW.start()
    if is_tflite:
        options.check_apply_to_tflite()
    with tempfile.TemporaryDirectory(prefix="prelite-") as scratch:
        workspace = Workspace(model, options, Path(scratch), progress, calibration, inputs)
        if is_tflite and options.io_type != "float32" and not options.quantize:
            mode = quantization_mode(workspace.tflite[1])  # Integer ports need no more than this.
            workspace.options = replace(
                options, quantize=mode if mode in CALIBRATED_MODES else None
            )
        workspace.options.check_port_type()
        yield workspace
