"""Wrong files that must not pass, and right ones that must, through the public functions."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import loops, modules, oracle, spoiling
from fixtures.modules import weights
from prelite.cli.main import main
from prelite_passes.tflite import fused_lstms

ROW = [1, 32]


@pytest.fixture
def save(tmp_path_factory):
    def write(function, shape=ROW, **more):
        specs = {"x": tf.TensorSpec(shape), **more}
        return modules.save(tmp_path_factory.mktemp("model"), serving_default=(function, specs))

    return write


def net(head, seed=0, scale=1):
    return lambda x: head(tf.tanh(x @ (weights(32, 24, seed=seed) / scale)) @ weights(24, 16))


def check(model, **options):
    verification = prelite.convert(model, **options).report.verification
    return verification, " ".join(verification.notes)


def status_of(model, content):
    try:
        return prelite.verify(model, content).status
    except prelite.PreliteError:
        return "failed"


HEADS = {
    "masked": lambda y: y + np.float32([-1e9] + [0] * 15),
    "offset": lambda y: y + 101325,
    "threshold": lambda y: tf.cast(y > 4, tf.int32),
    "argmax": lambda y: tf.argmax(y, -1),
    "saturated": lambda y: tf.sigmoid(y + 100),
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_other_weights_fail_behind(save, head):
    result = prelite.convert(save(net(head)))
    assert result.report.verification.status == "passed"
    assert status_of(save(net(head, seed=1)), result.content) == "failed"


def test_the_tensor_before_each_lossy_op_is_compared(save):
    def function(x):
        small = tf.sin(x) / 4 + 0.25
        large = small + np.float32([1000] + [0] * 31)
        return {
            "Softmax": tf.nn.softmax(large),
            "Sigmoid": tf.reshape(tf.sigmoid(small + 100), [4, 8]),
            "Tanh": tf.tanh(small + 100),
            "ArgMax": tf.cast(tf.argmax(large, -1), tf.float32),
            "ArgMin": tf.argmin(-large, -1),
            "Round": tf.round(small / 2),
            "Floor": tf.floor(small + 0.25),
        }

    verification, notes = check(save(function))
    compared = re.findall(r"(\w+) hardly varies [^:]* before its \1 was compared", notes)
    assert verification.status == "passed"
    assert compared == ["ArgMax", "ArgMin", "Floor", "Round", "Sigmoid", "Softmax", "Tanh"]


def test_tensors_before_different_lossy_ops_are_not_held_against_the_file(save):
    """Both functions give 1 for every input, so the file is not wrong."""
    content = prelite.convert(save(lambda x: tf.tanh(tf.sin(x) + 50)), verify=False).content
    assert status_of(save(lambda x: tf.sigmoid(tf.sin(x) + 100)), content) == "partial"


def test_an_output_that_shows_nothing_is_partial_and_the_file_is_written(save, tmp_path, capsys):
    model = save(net(lambda y: y > 1e4))
    assert main(["convert", str(model), "-o", str(tmp_path / "m.tflite")]) == 0
    summary = capsys.readouterr().out
    assert re.search(r"^partial .*\n.*output_0 hardly varies.*--inputs", summary, re.M)
    assert (tmp_path / "m.tflite").exists()


def test_sizes_and_scales_come_from_the_graph(save):
    def network(x):
        x = x / 255
        for _ in range(3):
            x = tf.nn.conv2d(x, weights(5, 5, 3, 3), 2, "VALID")
        return tf.reduce_mean(x, [1, 2])

    calls = check(save(network, [1, None, None, 3]))[0].calls
    assert {call.input_shapes["x"][1] for call in calls} == {32, 40}

    def behind_a_threshold(x):
        return tf.nn.relu(x / 255 - 0.4) @ weights(32, 4)

    verification, notes = check(save(behind_a_threshold))
    assert (verification.status, len(verification.calls), notes) == ("passed", 7, "")


def test_a_table_of_positions_is_used_to_its_end(save):
    model = save(lambda x: x + tf.gather(weights(11, 2), tf.range(tf.shape(x)[1])), [1, None, 2])
    assert {call.input_shapes["x"][1] for call in check(model)[0].calls} == {1, 5, 11}


def test_audio_gets_whole_frames(save):
    def spotter(seed):
        spectrum = lambda x: tf.reduce_sum(tf.abs(tf.signal.stft(x, 64, 32)), 1)  # noqa: E731
        return save(lambda x: spectrum(x) @ weights(33, 4, seed=seed), [1, None])

    assert status_of(spotter(1), prelite.convert(spotter(0)).content) == "failed"


def test_a_branch_is_reached_or_reported(save):
    def model(test):
        return save(lambda x: tf.cond(test(x), lambda: tf.sin(x), lambda: x + 1, name="rare"), [8])

    assert check(model(lambda x: tf.reduce_min(x) > 20))[1] == ""
    notes = check(model(lambda x: tf.reduce_all(tf.sin(x * 977) > 0.999)))[1]
    assert re.search("no call ran the true branch of '.*rare'", notes)


def test_a_loop_that_silence_never_ends_is_no_obstacle(save):
    def doubled(x):
        return tf.while_loop(lambda y: tf.reduce_max(tf.abs(y)) < 50, lambda y: [y * 2], [x])[0]

    assert check(save(doubled))[0].status == "passed"


def test_real_inputs_verify_a_narrow_domain(save):
    model = save(lambda x: tf.sqrt(x - 200) * tf.sqrt(201 - x), [1, 4])
    assert check(model)[0].status == "partial"
    rows = np.random.default_rng(0).uniform(200, 201, (6, 4))
    verification, _ = check(model, inputs={"x": rows})
    assert (verification.status, len(verification.calls)) == ("passed", 6)
    assert prelite.inspect(model, inputs={"x": rows}).blockers == []


def test_bad_inputs_are_refused_before_the_conversion(save):
    stages = []
    with pytest.raises(prelite.PreliteError, match="'x' has shape"):
        prelite.convert(save(net(tf.tanh)), inputs={"x": np.ones((3, 5))}, progress=stages.append)
    assert stages == ["preparing"]


def test_noise_is_left_out_only_where_the_source_has_it(save):
    def model(scale):
        def function(x, training):
            noisy = tf.cond(training, lambda: x + tf.random.normal(ROW, seed=1), lambda: x * scale)
            return {"noisy": noisy, "plain": tf.tanh(x)}

        return save(function, training=tf.TensorSpec([], tf.bool))

    result = prelite.convert(model(2))
    verification = result.report.verification
    assert (verification.status, "noisy is random" in verification.notes[0]) == ("passed", True)
    assert status_of(model(3), result.content) == "failed"


def chaotic(x):
    states = [x]
    for _ in range(40):
        states.append(tf.tanh(states[-1] @ (4 * weights(32, 32))))
    return tf.stack(states, 1)


def tied(x):
    first = x @ weights(32, 64)
    return tf.argmax(tf.stack([first, (x * 3) @ weights(32, 64) / 3, first * 0], -1), -1)


@pytest.mark.parametrize("function", [chaotic, tied])
def test_what_rounding_explains_passes_with_a_note(save, function):
    verification, notes = check(save(function))
    assert (verification.status, "rounding" in notes) == ("passed", True)


def test_channels_first_is_checked_against_the_original(save):
    model = save(
        lambda x: tf.nn.max_pool2d(x * weights(2, 1, 1), 2, 2, "VALID", "NCHW"), [1, 2, 6, 6]
    )
    verification, notes = check(model)
    assert (verification.status, verification.reference) == ("passed", "original")
    assert "oneDNN" in notes


def test_a_stub_is_noted_and_what_it_is_given_is_checked(tmp_path):
    numbers = dict.fromkeys(["max_detections", "max_classes_per_detection", "num_classes"], "i: 2")
    scales = ["nms_score_threshold", "nms_iou_threshold", *(f"{axis}_scale" for axis in "yxhw")]
    options = numbers | dict.fromkeys(scales, "f: 0.5") | {"use_regular_nms": "b: false"}
    attrs = " ".join(f'attr {{ key: "{k}" value {{ {v} }} }}' for k, v in options.items())
    stub = tf.function(
        lambda *_: tuple(tf.constant(0.0, name=name) for name in "abcd"),
        experimental_implements=f'name: "TFLite_Detection_PostProcess" {attrs}',
        autograph=False,
    )

    def detector(name, activation):
        specs = {"b": tf.TensorSpec([1, 8, 4]), "s": tf.TensorSpec([1, 8, 3])}
        anchors = np.abs(weights(8, 4)) + 0.1
        function = lambda b, s: stub(b, activation(s), tf.constant(anchors))  # noqa: E731
        return modules.save(tmp_path / name, serving_default=(function, specs))

    result = prelite.convert(detector("right", tf.sigmoid), allow_custom_ops=True)
    assert result.report.verification.status == "partial"
    assert "its inputs match" in result.report.verification.notes[0]
    assert status_of(detector("other", tf.tanh), result.content) == "failed"


def test_padded_nms_gets_boxes(save):
    def suppress(x, s):
        return tf.image.non_max_suppression_padded(x, s, 4, 0.3, 0.2, True)

    assert check(save(suppress, [8, 4], s=tf.TensorSpec([8])))[0].status == "passed"


def test_a_failure_names_its_first_node_and_its_worst_call(save):
    def layers(seed):
        def function(x):
            for number in range(4):
                x = tf.matmul(x, weights(32, 32, seed=number * (seed if number == 2 else 1)))
                x = tf.tanh(x, name=f"layer{number}")
            return x

        return save(function)

    with pytest.raises(prelite.PreliteError, match=r"differs is '.*MatMul_2' \(MatMul\)") as caught:
        prelite.verify(layers(1), prelite.convert(layers(9), verify=False).content)
    excess = [call.outputs[0].excess for call in caught.value.verification.calls]
    assert f"call {np.argmax(excess) + 1} " in caught.value.where
    assert "--tolerance" not in caught.value.hint


def test_a_fault_of_the_runtime_is_told_from_one_of_the_converter(save):
    """XNNPACK gives NaN for the reciprocal square root of zero."""
    with pytest.raises(prelite.PreliteError, match=r"\(Rsqrt\), and the runtime \(XNN") as caught:
        prelite.convert(
            save(lambda x: tf.tanh(tf.math.rsqrt(tf.nn.relu(x)))), inputs=weights(4, 32)
        )
    assert not caught.value.hint.startswith("pass --no-verify")
    assert json.loads(caught.value.report.to_json(), parse_constant=pytest.fail)["blockers"]


def test_a_fault_of_the_passes_is_named(save, monkeypatch):
    from prelite_passes.lowering import exponentials

    monkeypatch.setattr(exponentials, "_TWICE_ATANH", [1.0, 1.0])
    with pytest.raises(prelite.PreliteError, match=r"\(Softplus\), and prelite's passes"):
        prelite.convert(save(net(lambda y: tf.tanh(tf.nn.softplus(y)))))


def test_another_form_is_taken_if_one_fails(save, monkeypatch):
    monkeypatch.setattr(fused_lstms._Repair, "_start_from_constant", lambda *_: None)
    result = prelite.convert(model := save(loops.plain, [1, 5, 3]))
    assert oracle.ops(result.content)["WHILE"] == 1
    assert "--recurrent loop" in result.report.verification.notes[0]
    with pytest.raises(prelite.PreliteError, match="the converter"):
        prelite.convert(model, recurrent="fused")


@pytest.mark.parametrize("head", [tf.identity, lambda y: tf.argmax(y, -1)])
def test_the_tolerance_that_a_hint_names_passes(save, head):
    model = save(lambda x: head(x @ weights(32, 500)), [64, 32])
    options = {"quantize": "dynamic", "keep_float": "none"}
    with pytest.raises(prelite.PreliteError) as caught:
        prelite.convert(model, **options, tolerance=1e-6)
    named = float(re.search(r"--tolerance ([\d.e-]+\d)", caught.value.hint)[1])
    assert check(model, **options, tolerance=named)[0].status == "passed"


def test_a_useless_int8_file_fails_and_a_good_one_gives_its_figure(save):
    rows = weights(100, 32) * 2
    with pytest.raises(prelite.PreliteError, match="too noisy"):
        model = save(net(lambda y: tf.sigmoid(y) * np.float32([640] * 4 + [1] * 12)))
        prelite.convert(model, quantize="int8", calibration=rows, keep_float="none")
    result = prelite.convert(model := save(net(tf.nn.softmax)), quantize="int8", calibration=rows)
    assert "top-1 agreement" in result.report.verification.notes[0]
    assert prelite.verify(model, result.content, inputs=rows).status == "passed"


def test_a_signature_runs_in_an_empty_folder_and_only_if_chosen(tmp_path, monkeypatch):
    def write(path):
        tf.io.write_file(path, "spoiled")
        return tf.strings.length(path)

    model = modules.save(
        tmp_path / "model",
        serving_default=(lambda x: tf.tanh(x), {"x": tf.TensorSpec(ROW)}),
        save=(write, {"path": tf.TensorSpec([], tf.string)}),
    )
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    prelite.convert(model, trust=True, allow_flex=True, allow_custom_ops=True)
    assert list(work.iterdir()) == []
    assert check(model, signatures=["serving_default"])[0].status == "passed"


@pytest.mark.parametrize("kind", ["weights", "gates", "bias", "state reset"])
def test_a_spoiled_file_fails(save, kind):
    content = prelite.convert(model := save(loops.plain, [1, 5, 3]), verify=False).content
    assert status_of(model, spoiling.spoiled(content, kind, np.random.default_rng(0))) == "failed"
