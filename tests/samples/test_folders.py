"""Folders of pictures and of WAV files, as the calls that they give."""

import struct
import wave

import numpy as np
import pytest
from PIL import Image

from prelite import PreliteError
from prelite.samples import fit_samples, read_arrays
from prelite.verification.specs import InputSpec
from prelite_passes.analysis.input_domains import Scale
from prelite_passes.analysis.input_sizes import Extent
from prelite_passes.quantization.pixels import Normalization

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = PIXELS[..., 0]


def fit(folder, shape, dtype="f", normalization=None, sample_rate=None, **fields):
    specs = {"serve": {"x": InputSpec(np.dtype(dtype), shape, **fields)}}
    return fit_samples(read_arrays(folder), specs, None, normalization, sample_rate)


def inputs(*arguments, **keywords):
    return [call.inputs["x"] for call in fit(*arguments, **keywords).calls()["serve"]]


def save(path, pixels=PIXELS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def test_each_way_to_store_a_picture_gives_its_pixels(tmp_path):
    sideways = Image.Exif()
    sideways[0x0112] = 6  # The top of the picture is on the left.
    save(tmp_path / "a.PNG")
    save(tmp_path / "b.bmp")
    save(tmp_path / "c.png", np.dstack([PIXELS, GREY]))
    save(tmp_path / "d.png", np.rot90(PIXELS), exif=sideways)
    palette = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    palette.putpalette(PIXELS.tobytes())
    palette.save(tmp_path / "e.png", transparency=bytes(48))
    save(tmp_path / "f.png", GREY)
    for suffix in "png", "pgm", "tif":
        save(tmp_path / f"g.{suffix}", GREY.astype(np.uint16) * 257)
    expected = [PIXELS] * 5 + [np.dstack([GREY] * 3)] * 4
    np.testing.assert_array_equal(np.concatenate(inputs(tmp_path, (1, 6, 8, 3))), expected)


def test_files_come_in_the_order_of_their_paths_and_others_are_left_out(tmp_path):
    for name, level in ("b/1.png", 2), ("a/2.JPG", 1), ("a/10.png", 0), ("c.png", 3):
        save(tmp_path / name, np.full((5 + level, 9), 80 * level, np.uint8))
    for name in "Thumbs.db", "._c.png", "d.heic":
        (tmp_path / name).write_bytes(b"\0")
    save(tmp_path / ".thumbnails" / "a.png")
    (tmp_path / "b" / "up").symlink_to(tmp_path)
    assert [each[:, 0, 0, 0].tolist() for each in inputs(tmp_path, (3, 4, 4, 1))] == [
        [0, 80, 160],
        [240, 0, 80],
    ]
    assert ".heic" in fit(tmp_path, (1, 4, 4, 1)).ignored[0]


@pytest.mark.parametrize(
    ("shape", "order"),
    [((1, 3, 6, 8), (2, 0, 1)), ((3, 6, 8), (2, 0, 1)), ((None, None, None, 3), (0, 1, 2))],
)
def test_each_channel_has_its_mean_and_std_wherever_it_lies(tmp_path, shape, order):
    save(tmp_path / "a.png")
    [found] = inputs(tmp_path, shape, normalization=Normalization((1, 20, 90), (2, 4, 8)))
    expected = ((PIXELS - [1, 20, 90]) / [2, 4, 8]).transpose(order)
    np.testing.assert_array_equal(found, expected[None] if len(shape) == 4 else expected)


def test_grey_is_the_luminance_and_bytes_stay_bytes(tmp_path):
    save(tmp_path / "a.png")
    [found] = inputs(tmp_path, (None, 6, 8), "u1")
    assert found.dtype == np.uint8
    np.testing.assert_allclose(found[0], PIXELS @ [0.299, 0.587, 0.114], atol=0.51)


@pytest.mark.parametrize(
    ("shape", "step", "sizes"),
    [
        ((1, 12, None, 3), 1, [(1, 12, 16, 3), (1, 12, 9, 3)]),
        ((1, None, None, 3), 5, [(1, 5, 10, 3), (1, 10, 5, 3)]),
        ((2, None, None, 3), 1, [(2, 6, 8, 3)]),
    ],
)
def test_open_sizes_follow_the_pictures(tmp_path, shape, step, sizes):
    save(tmp_path / "a.png")
    save(tmp_path / "b.png", np.rot90(PIXELS))
    assert [each.shape for each in inputs(tmp_path, shape, extent=Extent(multiple=step))] == sizes


def write_wav(path, values, width=2, rate=16000):
    """`values` are frames by channels, from -1 to 1. A width of 0 stands for floats."""
    steps = np.rint(np.asarray(values) * 2 ** (8 * width - 1)).astype("<i4") + 128 * (width == 1)
    stored = steps[..., None].view(np.uint8)[..., :width] if width else np.float32(values)
    with wave.open(str(path), "wb") as file:
        file.setparams((steps.shape[1], width or 4, rate, 0, "NONE", ""))
        file.writeframes(stored.tobytes())
    if not width:
        content = path.read_bytes()
        path.write_bytes(content[:20] + struct.pack("<H", 3) + content[22:])


SOUND = np.random.default_rng(0).integers(-128, 128, (11, 2)) / 128


@pytest.mark.parametrize("width", [0, 1, 2, 3, 4])
def test_a_sound_is_mixed_down_and_cut_or_padded(tmp_path, width):
    write_wav(tmp_path / "a.WAV", SOUND, width)
    write_wav(tmp_path / "b.wav", SOUND[:3, :1], width)
    expected = [*SOUND[:10].mean(1).reshape(2, 5), [*SOUND[:3, 0], 0, 0]]
    np.testing.assert_array_equal(np.concatenate(inputs(tmp_path, (1, 5))), expected)


@pytest.mark.parametrize(
    ("shape", "fields", "expected"),
    [
        ((None, None, 2), {}, SOUND[None]),
        ((1, 2, 11), {}, SOUND.T[None]),
        ((None,), {}, SOUND.mean(1)),
        ((11, 1), {"dtype": "i2"}, SOUND.mean(1, keepdims=True) * 32768),
        ((11,), {"scale": Scale(deviation=(32768,))}, SOUND.mean(1) * 32768),
    ],
)
def test_a_sound_gets_the_inputs_layout(tmp_path, shape, fields, expected):
    write_wav(tmp_path / "a.wav", SOUND)
    np.testing.assert_array_equal(inputs(tmp_path, shape, **fields), [expected])


def cut_short(path):
    save(path)
    path.write_bytes(path.read_bytes()[:99])


WRITERS = {
    "a.png": save,
    "cut.png": cut_short,
    "float.tif": lambda path: save(path, np.float32(GREY)),
    "a.wav": lambda path: write_wav(path, SOUND),
    "fast.wav": lambda path: write_wav(path, SOUND, rate=44100),
    "empty.wav": lambda path: write_wav(path, SOUND[:0]),
}
PICTURE = 1, 4, 4, 3


@pytest.mark.parametrize(
    ("names", "shape", "keywords", "message"),
    [
        ("rows.csv", PICTURE, {}, "no pictures or WAV files, only .csv"),
        ("a.png a.wav", PICTURE, {}, "both pictures and WAV"),
        ("a.png cut.png", PICTURE, {}, r"cut\.png.*truncated"),
        ("a.png text.jpg", PICTURE, {}, r"text\.jpg.*damaged"),
        ("float.tif", PICTURE, {}, "32-bit"),
        ("a.png", (1, 784), {}, "does not take pictures"),
        ("a.png", PICTURE, {"normalization": Normalization((1, 2))}, "has 2 numbers"),
        ("a.png", PICTURE, {"dtype": "u1", "normalization": Normalization()}, "takes uint8"),
        ("a.wav", (1, 49, 40), {}, "does not take a waveform"),
        ("a.wav fast.wav", (1, 9), {}, r"fast\.wav.*44100 Hz, and a\.wav has 16000"),
        ("a.wav", (1, 9), {"sample_rate": 8000}, "16000 Hz, and --sample-rate is 8000"),
        ("a.wav text.wav", (1, 9), {}, r"text\.wav.*damaged"),
        ("empty.wav", (1, 9), {}, "no sound"),
    ],
)
def test_the_cause_of_a_refusal_is_named(tmp_path, names, shape, keywords, message):
    for name in names.split():
        WRITERS.get(name, lambda path: path.write_text("some text" * 9))(tmp_path / name)
    with pytest.raises(PreliteError, match=message):
        fit(tmp_path, shape, **keywords)


def test_a_folder_cannot_serve_two_inputs(tmp_path):
    save(tmp_path / "a.png")
    specs = dict.fromkeys("xy", InputSpec(np.dtype("f"), PICTURE))
    with pytest.raises(PreliteError, match="has 2: x, y"):
        fit_samples(read_arrays(tmp_path), {"serve": specs})


def test_a_click_is_named_by_its_file(tmp_path):
    for number in range(6):
        write_wav(tmp_path / f"{number}.wav", [*SOUND[:, :1] / 64, [0.75 * (number == 4)]])
    [wild] = fit(tmp_path, (1, 12)).wild_values()
    assert (wild.index, wild.value, wild.place) == (4, 0.75, f"sample 4 ({tmp_path / '4.wav'})")
