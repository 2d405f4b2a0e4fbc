"""Translating the StableHLO of a model from JAX into TensorFlow's ops."""
