import gc
import os

import pytest

# Tests that build a model import TensorFlow themselves; it reads these when it loads.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
# The models are tiny, and idle threads spin on the cores that the other test process needs.
os.environ.update(TF_NUM_INTRAOP_THREADS="1", OPENBLAS_NUM_THREADS="1")


def pytest_collection_finish():
    """By now TensorFlow is imported, whose objects each collection of garbage would walk."""
    gc.freeze()


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    from fixtures.stock import convert

    return lambda *owned, **signatures: convert(
        tmp_path_factory.mktemp("model"), *owned, **signatures
    )
