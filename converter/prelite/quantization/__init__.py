"""Calibration, and the quantizer's input."""
