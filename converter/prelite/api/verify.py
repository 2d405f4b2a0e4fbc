"""`prelite.verify`: compare any TFLite file with its source."""

from collections.abc import Mapping, Sequence

from prelite.driver.metadata import has_int32_ids
from prelite.driver.options import CustomObjects, Options, PerChannel
from prelite.driver.tflite_files import File, open_tflite
from prelite.driver.verifying import verify_file
from prelite.driver.workspace import Progress, open_workspace, quiet
from prelite.formats.sources import Model
from prelite.samples import Data, read_arrays
from prelite.verification.result import Verification


def verify(
    model: Model,
    file: File,
    *,
    inputs: Data | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    sample_rate: int | None = None,
    tolerance: float | None = None,
    runtime: str = "interpreter",
    batch_size: int | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    signatures: Sequence[str] | None = None,
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
    tags: str | Sequence[str] = (),
    custom_objects: CustomObjects = None,
    trust: bool = False,
    streaming: bool = False,
    progress: Progress = quiet,
) -> Verification:
    """Run the model and the file on `inputs`, or on generated inputs, and compare their outputs.

    `model` may be a TFLite file too. Raises `PreliteError` unless the two agree.
    """
    content, module = open_tflite(file)
    options = Options.of(
        batch_size=batch_size,
        input_shapes=input_shapes,
        feeds=feeds,
        fetches=fetches,
        tags=tags,
        custom_objects=custom_objects,
        runtime=runtime,
        tolerance=tolerance,
        trust=trust,
        mean=mean,
        std=std,
        sample_rate=sample_rate,
        streaming=streaming,
        signatures=signatures,
        int32_ids=has_int32_ids(module),
    )
    arrays = None if inputs is None else read_arrays(inputs)
    with open_workspace(model, options, progress, inputs=arrays) as workspace:
        return verify_file(workspace, content, module)
