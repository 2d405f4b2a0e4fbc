import numpy as np
import tensorflow as tf

import prelite
from fixtures import oracle
from fixtures.modules import save


def test_a_product_with_zero_keeps_its_open_shape(tmp_path):
    def function(x):
        return {"scalar": tf.exp(x * 0.0), "wider": tf.cos(np.zeros(5, "f") * x[:, :1]), "x": x + 1}

    model = save(tmp_path / "model", serving_default=(function, {"x": tf.TensorSpec([None, 3])}))
    calls = [{"x": oracle.normal(batch, 3)} for batch in (1, 4)]
    oracle.assert_matches(prelite.convert(model, verify=False).content, oracle.source(model), calls)
