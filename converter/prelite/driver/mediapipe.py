"""What MediaPipe Tasks would refuse in a file that has metadata, and the flag that helps."""

from collections.abc import Iterator

import numpy as np

from prelite.formats.tflite.model_metadata import Table, properties_of, unit_of
from prelite_passes.ir import Module, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.tfl.signatures import EntryPoint, signatures_of
from prelite_passes.ir.types import shape_text
from prelite_passes.quantization.encoding import Encoding

_PIXEL_PORT = "use --io-type uint8, with --mean and --std"


def objections(module: Module, entry: EntryPoint, graph: Table) -> Iterator[str]:
    """Yield each reason why MediaPipe would refuse the file.

    `graph` is the metadata of the entry point's subgraph.
    """
    found = list(_to_the_file(module))
    is_bert = bool(graph.get("input_process_units"))
    for name, port in entry.inputs.items():
        table = graph["input_tensor_metadata"][entry.input_positions[name]]
        if properties_of(table, "Image") is not None:
            needs = _of_a_picture(port, unit_of(table, "Normalization") or {})
        elif properties_of(table, "Audio") is not None:
            needs = _of_a_clip(port)
        elif is_bert or unit_of(table, "RegexTokenizer"):
            needs = _of_ids(port, may_be_open=is_bert)
        elif len(entry.inputs) == 1 and not graph.get("associated_files"):
            needs = iter([("pictures, sound or text", "give --sample-rate or --vocabulary")])
        else:
            continue
        found += [f"takes {need}, and {_port('input', name, port)}; {help}" for need, help in needs]
    if len(entry.inputs) > 1 and not is_bert:
        found.append(f"takes one input, and the file has {len(entry.inputs)}")
    for name, port in entry.outputs.items():
        if str(port.type.dtype) in ("int8", "int16") and port.type.quantization:
            help = "use --io-type float32 or uint8"
            found.append(f"reads float32 or uint8, and {_port('output', name, port)}; {help}")
    return (f"MediaPipe {each}" for each in found)


def _port(side: str, name: str, port: Value) -> str:
    return f"the {side} '{name}' is {port.type.dtype} {shape_text(port.type.shape)}"


def _to_the_file(module: Module) -> Iterator[str]:
    ops = {node.op for node in opcodes.all_operators(module)}
    if len(names := signatures_of(module)) > 1:
        yield f"takes one signature, and the file has {', '.join(names)}; use --signature"
    elif (count := len(list(module.functions))) > 1:
        helps = {
            "tfl.while": "; for a recurrent layer, use --recurrent unrolled",
            opcodes.COMPOSITE: "; leave out --keep-composites",
        }
        help = next((helps[op] for op in helps if op in ops), "")
        yield f"takes one subgraph, and the file has {count}{help}"
    if opcodes.FUSED_LSTM in ops:
        yield "refuses a fused LSTM; convert the model with --recurrent unrolled"


def _of_a_picture(port: Value, numbers: Table) -> Iterator[tuple[str, str]]:
    shape, dtype = port.type.shape or (), str(port.type.dtype)
    mean, std = (np.array(numbers.get(key) or [1.0]) for key in ("mean", "std"))
    if len(shape) != 4 or shape[3] not in (3, 4):
        yield "pictures with 3 or 4 channels last", "change the model's input"
    else:
        yield from _of_sizes(port)
    if dtype not in ("float32", "uint8"):
        yield "pictures as float32 or uint8", _PIXEL_PORT
    elif dtype == "float32" and (np.ptp(mean) or np.ptp(std)):
        yield "floats only with one mean and one std for all channels", "use --io-type uint8"
    elif (encoding := Encoding.of_value(port)) and mean.shape == std.shape and std.all():
        ends = np.array([[0], [255]])
        if abs(((ends - mean) / std) / encoding.scale + encoding.zero_point - ends).max() > 1.5:
            yield "a byte for the pixel itself, which this port's scale contradicts", _PIXEL_PORT


def _of_a_clip(port: Value) -> Iterator[tuple[str, str]]:
    shape = port.type.shape or ()
    if len(shape) > 2 or shape[-1:] in ((1,), (2,)):
        yield "sound as [samples] or [1, samples]", "change the model's input"
    else:
        yield from _of_sizes(port)
    if str(port.type.dtype) != "float32":
        yield "sound as float32", "leave the ports float"


def _of_ids(port: Value, *, may_be_open: bool) -> Iterator[tuple[str, str]]:
    if str(port.type.dtype) != "int32":
        yield "ids as int32", "convert the TensorFlow model with --vocabulary"
    yield from _of_sizes(port, may_be_open=may_be_open)


def _of_sizes(port: Value, *, may_be_open: bool = False) -> Iterator[tuple[str, str]]:
    """MediaPipe runs an open batch as 1."""
    shape = port.type.shape or ()
    if len(shape) > 1 and tensors.default_shape(port)[0] != 1:
        yield "a batch of 1", "use --batch-size 1 on a model whose batch is open"
    if None in (shape[1:] or shape) and not may_be_open:
        yield "fixed sizes", "use --input-shape"
