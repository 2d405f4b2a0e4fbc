"""This package checks that a TFLite file computes what its source model does."""
