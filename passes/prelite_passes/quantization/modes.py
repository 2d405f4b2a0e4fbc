"""The quantization modes that round activations too, and so need calibration."""

from typing import Literal

ActivationType = Literal["int8", "int16"]

CALIBRATED_MODES: dict[str, ActivationType] = {"int8": "int8", "int16x8": "int16"}
"""Each mode, with the type of its activations."""
