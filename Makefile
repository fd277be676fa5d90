PYTHON ?= python3
BIN = .venv/bin
# `make test PINS=` in a new checkout takes the newest release of every library.
PINS ?= --constraint constraints.txt
INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python $(PINS) --editable
VLLM_BIN = .venv-vllm/bin

.PHONY: test test-wheel test-vllm test-vllm-slow gpu-check docs demo pins

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-wheel: .venv/.dev
	.ci/wheel

test-vllm: .venv-vllm/.installed
	$(VLLM_BIN)/pytest tests_vllm -m 'not slow'

# A compiled model, tensor parallelism and more model families.
test-vllm-slow: .venv-vllm/.installed
	$(VLLM_BIN)/pytest tests_vllm -m slow

# It installs nothing, since a GPU's machine may have no network: it takes .venv if there is one, and else PYTHON.
gpu-check:
	.ci/gpu $(firstword $(wildcard $(BIN)/python) $(PYTHON))

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

demo: .venv/.installed
	$(BIN)/probe-pipeline demo

# Run it in a new checkout, on the oldest Python that we support. What torch's GPU builds bring is left to torch.
pins: PINS =
pins: .venv/.dev
	$(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable | grep -Ev '^(torch=|triton|nvidia|cuda)' > constraints.txt

# torch is pinned here only: the package itself takes any release from 2.11 on.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 uv
	$(INSTALL) .
	touch $@

.venv/.dev: .venv/.installed
	$(INSTALL) '.[dev]'
	touch $@

# vLLM's own wheel, run on the CPU: tests_vllm/cpu_stand_ins replaces its compiled kernels.
.venv-vllm/.installed: pyproject.toml tests_vllm/left-out.txt tests_vllm/cpu_stand_ins/pyproject.toml
	$(PYTHON) -m venv .venv-vllm
	$(VLLM_BIN)/pip install --quiet torch==2.13.0 uv
	$(VLLM_BIN)/uv pip install --quiet --python $(VLLM_BIN)/python --excludes tests_vllm/left-out.txt \
		--editable '.[vllm,peft]' --editable tests_vllm/cpu_stand_ins pytest
	touch $@
