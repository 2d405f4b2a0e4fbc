"""What the worker imports first: TensorFlow, without the Keras that few jobs need."""

import importlib
import sys

# TensorFlow imports Keras, and with it SciPy, only if it can. A job that needs it imports it.
sys.modules["keras"] = None  # type: ignore[assignment]
try:
    importlib.import_module("tensorflow")
finally:
    del sys.modules["keras"]
