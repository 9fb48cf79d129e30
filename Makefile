PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet

.PHONY: demo test lint format bench docs matrix gpu-check

demo: .venv/examples.stamp
	$(BIN)/python examples/language_model.py $(ARGS)

test: .venv/examples.stamp .venv/test.stamp
	$(BIN)/python -m torch_ops
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: .venv/examples.stamp .venv/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: .venv/lint.stamp
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

# One operator alone: make bench ARGS=hsigmoid
bench: .venv/examples.stamp .venv/bench.stamp
	$(BIN)/python -m benchmarks $(ARGS)

# The pages and the API reference, as site/README.html
docs: .venv/docs.stamp
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . site

# Other compilers, PyTorch versions and processors. One part alone: make matrix ARGS=arm
matrix: .venv/examples.stamp .venv/test.stamp
	$(BIN)/python -m tests.matrix $(ARGS)

# Offline, with $(PYTHON) as it is: that needs torch for CUDA, numpy, ninja and pytest.
gpu-check:
	$(PYTHON) -m tests.gpu_check

NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.venv/torch.stamp:
	$(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	touch $@

.venv/%.stamp: .venv/torch.stamp pyproject.toml setup.py
	$(PIP) --editable '.[$*]'
	touch $@
