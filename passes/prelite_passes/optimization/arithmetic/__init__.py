"""Rewrites that compute a quantized op in floats, where that is faster in XNNPACK."""
