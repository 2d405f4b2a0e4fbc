from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import oracle
from fixtures.modules import save, weights

DENOISER = Path(__file__).parents[3] / "shared/models/dtln_denoiser"


def masked_spectrum(x):
    spectrum = tf.signal.rfft(x)
    size, phase = tf.abs(spectrum) * tf.sigmoid(weights(9)), tf.math.angle(spectrum)
    return tf.signal.irfft(tf.cast(size, tf.complex64) * tf.exp(1j * tf.cast(phase, tf.complex64)))


def arithmetic(x):
    z = tf.complex(x, x[:1] + 2)
    w = tf.concat([z * z - (1 + 2j), tf.math.conj(z) / (z + 9)], -1)[:, ::3]
    return tf.stack([tf.math.real(w), tf.math.imag(w), tf.abs(w), tf.math.angle(w)])


def transforms(length, inverse_length):
    def function(x):
        spectrum = tf.signal.rfft(x, [length])
        turned = spectrum * tf.complex(*weights(2, length // 2 + 1))
        return {"size": tf.abs(spectrum), "back": tf.signal.irfft(turned, [inverse_length])}

    return function


CASES = {
    "masked_spectrum": masked_spectrum,
    "arithmetic": arithmetic,
    "power_of_two": transforms(16, 16),
    "padded": transforms(32, 20),
    "cut_and_odd": transforms(11, 13),
    "one_axis": lambda x: transforms(12, 16)(x[0]),
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    signatures = {name: (case, {"x": tf.TensorSpec([None, 16])}) for name, case in CASES.items()}
    model = save(tmp_path_factory.mktemp("complex") / "model", **signatures)
    return model, prelite.convert(model, verify=False).content


@pytest.mark.parametrize("name", CASES)
def test_builtin_ops_give_tensorflows_numbers(converted, name):
    model, content = converted
    calls = [{"x": oracle.normal(batch, 16)} for batch in (1, 3)]
    oracle.assert_matches(content, oracle.source(model, name), calls, name)


@pytest.mark.skipif(not DENOISER.exists(), reason="the public denoiser is not beside the project")
def test_a_real_denoiser_follows_tensorflow_from_call_to_call():
    content = prelite.convert(DENOISER, verify=False).content
    time = np.arange(128 * 24) / 16000
    sound = (0.3 * np.sin(2 * np.pi * 220 * time) + 0.05 * oracle.normal(len(time))).astype("f")
    calls = [{"input_1": sound[None, start : start + 512]} for start in range(0, 128 * 20, 128)]
    oracle.assert_matches(content, oracle.source(DENOISER), calls, limit=1e-3)
