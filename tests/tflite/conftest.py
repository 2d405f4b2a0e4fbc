from dataclasses import dataclass

import numpy as np
import pytest

from fixtures import modules
from prelite.preparation import InputSpec
from prelite.tflite.source import Source
from prelite.tflite.verification import Verification, verify
from prelite.worker import TENSORFLOW


@dataclass
class Stock:
    """A SavedModel, and what the stock converter makes of it with no pass and no cure."""

    source: Source
    specs: dict[str, dict[str, InputSpec]]
    content: bytes

    def verify(self, content: bytes | None = None) -> Verification:
        return verify(content or self.content, self.source, self.specs)


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    def build(variables=(), **signatures: modules.Signature) -> Stock:
        folder = modules.save(tmp_path_factory.mktemp("model"), variables, **signatures)
        specs = {
            name: {
                key: InputSpec(np.dtype(spec.dtype.as_numpy_dtype), tuple(spec.shape), None, None)
                for key, spec in inputs.items()
            }
            for name, (_, inputs) in signatures.items()
        }
        options = {"allow_custom_ops": True, "allow_flex": False, "op_homes": {}}
        content = TENSORFLOW.call("converter.convert", folder, ["serve"], list(specs), **options)
        return Stock(Source(folder, ("serve",)), specs, content)

    TENSORFLOW.start()
    return build
