"""One run of `prelite-opt`: each chunk of the input is read, transformed, checked and written."""

import argparse
import re
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from prelite.api.pipeline import Pipeline
from prelite.cli.common import plain, print_error
from prelite.cli.opt.arguments import nearest_flag
from prelite.cli.opt.dialects import check_dialects
from prelite.cli.opt.dumps import Dumps
from prelite.cli.opt.expectations import mismatches
from prelite.cli.opt.output import Output
from prelite.cli.opt.reports import Statistics, Timing
from prelite.cli.opt.reproducer import Reproducer
from prelite.cli.opt.source import Source, comment_of
from prelite.cli.targets import check_apart
from prelite.driver.context import new_context
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ir import Module
from prelite_passes.pipeline import Context, PassManager
from prelite_passes.pipeline.manager import Observer


def run(arguments: argparse.Namespace) -> int:
    if arguments.run_reproducer and arguments.steps:
        raise UsageError("--run-reproducer brings its own pipeline", hint="name no other pass")
    pipeline = Pipeline(each for text in arguments.steps for each in _parse(text).steps)
    format = "mlir" if arguments.run_reproducer else arguments.source_format
    # A reproducer that is replayed may write itself again.
    reproducer = None if arguments.run_reproducer else arguments.reproducer
    outputs = [path for path in (arguments.output, reproducer) if path != "-"]
    check_apart([arguments.input] if arguments.input != "-" else [], outputs)
    source = Source.read(arguments.input, format, arguments.feed, arguments.fetch)
    if arguments.run_reproducer:
        stored = Reproducer.read(source)
        source, pipeline = stored.source, Pipeline.parse(stored.pipeline)
        arguments.allow_unregistered_dialect |= stored.allow_unregistered
    if arguments.verify_diagnostics:
        comment_of(source.format, "--verify-diagnostics")
    chunks = list(source.split()) if arguments.split_input_file else [source]
    return _Run(arguments, pipeline, Output(arguments, source.format)).over(chunks)


def _parse(text: str) -> Pipeline:
    try:
        return Pipeline.parse(text)
    except UsageError as error:
        # Every unknown flag arrives here as a pass, the mistyped ones too.
        if hint := nearest_flag(re.split(r"[{(,]", text)[0]):
            error.hint = hint
        raise


class _Run:
    def __init__(self, arguments: argparse.Namespace, pipeline: Pipeline, output: Output) -> None:
        self._arguments = arguments
        self._pipeline = pipeline
        self._output = output
        self._timing = Timing()
        self._statistics = Statistics()
        self._reproducer_path: str | None = arguments.reproducer

    def over(self, chunks: Iterable[Source]) -> int:
        if self._arguments.dump_pass_pipeline:
            count = len(self._pipeline.passes)
            _tell([f"Pass Manager with {count} passes:", f"builtin.module({self._pipeline})"])
        outcomes = [self._process(chunk) for chunk in chunks]
        self._output.finish(succeeded=all(outcomes))
        if self._arguments.mlir_pass_statistics:
            _tell(self._statistics.report())
        if self._arguments.mlir_timing:
            _tell(self._timing.report())
        return 0 if all(outcomes) else 1

    def _process(self, chunk: Source) -> bool:
        context = new_context()
        module, error = None, None
        try:
            module = self._transform(chunk, self._read(chunk), context)
        except UsageError:
            raise
        except PreliteError as caught:
            error = caught
        try:
            problems = self._judge(chunk, context, error)
            with self._timing.of("Output"):
                self._output.add(None if problems else module)
        except UsageError:
            raise
        except PreliteError as caught:
            problems = [caught]
            self._output.add(None)
        for problem in problems:
            print_error(problem)
        return not problems

    def _judge(
        self, chunk: Source, context: Context, error: PreliteError | None
    ) -> list[PreliteError]:
        if self._arguments.verify_diagnostics:
            return list(mismatches(chunk, context.remarks.entries, error))
        _tell(map(str, context.remarks.entries))
        return [error] if error else []

    def _read(self, chunk: Source) -> Module:
        with self._timing.of("Parser"):
            module = chunk.load()
        if chunk.format == "mlir" and not self._arguments.allow_unregistered_dialect:
            check_dialects(module)
        return module

    def _transform(self, chunk: Source, module: Module, context: Context) -> Module:
        dumps = Dumps(self._arguments, self._output.render)
        observers: list[Observer] = [
            dumps,  # It comes first, so that printing is not timed.
            partial(self._statistics.observe, context.remarks),
            self._timing.observe,
        ]
        try:
            passes = self._pipeline.steps if dumps.is_on else self._pipeline.passes
            PassManager(passes).run(module, context, observers)
        except Exception:
            self._save_reproducer(chunk)
            raise
        return module

    def _save_reproducer(self, chunk: Source) -> None:
        # Only the first failure is saved.
        path, self._reproducer_path = self._reproducer_path, None
        if path is None:
            return
        lenient = self._arguments.allow_unregistered_dialect
        try:
            Reproducer(chunk, str(self._pipeline), lenient).write(Path(path))
        except PreliteError as error:  # The caller still has to report the pass's own error.
            print_error(error)
        else:
            _tell([f"{path}: note: reproducer written; replay it with --run-reproducer"])


def _tell(lines: Iterable[str]) -> None:
    for line in lines:
        print(plain(line), file=sys.stderr)
