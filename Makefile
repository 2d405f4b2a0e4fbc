PYTHON ?= python3
BIN := .venv/bin

.PHONY: apps install demo test lint bench devices gpu gpu-quick matrix docs fuzz pretrained versions older-runtimes platforms

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python -m fixtures.demo build/demo
	$(BIN)/prelite convert build/demo -o build/demo.tflite --batch-size 1

test: install
	$(BIN)/pytest -n 2 --dist loadfile --ignore tests/gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[bench]'
	$(BIN)/python -m benchmarks

pretrained: install
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[pretrained]'
	$(BIN)/python -m benchmarks.pretrained

# MediaPipe's own requirements would replace packages of ours, so it has a folder of its own.
build/apps/installed: | install
	$(BIN)/pip install --quiet --disable-pip-version-check --target build/apps/mediapipe matplotlib certifi
	$(BIN)/pip install --quiet --disable-pip-version-check --target build/apps/mediapipe --no-deps \
	  'mediapipe==1.5.*' opencv-python-headless
	npm install --silent --no-package-lock --no-audit --prefix build/apps @litertjs/core@2.5
	touch $@

apps: build/apps/installed
	$(BIN)/python -m benchmarks.apps build/apps

devices: install
	$(BIN)/python -m benchmarks.devices

# A software driver, which needs the Vulkan loader of the system.
GPU_DRIVER := build/lavapipe
ON_THE_GPU = PRELITE_NEEDS_GPU=1 \
	VK_ICD_FILENAMES=$$(echo $(abspath $(GPU_DRIVER))/share/vulkan/icd.d/lvp_icd*.json)

$(GPU_DRIVER):
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge 'mesa-lavapipe>=26.2'

gpu-quick: install $(GPU_DRIVER)
	$(ON_THE_GPU) $(BIN)/pytest -n 2 -m 'not thorough' tests/gpu

gpu: install $(GPU_DRIVER)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[bench,pretrained]'
	$(ON_THE_GPU) $(BIN)/pytest -n 2 tests/gpu tests/rewrite/test_tflite_rules.py
	$(ON_THE_GPU) $(BIN)/python -m benchmarks.gpu

matrix: install
	$(BIN)/python -m benchmarks.matrix

docs: install
	$(BIN)/python -m fixtures.pass_reference > docs/passes.md
	$(BIN)/python -m fixtures.op_reference > docs/ops.md
	$(BIN)/python -m fixtures.rewrite_reference > docs/rewrites.md

fuzz: install
	$(BIN)/python -m fixtures.fuzz --count 100000
	$(BIN)/python -m fixtures.random_models --count 2000
	$(BIN)/python -m fixtures.fuzz_converter --count 2000
	$(BIN)/python -m fixtures.random_stablehlo --count 100

# Each version gets an environment of its own, in which installing prelite must leave it in place.
VERSIONS := 2.16.2 2.19.1 2.22.1
QUICK_TESTS := tests/api tests/cli/test_convert.py tests/control_flow tests/formats/test_graphdef.py \
	tests/quantization tests/recurrent/test_loops.py tests/streaming/test_attention.py \
	tests/streaming/test_stream.py tests/verification
PLATFORMS := macosx_14_0_arm64 manylinux_2_27_aarch64,manylinux2014_aarch64 win_amd64

versions: $(VERSIONS:%=version-%)

# Later Keras releases need NumPy 2.
version-2.16.2: PINS := 'keras<3.11'
# The StableHLO of 2.16 lacks ops that these tests write.
version-2.19.1 version-2.22.1: QUICK_TESTS += tests/stablehlo

version-%:
	$(PYTHON) -m venv build/tensorflow-$*
	build/tensorflow-$*/bin/pip install --quiet tensorflow==$* 'tf-keras==$(basename $*).*' $(PINS)
	build/tensorflow-$*/bin/pip install --quiet --editable '.[dev]'
	build/tensorflow-$*/bin/pip freeze | grep -x tensorflow==$*
	build/tensorflow-$*/bin/pytest -n 2 --dist loadfile $(QUICK_TESTS)

# tflite-runtime 2.14 needs NumPy 1, and Python 3.9 to 3.11.
older-runtimes: install
	$(PYTHON) -m venv build/tflite-2.14
	build/tflite-2.14/bin/pip install --quiet tflite-runtime==2.14.0 'numpy<2'
	$(BIN)/python -m benchmarks.older_runtimes 2.14 build/tflite-2.14/bin/python

platforms: install
	for platform in $(PLATFORMS); do \
	  $(BIN)/pip install --quiet --dry-run --ignore-installed --only-binary :all: --target build/none \
	    $$(printf -- '--platform %s ' $$(echo $$platform | tr , ' ')) '.[keras2]' || exit; \
	done
