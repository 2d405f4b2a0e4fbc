"""`prelite.convert`: from a TensorFlow model to a verified TFLite file."""

from collections.abc import Mapping, Sequence

from prelite.driver.conversion import Conversion, run_conversion
from prelite.driver.options import CustomObjects, Options, PerChannel
from prelite.driver.workspace import Progress, open_workspace, quiet
from prelite.formats.sources import Model
from prelite.formats.word_lists import WordList
from prelite.samples import Data, read_arrays


def convert(
    model: Model,
    *,
    batch_size: int | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    signatures: Sequence[str] | None = None,
    recurrent: str = "auto",
    streaming: bool = False,
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
    tags: str | Sequence[str] = (),
    custom_objects: CustomObjects = None,
    allow_custom_ops: bool = False,
    allow_flex: bool = False,
    quantize: str | None = None,
    calibration: Data | None = None,
    inputs: Data | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    sample_rate: int | None = None,
    metadata: bool = False,
    labels: WordList | None = None,
    vocabulary: WordList | None = None,
    quantize_io: bool = False,
    io_type: str | None = None,
    keep_float: str | Sequence[str] = "auto",
    state: str = "ports",
    optimize: bool = True,
    strip: bool = False,
    tolerance: float | None = None,
    runtime: str = "interpreter",
    oldest_runtime: str | None = None,
    keep_composites: bool = False,
    verify: bool = True,
    trust: bool = False,
    progress: Progress = quiet,
) -> Conversion:
    """Convert the model at a path, or a Keras model, a `tf.Module` or a function.

    The options are those of `prelite convert`; `progress` is told each stage as it begins. Raises
    `PreliteError` if the model does not convert, or if the result does not match it.
    """
    options = Options.of(
        batch_size=batch_size,
        input_shapes=input_shapes,
        signatures=signatures,
        recurrent=recurrent,
        streaming=streaming,
        state=state,
        optimize=optimize,
        strip=strip,
        feeds=feeds,
        fetches=fetches,
        tags=tags,
        custom_objects=custom_objects,
        allow_custom_ops=allow_custom_ops,
        allow_flex=allow_flex,
        quantize=quantize,
        quantize_io=quantize_io,
        io_type=io_type,
        keep_float=keep_float,
        tolerance=tolerance,
        runtime=runtime,
        oldest_runtime=oldest_runtime,
        keep_composites=keep_composites,
        verify=verify,
        trust=trust,
        mean=mean,
        std=std,
        sample_rate=sample_rate,
        metadata=metadata or sample_rate is not None,
        labels=labels,
        vocabulary=vocabulary,
    )
    arrays = (None if each is None else read_arrays(each) for each in (calibration, inputs))
    with open_workspace(model, options, progress, *arrays) as workspace:
        return run_conversion(workspace)
