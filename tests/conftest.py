import os

import pytest

# Tests that build a model import TensorFlow themselves; it reads these when it loads.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    from fixtures.stock import convert

    return lambda *owned, **signatures: convert(
        tmp_path_factory.mktemp("model"), *owned, **signatures
    )
