# Every target sets up what it needs in $(VENV). To use an environment of your own instead, in which
# the project is installed, name its interpreter: make test PY=python3
PYTHON ?= python3
VENV ?= .venv
PY ?= $(VENV)/bin/python
SETUP := $(if $(filter $(VENV)/bin/python,$(PY)),$(VENV)/.installed)
WORKERS ?= 2
RANKS ?= 2
# For test-versions: the Pythons of the interpreter's tests, and the torch and Python of capture's.
INTERPRETER_PYTHONS ?= 3.13 3.14
CAPTURE_TORCH ?= 2.11
CAPTURE_PYTHON ?= 3.12
CAPTURE_VENV := .venv-$(CAPTURE_PYTHON)-torch-$(CAPTURE_TORCH)

.PHONY: setup demo generate finetune distributed test test-full fuzz lint bench
.PHONY: dist pythons test-versions test-interpreter test-capture

setup: $(SETUP)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: setup
	$(PY) examples/demo.py

generate: setup
	$(PY) examples/generate.py

distributed: setup
	$(PY) -m torch.distributed.run --standalone --nproc-per-node $(RANKS) examples/distributed.py

finetune: setup
	$(PY) examples/finetune.py

test: setup
	$(PY) -m pytest -q -n $(WORKERS)

test-full: setup
	THUNDERLITE_FULL_TESTS=1 $(PY) -m pytest -q -n $(WORKERS)

test-versions: test-capture test-interpreter

pythons:
	for version in $(CAPTURE_PYTHON) $(INTERPRETER_PYTHONS); do .ci/find-python $$version || exit; done

$(CAPTURE_VENV)/.installed: pyproject.toml
	python=$$(.ci/find-python $(CAPTURE_PYTHON)) && "$$python" -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "torch==$(CAPTURE_TORCH).*" expecttest numpy pytest
	$(@D)/bin/python -m pip install --quiet --editable .
	touch $@

test-capture: $(CAPTURE_VENV)/.installed
	$(<D)/bin/python -m pytest -q tests/capture

# The interpreter imports only the standard library, so these have no torch.
.venv-%-bare/.installed:
	python=$$(.ci/find-python $*) && "$$python" -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet hypothesis pytest
	touch $@

test-interpreter: $(INTERPRETER_PYTHONS:%=.venv-%-bare/.installed)
	for venv in $(^D); do \
		$$venv/bin/python -m pytest --confcutdir tests/interpreter tests/interpreter || exit; \
	done

fuzz: setup
	$(PY) -m tests.fuzz --workers $(WORKERS)

lint: setup
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -c "from importlinter.cli import lint_imports_command as main; main()"

dist: setup
	$(PY) -m build

bench: setup
	$(PY) benchmarks/memory_bound.py
	$(PY) benchmarks/models.py --kernels --save build/benchmarks/models.json
	$(PY) benchmarks/models_chart.py build/benchmarks/models.json build/benchmarks/models.svg
	$(PY) benchmarks/models.py --workloads llama_forward llama_int8_decode qwen_decode t5_train
	$(PY) benchmarks/models.py --workloads swin_infer efficientnet_train convnext_train
	$(PY) benchmarks/models.py --workloads whisper_train mixtral_train
	$(PY) benchmarks/generation.py
	$(PY) benchmarks/long_runs.py
	$(PY) benchmarks/matmuls.py
	$(PY) benchmarks/host_path.py
	$(PY) benchmarks/long_chain.py
