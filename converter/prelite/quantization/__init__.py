"""Calibrating a float file, and choosing how to quantize it so that it stays accurate."""
