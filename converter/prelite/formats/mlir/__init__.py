"""Reading and writing MLIR text in TensorFlow's dialects."""
