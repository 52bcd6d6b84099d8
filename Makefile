# Each target creates .venv if it must. ARGS goes to the command: make run ARGS='dtype=fp8'
PYTHON ?= python3
HAS_NVIDIA_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
EXTRAS ?= dev,slurm$(if $(HAS_NVIDIA_GPU),$(COMMA)cuda)
COMMA := ,
BIN := .venv/bin
INSTALLED = .venv/installed-$(subst $(COMMA),-,$(EXTRAS))

.PHONY: run test test-gpu test-gpu-quick lint ui bench install

run: $(INSTALLED)
	$(BIN)/python -m pipeline $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest -m "not gpu" --numprocesses auto --maxprocesses 8 --dist loadfile $(ARGS)

test-gpu: $(INSTALLED)
	$(BIN)/python -m pytest -m gpu $(ARGS)

test-gpu-quick: $(INSTALLED)
	$(BIN)/python -m pytest tests/test_hopper_variants_gpu.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ui: $(INSTALLED)
	$(BIN)/python -m pipeline.reporting.ui $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.figures $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
