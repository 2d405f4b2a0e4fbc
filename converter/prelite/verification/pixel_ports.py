"""Verifying a file that takes bytes where its source takes normalized floats.

Calls hold the source's values, and only those that bytes give. NumPy turns them back into bytes,
so the file's own normalization is checked against the numbers that the user gave.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from prelite.common.calls import Call, LazyInputs, Outcome, SampleKey
from prelite.formats.tflite.reader import read_ports
from prelite.verification.candidate import Candidate
from prelite.verification.specs import InputSpec
from prelite.verification.streams import Chunker
from prelite_passes.analysis.input_domains import PIXELS, Scale
from prelite_passes.ir.tfl.signatures import entry_points
from prelite_passes.ir.tfl.tensors import numpy_type
from prelite_passes.quantization.pixels import Normalization
from prelite_passes.targets import RuntimeTable

PixelPorts = Mapping[str, Mapping[str, Normalization]]
"""For each signature, the inputs whose bytes are pixels."""


def with_pixel_ports(chunker: Chunker, ports: PixelPorts) -> Chunker:
    signatures = {
        name: {**specs, **{k: _of_pixels(specs[k], v) for k, v in ports.get(name, {}).items()}}
        for name, specs in chunker.signatures.items()
    }
    return replace(chunker, signatures=signatures)


def _of_pixels(spec: InputSpec, normalization: Normalization) -> InputSpec:
    center = float(normalization.normalized(np.array(PIXELS.center[0])).mean())
    deviation = PIXELS.deviation[0] / float(np.mean(normalization.std))
    scale = PIXELS if normalization.is_identity else Scale((center,), (deviation,))
    return replace(spec, scale=scale, pixels=normalization)


class PixelCandidate(Candidate):
    """A finished file. It gets bytes for each input whose spec has `pixels`."""

    @classmethod
    def for_runtime(
        cls,
        table: RuntimeTable,
        content: bytes,
        mode: str | None,
        chunker: Chunker,
        held_out: Collection[SampleKey] | None = None,
        float_file: Candidate | None = None,
    ) -> Self:
        return cls(
            content,
            table.on_the_cpu.name,
            mode,
            chunker,
            held_out=held_out,
            float_file=float_file,
            is_for_the_gpu=bool(table.fallback),
        )

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        signatures = self.chunker.signatures if self.chunker else {}
        if not any(spec.pixels for specs in signatures.values() for spec in specs.values()):
            return super().run(calls)
        entries = entry_points(read_ports(self.content))

        def in_pixels(call: Call) -> Call:
            inputs, ports = dict(call.inputs.items()), entries[call.signature].inputs
            for name, spec in signatures[call.signature].items():
                if spec.pixels:  # The verifier also runs the file with floats in place of bytes.
                    pixels = spec.pixels.pixels_of(inputs[name])
                    inputs[name] = pixels.astype(numpy_type(ports[name]))
            return replace(call, inputs=inputs)

        return super().run([replace(c, inputs=LazyInputs(partial(in_pixels, c))) for c in calls])
