"""Jobs that import TensorFlow. They run in the worker process only."""
