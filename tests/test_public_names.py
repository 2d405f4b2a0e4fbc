"""Programs are written against these, so none may go or change by accident. Adding is fine."""

import inspect
import re

import pytest

import prelite
from prelite.cli import main, opt
from prelite_passes.registry import known_passes

MODEL = "batch_size input_shapes feeds fetches tags custom_objects"
FUNCTIONS = {
    "convert": f"model {MODEL} signatures recurrent streaming allow_custom_ops allow_flex quantize "
    "calibration quantize_io tolerance runtime verify trust progress inputs io_type "
    "keep_float state strip mean std sample_rate metadata labels vocabulary oldest_runtime "
    "keep_composites",
    "prepare": f"model output {MODEL} recurrent streaming",
    "finish": "file source",
    "verify": f"model file {MODEL} inputs tolerance runtime signatures trust progress streaming "
    "mean std sample_rate",
    "inspect": f"model {MODEL} signatures recurrent allow_custom_ops allow_flex runtime trust "
    "inputs streaming mean std sample_rate quantize calibration keep_float optimize verify profile",
    "load": "path format feeds fetches",
    "save": "module path format",
    "fuse_functions": "first second name_prefix module strategy",
    "can_compose": "first second",
    "has_same_signature": "first second",
}
OTHER_NAMES = "InterfaceIndex Pipeline PreliteError compose combine same_input lazy_conjunction"
SHAPES = "batch-size input-shape feed fetch tags custom-objects"
FLAGS = {
    "convert": f"output {SHAPES} signature recurrent streaming runtime quantize calibration "
    "quantize-io tolerance allow-custom-ops allow-flex no-verify trust report verbose inputs "
    "io-type keep-float state strip mean std sample-rate metadata labels vocabulary "
    "oldest-runtime keep-composites html",
    "prepare": f"output {SHAPES} recurrent streaming",
    "finish": "output source",
    "verify": f"{SHAPES} inputs tolerance runtime signature trust streaming json "
    "mean std sample-rate",
    "inspect": f"{SHAPES} json signature recurrent runtime trust inputs streaming "
    "mean std sample-rate quantize calibration keep-float no-optimize no-verify profile html",
}
OPT_FLAGS = (
    "pass-pipeline emit from fetch feed split-input-file verify-diagnostics list-passes "
    "mlir-print-ir-before-all mlir-print-ir-after-all mlir-print-ir-after-change mlir-timing "
    "mlir-print-ir-after-failure mlir-print-op-generic mlir-print-debuginfo mlir-pass-statistics "
    "mlir-elide-elementsattrs-if-larger allow-unregistered-dialect dump-pass-pipeline "
    "mlir-pass-pipeline-crash-reproducer run-reproducer verbose"
)
PASSES = {
    "select-implementation": "device fallback",
    "optimize-functions": "inline specialize gradients trim level composites",
    "inline-functions": "level composites xla",
    "specialize-functions": "level composites",
    "pin-shapes": "batch-size input-shape",
    "lower-recurrences": "form no-fusion finder compact",
    **dict.fromkeys(
        ["functionalize-control-flow", "tensor-arrays-to-lists", "lower-block-cells"], ""
    ),
    "lower-ops": "runtime integers",
    "stream-recurrences": "form input-shape steps",
    "prepare-for-tflite": "batch-size input-shape recurrent no-fusion streaming runtime",
    **dict.fromkeys(["fold-branches", "trim-library", "inline-symbolic-gradients"], ""),
    **dict.fromkeys(["fuse-maps", "fuse-filters", "fuse-map-filter", "outline-regions"], ""),
    **dict.fromkeys(
        ["simplify", "lower-complex", "fold-zero-products", "block-loops", "lower-tensor-lists"], ""
    ),
}


def test_python_names():
    assert sorted(prelite.__all__) == sorted([*FUNCTIONS, *OTHER_NAMES.split()])
    assert all(getattr(prelite, name) for name in OTHER_NAMES.split())
    for name, parameters in FUNCTIONS.items():
        assert set(parameters.split()) <= set(inspect.signature(getattr(prelite, name)).parameters)


@pytest.mark.parametrize("command", [*FLAGS, "prelite-opt"])
def test_flags(command, capsys):
    try:
        main.main([command, "--help"]) if command in FLAGS else opt.main(["--help"])
    except SystemExit as stop:
        assert not stop.code
    shown = set(re.findall(r"--([a-z][\w-]*)", capsys.readouterr().out))
    assert set(FLAGS.get(command, OPT_FLAGS).split()) <= shown


def test_passes_and_their_options():
    known = known_passes()
    for name, options in PASSES.items():
        assert set(options.split()) <= set(known[name].options())
