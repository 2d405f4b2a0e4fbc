from dataclasses import replace

import pytest
import tensorflow as tf

from fixtures import modules
from fixtures.modules import weights
from prelite.common.calls import Call, SavedGraph
from prelite.verification.candidate import Candidate
from prelite.verification.reference import Source
from prelite.verification.result import MismatchError
from prelite.verification.verify import Verifier
from prelite_passes.errors import PreliteError

SEQUENCE = {"x": tf.TensorSpec([None, None, 2])}


def shapes(verification, name="x"):
    return [call.input_shapes[name] for call in verification.calls]


@pytest.fixture(scope="module")
def summed(stock):
    return stock(main=(lambda x: tf.reduce_sum(tf.sigmoid(x), 1), SEQUENCE))


@pytest.fixture
def against(summed, tmp_path):
    """Verify the file of `summed` against another function."""

    def run(function, **options):
        source = Source(SavedGraph(modules.save(tmp_path, main=(function, SEQUENCE)), ("serve",)))
        return Verifier(source, summed.specs, **options).verify(Candidate(summed.content))

    return run


def test_a_faithful_file_passes_with_figures(summed):
    result = summed.verify()
    assert (result.status, result.reference, result.notes) == ("passed", "original", [])
    assert [shape[0] for shape in shapes(result)] == [1, 1, 3, 3, 1, 3, 1, 1]
    assert result.worst.error < 1e-5 < result.worst.limit < 1e-3


def test_a_dropped_mask_is_caught(against):
    def masked(x):
        mask = tf.cast(tf.reduce_any(x != 0, 2, keepdims=True), x.dtype)
        return tf.reduce_sum(tf.sigmoid(x) * mask, 1)

    with pytest.raises(MismatchError, match=r"call [456]"):
        against(masked)


def test_real_samples_of_one_row_show_a_mixed_up_batch(against):
    samples = {"main": [Call("main", {"x": weights(1, 4, 2, seed=n)}) for n in range(5)]}
    with pytest.raises(MismatchError, match=r"call 6 \(x \[5, 4, 2\]\)"):
        against(lambda x: tf.reduce_sum(tf.sigmoid(x[::-1]), 1), samples=samples)


def test_a_file_that_takes_only_one_batch_is_caught(stock, summed):
    single = stock(main=(lambda x: tf.reduce_sum(tf.sigmoid(tf.squeeze(x, 0)), 0)[None], SEQUENCE))
    with pytest.raises(MismatchError, match=r"call 3 \(x \[3, 7, 2\]\)"):
        summed.verify(single.content)

    # Where the source is no better, that is no fault of the file.
    result = single.verify()
    assert {shape[0] for shape in shapes(result)} == {1}
    assert "left out 2 calls" in result.notes[0]


def test_sizes_grow_until_the_source_takes_them(stock):
    model = stock(main=(lambda x: tf.nn.conv1d(x, weights(20, 2, 3), 1, "VALID"), SEQUENCE))
    assert {shape[1] for shape in shapes(model.verify())} == {32, 48}


def test_an_open_dimension_follows_one_that_another_input_fixes(stock):
    specs = {"x": tf.TensorSpec([None, 2]), "y": tf.TensorSpec([4, 2])}
    model = stock(main=(lambda x, y: tf.concat([x, y], 1), specs))
    assert set(shapes(model.verify())) == {(4, 2)}


def test_values_turn_positive_for_a_source_that_needs_it(stock):
    result = stock(main=(lambda x: tf.math.log(x), {"x": tf.TensorSpec([2, 3])})).verify()
    assert [call.outputs[0].values for call in result.calls] == [6] * 5 + [0]


def test_nothing_to_compare_is_not_a_pass(stock):
    model = stock(main=(lambda x: tf.exp(tf.abs(x) + 1000), {"x": tf.TensorSpec([2])}))
    result = model.verify()
    assert (result.status, "not finite on any call" in result.notes[0]) == ("partial", True)


def test_a_source_that_rejects_everything_is_not_a_pass(against):
    result = against(lambda x: tf.reshape(x, [13]))
    assert (result.status, result.calls) == ("partial", [])
    assert "rejects every generated input" in result.notes[0]


def test_inputs_of_every_type(stock):
    def function(ids, flags, words, scalar):
        picked = tf.gather(weights(4, 2), ids)
        return {"picked": picked * scalar, "not": ~flags, "words": tf.reshape(words, [3, 2])}

    specs = {
        "ids": tf.TensorSpec([None, 3], tf.int64),
        "flags": tf.TensorSpec([None, 3], tf.bool),
        "words": tf.TensorSpec([2, 3], tf.string),
        "scalar": tf.TensorSpec([]),
    }
    assert stock(main=(function, specs)).verify().status == "passed"


def test_state_in_variables_starts_fresh_each_time(stock):
    total = tf.Variable(weights(2))
    model = stock(total, main=(lambda x: total.assign_add(x) * 2, {"x": tf.TensorSpec([2])}))
    assert model.verify() == model.verify()


def test_a_signature_that_cannot_run_here_is_not_called_verified(stock):
    x = {"x": tf.TensorSpec([2])}
    model = stock(custom=(lambda x: tf.math.erfc(x), x), plain=(lambda x: x * 2, x))
    result = model.verify()
    assert result.status == "partial"
    assert {call.signature for call in result.calls} == {"plain"}
    assert replace(model, specs={"custom": model.specs["custom"]}).verify().status == "skipped"


def test_the_prepared_model_stands_in_for_one_with_no_cpu_kernel(against, summed):
    def on_gpu(x):
        state = tf.zeros([1, 1, 2])
        return tf.raw_ops.CudnnRNN(input=x, input_h=state, input_c=state, params=weights(48))[0]

    result = against(on_gpu, fallback=summed.source)
    assert (result.status, result.reference) == ("passed", "prepared")
    assert "CudnnRNN" in result.notes[0]
    with pytest.raises(PreliteError, match="cannot run the model here"):
        against(on_gpu)
