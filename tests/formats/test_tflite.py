"""Nothing is lost when a TFLite file is read and written back, directly or through MLIR text."""

import tracemalloc
import zipfile
from io import BytesIO

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from fixtures.quantizing import quantized
from fixtures.schema_files import FILES, LABELS, NOT_RUNNABLE, add_buffer, packed, unpacked
from fixtures.small_files import Graph, samples_of
from prelite.formats import io
from prelite.formats.tflite import flatbuffer
from prelite_passes.errors import PreliteError
from prelite_passes.ir.tfl import tensors

either_way = pytest.mark.parametrize("through", ["binary", "text"])


def read(content):
    return io.loads(content, "tflite", "m.tflite")


def text_of(content):
    return io.dumps(read(content), "mlir").decode()


def from_text(text):
    return io.dumps(io.loads(text.encode(), "mlir", "m.mlir"), "tflite")


def written_back(content, through="binary"):
    return from_text(text_of(content)) if through == "text" else io.dumps(read(content), "tflite")


def plain(value):
    if isinstance(value, np.ndarray | list):
        return [plain(each) for each in value] or None
    if hasattr(value, "Pack"):
        return {key: plain(each) for key, each in vars(value).items()}
    return value.item() if isinstance(value, np.generic) else value


def contents(content):
    """Every field of the file, with what an index refers to in place of the index."""
    model = plain(unpacked(content))
    codes, buffers = model.pop("operatorCodes"), model.pop("buffers")
    stored = [
        content[each["offset"] :][: each["size"]] if each["offset"] else bytes(each["data"] or ())
        for each in buffers
    ]
    entries = [(each["name"], stored[each["buffer"]]) for each in model["metadata"] or ()]
    model["metadata"] = [each for each in entries if each[0] != b"min_runtime_version"]
    model["metadataBuffer"] = [stored[index] for index in model["metadataBuffer"] or ()]
    for graph in model["subgraphs"]:
        listed = graph["tensors"] or []
        for tensor in listed:
            tensor["buffer"] = stored[tensor["buffer"]]
            if tensor["quantization"] == plain(schema.QuantizationParametersT()):
                tensor["quantization"] = None
        for op in graph["operators"] or ():
            code = codes[op.pop("opcodeIndex")]
            for union in "builtinOptions", "builtinOptions2":
                if not op[union]:  # A table without fields holds nothing to lose.
                    op[union] = op[f"{union}Type"] = None
            op["code"] = code["builtinCode"], code["customCode"]
            op["custom_version"] = code["customCode"] and code["version"]
    return model


def outputs(content):
    """The bytes of each output, in two calls of each signature or else of the first subgraph."""
    interpreter, random, found = Interpreter(model_content=content), np.random.default_rng(0), []
    interpreter.allocate_tensors()
    for key in [*interpreter.get_signature_list()] * 2:
        call = interpreter.get_signature_runner(key)
        shapes = {name: each["shape"] for name, each in sorted(call.get_input_details().items())}
        results = call(**{k: random.normal(size=v).astype("float32") for k, v in shapes.items()})
        found += [(key, name, repr(each.tolist())) for name, each in sorted(results.items())]
    for _ in range(0 if found else 2):
        for each in interpreter.get_input_details():
            interpreter.set_tensor(each["index"], random.normal(size=each["shape"]).astype("f"))
        interpreter.invoke()
        for each in interpreter.get_output_details():
            found.append(interpreter.get_tensor(each["index"]).tobytes())
    assert found
    return found


@either_way
@pytest.mark.parametrize("name", sorted(FILES.keys() - {"blocks"}))
def test_every_field_stays(name, through):
    assert contents(written_back(FILES[name](), through)) == contents(FILES[name]())


@either_way
@pytest.mark.parametrize("name", sorted(FILES.keys() - NOT_RUNNABLE))
def test_the_outputs_stay_bit_for_bit(name, through):
    assert outputs(written_back(FILES[name](), through)) == outputs(FILES[name]())


