"""How whole sequences are split into the chunks of a streaming file, and joined again."""

import numpy as np
import pytest

from fixtures.small_files import Graph
from prelite.common.calls import Call, Refusal
from prelite.verification.candidate import Candidate
from prelite.verification.inputs import candidate_sizes, series
from prelite.verification.specs import InputSpec
from prelite.verification.streams import Chunker, without_delayed_steps
from prelite_passes.errors import PreliteError
from prelite_passes.ir.module import Stream


def chunker(length=None, holds_state=False, warm_up=0, **more):
    stream = Stream({"x": 1}, {"y": 1}, {"x": (1, None)}, warm_up={"y": warm_up}, **more)
    shapes = {"x": (1, length), **dict.fromkeys(stream.states, (None, 3))}
    specs = {key: InputSpec(np.dtype("f"), shape) for key, shape in shapes.items()}
    return Chunker({"main": specs}, {"main": stream}, holds_state)


def call(steps):
    return Call("main", {"x": np.arange(steps)[None]})


def generated_lengths(chunker):
    specs = chunker.source_signatures()["main"]
    return [each["x"].shape[1] for each in series(specs, candidate_sizes(specs)[0])]


def echo(calls):
    return [{"y": each.inputs["x"]} for each in calls]


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({}, [1, 1, 3, 2, 1, 1, 3]),
        ({"step_multiple": 2}, [2, 2, 6, 2]),
        ({"length": 4}, [4, 4, 4]),
    ],
)
def test_chunks_vary_in_length_if_the_file_allows_it(options, lengths):
    chunks = [each.inputs["x"][0] for each in chunker(**options).split([call(12)])]
    assert list(map(len, chunks)) == lengths
    assert np.concatenate(chunks).tolist() == list(range(12))


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({"history": 2}, [11, 10, 6, 11, 9]),
        ({"length": 4}, [28, 24, 16, 28, 20]),
        ({"step_multiple": 2}, [14, 12, 8, 14, 10]),
        ({"length": 4, "history": 10}, [52, 48, 28, 52, 44]),
    ],
)
def test_sequences_have_prime_even_and_odd_numbers_of_chunks(options, lengths):
    assert generated_lengths(chunker(**options)) == lengths
    assert chunker(**options).source_signatures(any_length=True)["main"]["x"].shape == (1, None)


def test_a_stream_that_takes_any_length_gets_odd_and_even_ones():
    assert chunker().source_signatures()["main"]["x"].shape == (1, None)
    assert {length % 2 for length in generated_lengths(chunker())} == {0, 1}


def test_the_source_gives_the_shapes_that_the_file_leaves_open():
    stream = Stream({"x": 1}, {}, {"x": (None, 12, 429)})
    specs = {"x": InputSpec(np.dtype("f"), (2, 4, None))}
    source = Chunker({"main": specs}, {"main": stream}).source_signatures()["main"]["x"]
    assert (source.shape, source.trims) == ((2, 12, 429), ())


@pytest.mark.parametrize(("steps", "kept"), [(3, 3), (5, 4), (8, 8), (11, 8)])
def test_a_sample_is_cropped_to_whole_chunks(steps, kept):
    assert chunker(4).cropped(call(steps)).inputs["x"].tolist() == [list(range(kept))]


def test_a_state_leaves_the_runtime_only_after_the_last_chunk():
    graph = Graph()
    total = graph.op("ADD", graph.input("x", (1,)), graph.input("sum", (1,)))
    file, one = Candidate(graph.finish(y=graph.op("NEG", total), sum=total)), np.ones(1, "f")
    inputs = {"x": one, "sum": one}
    calls = [Call("serving_default", inputs, fed) for fed in ({}, {"sum": "sum"}, {"sum": "sum"})]
    assert file.run(calls) == [{"y": -2}, {"y": -3}, {"y": -4, "sum": 4}]


def test_steps_that_do_not_fill_a_chunk_are_an_error():
    with pytest.raises(PreliteError, match="6 steps cannot be cut into chunks of 4"):
        chunker(4).split([call(6)])


def test_only_a_state_that_the_source_keeps_is_carried_into_the_next_sequence():
    chunks = chunker(2, states={"kept": True, "reset": False}).split([call(4), call(4)])
    both = ["kept", "reset"]
    assert [list(each.feedback) for each in chunks] == [[], both, ["kept"], both]
    np.testing.assert_array_equal(chunks[0].inputs["kept"], np.zeros((1, 3), "f"), strict=True)


@pytest.mark.parametrize(("is_kept", "runs"), [(False, [2, 2]), (True, [4])])
def test_a_file_that_holds_its_state_is_reloaded_where_the_source_resets(is_kept, runs):
    seen = []

    def runner(calls):
        seen.append(len(calls))
        return echo(calls)

    chunker(2, holds_state=True, states={"h": is_kept}).run(runner, [call(4), call(4)])
    assert seen == runs


def test_a_sliding_window_is_given_at_least_one_chunk_of_earlier_steps():
    chunks = [each.inputs["x"][0].tolist() for each in chunker(2, slides=True).split([call(5)])]
    assert chunks == [[2, 3], [4, 0], [1, 2], [3, 4]]


def test_only_the_warm_up_and_the_delayed_steps_go_uncompared():
    delayed = chunker(2, warm_up=1, delay={"y": 2})
    assert delayed.run(echo, [call(6)])[0]["y"].tolist() == [[1, 2, 3, 4, 5]]
    expected = without_delayed_steps(echo([call(6)])[0], delayed.streams["main"])
    assert expected["y"].tolist() == [[0, 1, 2, 3]]


def test_a_refused_chunk_refuses_its_sequence():
    refusal = Refusal("bad chunk", lacks_kernel=False)
    assert chunker(2).run(lambda calls: [*echo(calls[1:]), refusal], [call(4)]) == [refusal]


@pytest.mark.parametrize(("axis", "shape"), [(1, (5, 2)), (0, (2, 5))])
def test_the_states_have_the_batch_size_whichever_axis_is_time(axis, shape):
    stream = Stream({"x": axis}, {}, {"x": shape}, {"h": False})
    specs = {"x": InputSpec(np.dtype("f"), shape), "h": InputSpec(np.dtype("f"), (None, 3))}
    (chunk,) = Chunker({"main": specs}, {"main": stream}).split(
        [Call("main", {"x": np.ones(shape)})]
    )
    assert chunk.inputs["h"].shape == (5, 3)
