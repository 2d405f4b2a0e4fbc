"""List a model's signatures, twins, composites and recurrent layers, and what blocks conversion."""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prelite.cli import flags

if TYPE_CHECKING:
    from prelite.api.inspect import Inspection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add(parser, *flags.MODEL, "--signature", "--recurrent", "--streaming")
    flags.add(parser, "--inputs", "--runtime", "--trust", "--allow-custom-ops", "--allow-flex")
    flags.add(parser, "--json")


def run(arguments: argparse.Namespace) -> int:
    from prelite.api.inspect import inspect
    from prelite.cli import display

    with display.progress(enabled=not arguments.verbose) as progress:
        result = inspect(
            arguments.model,
            **flags.model_options(arguments),
            signatures=arguments.signature,
            recurrent=flags.recurrent(arguments),
            allow_custom_ops=arguments.allow_custom_ops,
            allow_flex=arguments.allow_flex,
            runtime=arguments.runtime,
            trust=arguments.trust,
            streaming=arguments.streaming,
            inputs=arguments.inputs,
            progress=progress,
        )
    if arguments.json:
        print(result.to_json(), end="")
    else:
        layers = display.layer_rows(result.layers)
        display.show_rows([*_contents(result), *layers, *_verdict(result)])
    return 0


def _contents(result: "Inspection") -> Iterator[tuple[str, str]]:
    for name, signature in result.signatures.items():
        if signature.alias_of:
            yield "signature", f"{name}, the same as {signature.alias_of}"
            continue
        yield "signature", name
        for label, tensors in ("  input", signature.inputs), ("  output", signature.outputs):
            for key, tensor in tensors.items():
                shape = "of any rank" if tensor.shape is None else str(list(tensor.shape))
                yield label, f"{key}   {tensor.dtype} {shape.replace('None', '?')}"
    for interface, family in result.twins.items():
        members = ", ".join(f"{name} ({device})" for name, device in family.items())
        yield "twins", f"{interface}: {members}"
    for name in result.composites:
        yield "composite", name


def _verdict(result: "Inspection") -> Iterator[tuple[str, str]]:
    for blocker in result.blockers:
        yield "blocked", ": ".join(filter(None, [blocker.where, blocker.message]))
        yield "hint", blocker.hint
    if not result.blockers:
        yield "converts", "nothing blocks conversion"
