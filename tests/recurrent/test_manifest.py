from dataclasses import replace

import numpy as np
import pytest

from prelite_passes.errors import PreliteError
from prelite_passes.recurrent.manifest import FusedLayer, Manifest


def layer(seed=0, hidden=((0, 0),), cell=((0, 0),)):
    random = np.random.default_rng(seed)
    weights = (random.normal(size=shape) for shape in [(3, 8), (2, 8), 8])
    return FusedLayer.describe("lstm", *weights, hidden, cell)


def test_a_manifest_survives_json():
    manifest = Manifest([layer(hidden=[[0.1, 2]]), replace(layer(1, cell=None), stateful=True)])
    assert Manifest.from_json(manifest.to_json()) == manifest


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1}', '{"format_version": 2}'])
def test_a_bad_manifest_is_refused(text):
    with pytest.raises(PreliteError, match="manifest"):
        Manifest.from_json(text)


def test_only_equal_weights_with_other_constant_states_are_confusable():
    assert layer().confusable_with(layer(cell=[[1, 0]]))
    assert not layer().confusable_with(layer())
    assert not layer().confusable_with(layer(1, cell=[[1, 0]]))
    assert not layer().confusable_with(layer(cell=None))