@pytest.fixture(scope="module")
def converted(stock):
    import tensorflow as tf

    random = np.random.default_rng(0)
    kernel, weights = (random.normal(size=each).astype("f") for each in [(3, 3, 3, 8), (8, 8)])
    total = tf.Variable(tf.zeros([1, 8]))

    def network(x):
        return tf.reduce_mean(tf.nn.relu(tf.nn.conv2d(x, kernel, 2, "SAME")), [1, 2]) @ weights

    def step(count, h):
        return count + 1, tf.cond(tf.reduce_sum(h) > 0, lambda: tf.tanh(h @ weights), lambda: h + 1)

    def stateful(x):
        return total.assign_add(tf.while_loop(lambda n, _: n < 4, step, (0, network(x)))[1])

    plain = stock(serving_default=(network, {"x": tf.TensorSpec([None, 8, 8, 3])})).content
    looping = stock([total], serving_default=(stateful, {"x": tf.TensorSpec([1, 8, 8, 3])})).content
    samples = samples_of(x=random.normal(size=(4, 1, 8, 8, 3)))
    return [plain, looping, quantized(plain, samples, "int8")]


@either_way
def test_the_converters_own_files_stay(converted, through):
    for content in converted:
        again = written_back(content, through)
        assert outputs(again) == outputs(content)
        assert contents(again) == contents(content)


@either_way
def test_blocks_keep_their_scales_although_that_tensor_moves(through):
    def weights(content):
        (graph,) = contents(content)["subgraphs"]
        tensor = graph["tensors"][graph["operators"][0]["inputs"][1]]
        details = tensor["quantization"]["details"]
        details["scales"] = graph["tensors"][details["scales"]]
        return tensor, len(graph["tensors"])

    assert weights(written_back(FILES["blocks"](), through)) == weights(FILES["blocks"]())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("per_channel", "!quant.uniform<i8:f32, 3.125000e-02:-3>"),
        ("per_channel", "!quant.uniform<i8:f32:3, {"),
        ("blocks", "!quant.uniform<i4:f32:{0:1, 1:32}, {{"),
        ("dense", 'fused_activation_function = "RELU6"'),
        ("loop_and_two_signatures", "body = @subgraph1"),
    ],
)
def test_the_text_is_the_tfl_dialect(name, expected):
    assert expected in text_of(FILES[name]())


@pytest.mark.parametrize(
    ("name", "expected"), [("int4", [7, -8, -1, 1, 3]), ("strings", [b"", b'a"\n', b"\xff\0b"])]
)
def test_packed_elements_are_decoded(name, expected):
    first = read(FILES[name]()).functions["main"].body.nodes[0]
    assert tensors.stored_array(first.output).tolist() == expected


def random_options(table, random):
    """Ask the generated code which values each field takes, by storing them and reading back."""
    options = getattr(schema, f"{table}T")()
    for field, default in vars(options).items():
        if "ubgraph" in field or field == "calledComputations":
            choices = [[1, 2], [2]] if default is None else [1, 2]
        elif hasattr(getattr(schema, table), f"{field[0].upper()}{field[1:]}AsNumpy"):
            choices = [[0, 1, 1], [1], [3, 200], [-1, 2**31 - 1], [2**40, -5]]
        elif default is None:
            choices = [b"name", b'"\n\xff']
        elif isinstance(default, bool):
            choices = [False, True]
        elif isinstance(default, float):
            choices = [0.0, 0.1, -3e38, 1e-45, np.inf]
        else:  # A field of one byte is an enumeration.
            choices = [0, 1, *[-(2**31), 2**31 - 1, 2**40] * fits(options, field, 2**20)]
        fitting = [each for each in choices if fits(options, field, each)]
        setattr(options, field, fitting[random.integers(len(fitting))])
    return options


def fits(options, field, value):
    setattr(probe := type(options)(), field, value)
    try:
        packed(probe)
    except TypeError:
        return False
    return True


@either_way
@pytest.mark.parametrize("seed", range(3))
def test_every_table_of_options_stays(seed, through):
    graph, random = Graph(), np.random.default_rng(seed)
    Graph(graph), Graph(graph)
    x = graph.input("x", [1])
    for union in "builtinOptions", "builtinOptions2":
        members = vars(getattr(schema, f"B{union[1:]}"))
        for table in (name for name in members if hasattr(schema, f"{name}T")):
            graph.op("ABS", x)
            options = random_options(table, random)
            setattr(graph.subgraph.operators[-1], union, options)
            setattr(graph.subgraph.operators[-1], f"{union}Type", members[table])
    assert len(graph.subgraph.operators) > 140
    content = packed(graph.model)
    assert contents(written_back(content, through)) == contents(content)


