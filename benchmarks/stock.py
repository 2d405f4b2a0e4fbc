"""The peer, the stock converter: `python -m benchmarks.stock MODEL OUT [--plain]`"""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def fixed_batch(model: Path) -> bytes:
    """Convert a model whose signature fixes the batch."""
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_saved_model(str(model))
    converter._experimental_default_to_single_batch_in_tensor_list_ops = True
    return converter.convert()


def in_mode(model: Path, mode: str | None, samples: Iterable[Any] = ()) -> bytes:
    """Convert a model in this mode, which is None for float, `dynamic` or `int8`."""
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_saved_model(str(model), ["serving_default"])
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if mode else []
    if mode == "int8":
        converter.representative_dataset = lambda: ([each[None]] for each in samples)
    return converter.convert()


def main(folder: str, target: str, plain: str = "") -> None:
    import tensorflow as tf

    if plain:  # The quicker way for a model that converts as it is.
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, ["serving_default"])
        Path(target).write_bytes(converter.convert())
        return
    model = tf.saved_model.load(folder)
    signature = model.signatures["serving_default"]
    specs = {
        name: tf.TensorSpec([1, *spec.shape[1:]], spec.dtype, name)
        for name, spec in signature.structured_input_signature[1].items()
    }
    function = tf.function(lambda **inputs: signature(**inputs), autograph=False)
    concrete = function.get_concrete_function(**specs)
    # With no object to save, it freezes the function, which is the quicker of its two ways.
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete])
    converter._experimental_default_to_single_batch_in_tensor_list_ops = True
    Path(target).write_bytes(converter.convert())


if __name__ == "__main__":
    main(*sys.argv[1:])
