"""Audio spectrograms and mel-frequency cepstral coefficients."""

import math

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.lowering.complex import parts
from prelite_passes.lowering.windows import Window
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    floats,
    lowers,
    usual,
)


@lowers(
    "AudioSpectrogram",
    because=LACKING,
    examples=[
        example(
            usual(90, 2, least=20), window_size=20, stride=7, magnitude_squared=each, absolute=1e-4
        )
        for each in (False, True)
    ],
)
def spectrogram(
    b: Builder, audio: Expr, *, window_size: int, stride: int, magnitude_squared: bool
) -> Expr:
    """Applies a Hann window to each frame, pads it to a power of two, and takes its real FFT."""
    channels = audio.size(1)
    signal, count = b.transpose(audio, [1, 0]), (audio.size(0) - window_size + stride) // stride
    # Whole blocks are far quicker to gather than samples.
    block = math.gcd(window_size, stride)
    blocks = audio.size(0) // block
    signal = b.reshape(signal[:, : blocks * block], [channels, blocks, block])
    frames, _ = Window(window_size // block, stride // block).gather(b, signal, 1, None)
    hann = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(window_size) / window_size)
    length = 1 << (window_size - 1).bit_length()
    frames = b.pad(
        b.reshape(frames, [channels, count, window_size]) * hann, 2, 0, length - window_size
    )
    real, imaginary = parts(b, b.op("RFFT", frames, [length]))
    power = b.square(real) + b.square(imaginary)
    return power if magnitude_squared else b.sqrt(power)


def _filter_bank(bins: int, rate: float, count: int, lowest: float, highest: float) -> Array:
    """Returns `count` triangular filters, evenly spaced on the mel scale, as [bins, count]."""
    hertz_per_bin = 0.5 * rate / (bins - 1)
    corners = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), count + 2)
    indices = np.arange(bins)
    mel = np.log1p(indices * hertz_per_bin / 700)[:, None]
    is_in_band = (indices >= int(1.5 + lowest / hertz_per_bin)) & (
        indices <= int(highest / hertz_per_bin)
    )
    triangles = 1 - np.abs(mel - corners[1:-1]) / (corners[1] - corners[0])
    return np.asarray(triangles.clip(0) * is_in_band[:, None])


@lowers(
    "Mfcc",
    because=LACKING,
    needs="a constant sample rate",
    examples=[
        example(usual(2, 3, 129, low=0), 16000, absolute=1e-5),
        example(
            floats(2, 3, 65, low=0, high=9),
            8000,
            filterbank_channel_count=9,
            dct_coefficient_count=9,
            lower_frequency_limit=99.0,
            absolute=1e-4,
        ),
    ],
)
def mfcc(
    b: Builder,
    power: Expr,
    rate: Expr,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Expr:
    """Computes the DCT-II of log(sqrt(power) @ filter bank)."""
    bins, count = power.need_size(-1, "the number of bins"), filterbank_channel_count
    ends = lower_frequency_limit, upper_frequency_limit
    bank = _filter_bank(bins, float(rate.need_constant("its sample rate")), count, *ends)
    cosines = np.cos(
        np.outer(np.arange(count) + 0.5, np.arange(dct_coefficient_count)) * np.pi / count
    )
    return b.log(b.maximum(b.sqrt(power) @ bank, 1e-12)) @ (cosines * math.sqrt(2 / count))