@either_way
def test_packed_files_stay_and_are_found_from_the_top_of_the_file(through):
    content = written_back(FILES["labels"](), through)
    with zipfile.ZipFile(BytesIO(content)) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == LABELS
        assert [each.compress_type for each in archive.infolist()] == [8, 0]
    assert content[int.from_bytes(content[-6:-2], "little") :].startswith(b"PK\1\2")


def test_weights_that_look_like_an_archive_are_weights():
    graph = Graph()
    weights = np.frombuffer(b"PK\5\6".ljust(32, b"\1"), np.float32)
    content = graph.finish(y=graph.op("ADD", graph.input("x", [8]), weights))
    assert contents(written_back(written_back(content))) == contents(content)


@either_way
@pytest.mark.parametrize("name", ["per_channel", "labels"])
def test_a_file_too_large_for_a_flatbuffer_has_its_buffers_behind_it(name, through, monkeypatch):
    content = FILES[name]()
    with monkeypatch.context() as patch:
        patch.setattr(flatbuffer, "MAX_SIZE", 100)
        large = written_back(content, through)
    buffers = unpacked(large).buffers[1:]
    assert all(each.data is None and each.offset > 1 and each.offset % 16 == 0 for each in buffers)
    assert contents(large) == contents(content) and outputs(large) == outputs(content)
    assert written_back(large) == written_back(content)


def stored_outside():
    model, start = unpacked(FILES["custom_op"]()), 2001
    op, bias = model.subgraphs[0].operators[1], model.subgraphs[0].tensors[2]
    op.customOptions, op.largeCustomOptionsOffset, op.largeCustomOptionsSize = None, start + 12, 3
    model.buffers[bias.buffer] = schema.BufferT(offset=start, size=12)
    return packed(model).ljust(start, b"\0") + b"twelve bytes" + b"opt"


def test_what_lay_outside_moves_in_and_is_aligned():
    content = written_back(stored_outside())
    assert len(content) < 2000
    assert content.index(b"twelve bytes") % 16 == content.index(b"opt") % 16 == 0
    assert bytes(unpacked(content).subgraphs[0].operators[1].customOptions) == b"opt"


@pytest.mark.parametrize("lost", [1, 4])
def test_a_file_that_ends_within_those_parts_is_refused(lost):
    with pytest.raises(PreliteError, match="cut off"):
        read(stored_outside()[:-lost])


@pytest.mark.parametrize("name", FILES)
def test_buffers_are_aligned(name):
    content = written_back(FILES[name]())
    start = np.frombuffer(content, np.uint8).ctypes.data
    assert {(each.data.ctypes.data - start) % 16 for each in unpacked(content).buffers[1:]} == {0}


def test_a_memory_plan_refuses_only_a_change_that_makes_it_wrong():
    content = FILES["memory_plan"]()
    text = text_of(content)
    same_layout = from_text(text.replace("tfl.tanh", "tfl.logistic"))
    assert contents(same_layout)["metadata"] == contents(content)["metadata"]
    with pytest.raises(PreliteError, match="memory plan for Micro"):
        from_text(text.replace("tensor<?x3xf32>", "tensor<2x3xf32>"))


def test_weights_are_not_copied(tmp_path):
    model = unpacked(FILES["dense"]())
    weights = model.subgraphs[0].tensors[1]
    weights.shape, weights.buffer = [2**20, 4], add_buffer(model, np.arange(2**22, dtype="f"))
    content = packed(model)
    written_back(FILES["dense"]())  # This imports all that is needed.
    tracemalloc.start()
    try:
        io.save(module := read(content), tmp_path / "out.tflite")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(content) / 10 < (tmp_path / "out.tflite").stat().st_size / 9
    array = tensors.stored_array(module.functions["main"].body.nodes[0].output)
    assert np.shares_memory(array, np.frombuffer(content, np.uint8))
