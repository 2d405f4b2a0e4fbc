"""TF-dialect MLIR text."""
