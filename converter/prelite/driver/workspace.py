"""The load stage, and the state that all attempts at one model share."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from prelite.common.calls import Ports
from prelite.driver.flattening import flatten
from prelite.driver.options import Options
from prelite.driver.text_inputs import ids_of_other_types
from prelite.driver.tflite_files import open_tflite
from prelite.formats import io
from prelite.formats.mlir.to_graph import DEFAULT_SIGNATURE
from prelite.formats.recognition import is_tflite_file
from prelite.formats.saved_model.cutting import Places, cut
from prelite.formats.saved_model.port_order import put_in_order
from prelite.formats.saved_model.serving import chosen_signatures, keep_for_serving
from prelite.formats.saved_model.tables import freeze_tables
from prelite.formats.saved_model.tokenizers import take_as_int32, tokenizer_before
from prelite.formats.saved_model.vocabularies import embed_vocabularies
from prelite.formats.saved_model.writer import write_saved_model
from prelite.formats.sources import Loading, Model, as_saved_model, is_graph
from prelite.formats.word_lists import Tokenizer
from prelite.samples import Stored
from prelite.workers.tensorflow import TENSORFLOW
from prelite_passes.analysis.fingerprint import equal_signatures
from prelite_passes.analysis.inference import analyze
from prelite_passes.cleanup.input_shapes import NO_SHAPES
from prelite_passes.cleanup.simplify import Simplify
from prelite_passes.functions.trim import TrimLibrary
from prelite_passes.ir import Module
from prelite_passes.ir.tfl.signatures import EntryPoint, signatures_of
from prelite_passes.ir.types import STRING
from prelite_passes.quantization.modes import CALIBRATED_MODES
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
    cut_tokenizer: Tokenizer | None = field(default=None, init=False)
    """The tokenizer that `--feed` has cut off. It is known once the model is loaded."""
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
        module = self._reload() if self._loaded else self._load()
        if self.options.metadata and not self.options.signatures:
            for alias in equal_signatures(module):
                del module.signatures[alias]
        return module

    def _reload(self) -> Module:
        assert self._loaded
        folder, tags, order = self._loaded
        put_in_order(module := io.load(folder, tags=tags, trust=self.options.trust), order)
        return module

    def _load(self) -> Module:
        options = self.options
        loading = Loading(
            options.feeds,
            options.fetches,
            options.tags,
            options.custom_objects,
            options.trust,
            # A stream is verified against the source's run over many more steps than one call has.
            NO_SHAPES if options.streaming else options.input_shapes,
        )
        module = as_saved_model(self.model, self.scratch, loading)
        self._remember(module, module.origin.folder)
        if (options.feeds or options.fetches) and not is_graph(self.model):
            self._cut(module)
            module = self._saved(module)
        has_tokenizer = options.vocabulary or self.cut_tokenizer
        if options.int32_ids or (options.is_for_mediapipe and has_tokenizer):
            module = self._with_int32_ids(module)
        return module

    def _remember(self, module: Module, folder: Path) -> None:
        order = {k: Ports(tuple(s.inputs), tuple(s.outputs)) for k, s in module.signatures.items()}
        self._loaded = folder, tuple(module.origin.meta_graph.meta_info_def.tags), order

    def _saved(self, module: Module) -> Module:
        """Make this changed module the source from now on."""
        write_saved_model(module, folder := self.new_folder())
        self._remember(module, folder)
        return self._reload()

    def _with_int32_ids(self, module: Module) -> Module:
        """Keras takes ids as int64 or float32, and MediaPipe's tokenizers give int32."""
        names = chosen_signatures(module, self.options.signatures)
        keep_for_serving(copy := self._reload(), names)
        if not (ports := ids_of_other_types(copy)):
            return module
        keep_for_serving(module, names)
        take_as_int32(module, dict.fromkeys(module.signatures[s].inputs[k] for s, k in ports))
        keep_for_serving(module, names)
        return self._saved(module)

    def _cut(self, module: Module) -> None:
        names = chosen_signatures(module, self.options.signatures, dense_only=False)
        if not self.options.signatures and DEFAULT_SIGNATURE in names:
            names = [DEFAULT_SIGNATURE]
        keep_for_serving(module, names)
        context = flatten(module)
        inputs = module.signatures[names[0]].inputs.values()
        if self.options.feeds and any(value.type.dtype == STRING for value in inputs):
            self.cut_tokenizer = self._tokenizer_before_feeds(names[0])
        for name in names:
            cut(analyze(module, context), name, self.options.feeds, self.options.fetches)
        keep_for_serving(module, names)
        Simplify().run(module, context)  # Redundant control edges would keep the cut nodes alive.
        keep_for_serving(module, names)
        TrimLibrary().run(module, context)

    def _tokenizer_before_feeds(self, name: str) -> Tokenizer | None:
        keep_for_serving(module := self._reload(), [name])
        context = flatten(module)
        embed_vocabularies(module, context)
        freeze_tables(module, context)
        places = Places(module, module.signatures[name])
        fed = (pair for each in self.options.feeds for pair in places.find(each, "feed").items())
        return tokenizer_before(module, dict(fed))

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
        if is_tflite and options.metadata and not options.signatures:
            names = _one_name_each(signatures_of(workspace.tflite[1]))
            workspace.options = replace(workspace.options, signatures=names)
        workspace.options.check_port_type()
        yield workspace


def _one_name_each(entries: Mapping[str, EntryPoint]) -> tuple[str, ...]:
    """Of several names for one signature, the default one or else the first."""
    names = sorted(entries, key=lambda name: name != DEFAULT_SIGNATURE)
    return tuple(k for k in entries if k == next(n for n in names if entries[n] == entries[k]))
