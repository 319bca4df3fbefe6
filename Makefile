PYTHON ?= python3
VENV ?= .venv
# With dev,torch the tests that compare with PyTorch run too.
EXTRAS ?= dev
PYTEST_FLAGS ?= -n auto --maxprocesses 4
BENCH_FLAGS ?=
MODELS ?= fixtures/digits.onnx
PORT ?= 8000

# Hundreds of tests start a process, which would compile the whole package each time.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
# The editable install links each file, so it is redone when a folder gains or loses one.
SOURCE_FOLDERS := $(shell find api cli compiler passes rules runtime training -type d ! -name __pycache__)

.PHONY: demo web test test-slow test-web test-webgpu lint bench runtimes operators install

demo: install
	mkdir -p build/demo
	$(BIN)/autodiff inspect fixtures/digits.onnx
	$(BIN)/autodiff fixtures/digits.onnx -o build/demo/train.onnx --strict
	$(BIN)/autodiff train fixtures/digits.onnx -o build/demo/tuned.onnx \
		--data fixtures/digits_train.npz --validate fixtures/digits_held_out.npz \
		--optimizer adamw,lr=5e-3 --schedule cosine --epochs 10 --log build/demo/log.csv

web: install
	$(BIN)/python examples/web/build.py build/web
	$(BIN)/python -u -m http.server --bind 127.0.0.1 --directory build/web $(PORT)

test: install
	$(BIN)/pytest -m "not (slow or web or webgpu)" $(PYTEST_FLAGS)

test-slow: $(VENV)/.installed-dev,torch
	$(BIN)/pytest -m slow

test-web: install
	$(BIN)/pytest -m "web and not slow" -rfEs tests/benchmarks tests/examples

test-webgpu: $(VENV)/.installed-test,webgpu
	$(BIN)/pytest -m webgpu tests/runtime/engine

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p onnx_autodiff
	$(BIN)/lint-imports

bench: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/jobs
	$(BIN)/python benchmarks/run.py $(BENCH_FLAGS)
	$(BIN)/python benchmarks/modes
	$(BIN)/python benchmarks/scale.py
	$(BIN)/mpiexec -n 2 $(BIN)/python benchmarks/ranks.py

runtimes: $(VENV)/.installed-runtimes
	$(BIN)/python benchmarks/runtimes $(MODELS)

operators: install
	$(BIN)/python docs/make_operators.py

install: $(VENV)/.installed-$(EXTRAS)

$(VENV)/.installed-%: pyproject.toml $(SOURCE_FOLDERS) | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]" --config-settings editable_mode=strict
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
