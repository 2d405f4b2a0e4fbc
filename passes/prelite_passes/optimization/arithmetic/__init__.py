"""Rewrites that compute a quantized op in floats, where XNNPACK is faster so."""
