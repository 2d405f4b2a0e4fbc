"""The load stage, and all else that stays the same from one attempt at a model to the next."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from prelite.common.calls import Tensors
from prelite.driver.options import Options
from prelite.formats import io
from prelite.formats.sources import Model, as_saved_model
from prelite.workers.tensorflow import TENSORFLOW
from prelite_passes.ir import Module

Progress = Callable[[str], object]


def quiet(stage: str) -> None:
    """The progress that shows nothing."""


@dataclass
class Workspace:
    model: Model
    options: Options
    """As the user gave them."""
    scratch: Path
    progress: Progress = quiet
    calibration: Tensors | None = None
    inputs: Tensors | None = None
    """To verify with."""
    _folder: Path | None = field(default=None, init=False)

    def load(self) -> Module:
        """The model as a SavedModel, for the caller to change. It is exported only once."""
        if self._folder:
            return io.load(self._folder)
        module = as_saved_model(self.model, self.scratch, self.options.feeds, self.options.fetches)
        self._folder = module.origin.folder
        return module

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


@contextmanager
def open_workspace(
    model: Model,
    options: Options,
    progress: Progress = quiet,
    calibration: Tensors | None = None,
    inputs: Tensors | None = None,
) -> Iterator[Workspace]:
    TENSORFLOW.start()
    with tempfile.TemporaryDirectory(prefix="prelite-") as scratch:
        yield Workspace(model, options, Path(scratch), progress, calibration, inputs)
