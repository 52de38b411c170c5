# A target runs in .venv, which it makes if need be. With PYTHON=... it runs this checkout in that Python's
# environment instead, and installs nothing; only `make install` takes PYTHON as the Python to make .venv from.

# A GPU host often has its packages and no network. Until .venv exists, these targets use python3 if it will do.
ifeq ($(PYTHON)$(wildcard .venv/installed),)
ifneq ($(filter test-gpu bench-gpu,$(MAKECMDGOALS)),)
PYTHON := $(shell python3 scripts/check_environment.py && echo python3)
endif
endif

ifeq ($(PYTHON),)
RUN := .venv/bin/python
BATCHGEN ?= .venv/bin/batchgen
INSTALLED := .venv/installed
INSTALLED_DEV := .venv/installed-dev
else
RUN := $(PYTHON)
BATCHGEN ?= $(PYTHON) -m batchgen
export PYTHONPATH := $(CURDIR):$(CURDIR)/kernels$(if $(PYTHONPATH),:$(PYTHONPATH))
endif

MAKE_VENV = test -x .venv/bin/pip || $(or $(PYTHON),python3) -m venv .venv
PIP_INSTALL = .venv/bin/python -m pip install --quiet --prefer-binary --constraint constraints.txt --editable
TWO_PROCESSES = $(shell $(RUN) -c 'import xdist' 2>/dev/null && echo --numprocesses 2 --dist loadfile)
ARM_TESTS = -k "not triton" tests/kernels tests/device/test_int8.py --ignore tests/kernels/test_compile.py

.PHONY: help install run test test-slow test-gpu test-simulated test-cards test-models test-lowest test-newest check-wheels
.PHONY: test-arm fuzz soak lint schemas bench bench-gpu bench-host bench-cpu bench-images bench-paper
.DEFAULT_GOAL := help

help: ## list these targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 16

install: .venv/installed-dev ## make .venv, with every extra, at the tested versions

.venv/installed: pyproject.toml constraints.txt
	$(MAKE_VENV)
	$(PIP_INSTALL) ".[images]"
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt
	$(MAKE_VENV)
	$(PIP_INSTALL) ".[dev]"
	touch .venv/installed $@

run: $(INSTALLED) ## the four best of a beam search for each sample prompt
	$(BATCHGEN) run jobs/sample.parquet --n 4 --beam 4 --max-tokens 48 --output out/sample $(ARGS)
	$(BATCHGEN) show out/sample

test: $(INSTALLED_DEV) ## run the tests that need no GPU
	$(RUN) -m pytest -q $(TWO_PROCESSES) -m "(not gpu or simulated) and not slow" $(ARGS)

test-slow: $(INSTALLED_DEV) ## those that take too long for `make test`: more models, types and processors
	$(RUN) -m pytest -q $(TWO_PROCESSES) -m "(not gpu or simulated) and slow" $(ARGS)

test-gpu: $(INSTALLED_DEV) ## run those that need one
	$(RUN) -m pytest -q -m gpu $(ARGS)

test-simulated: $(INSTALLED_DEV) ## run those on a simulated GPU
	$(RUN) -m pytest -q $(TWO_PROCESSES) -m gpu --simulate L4 $(ARGS)

test-cards: $(INSTALLED_DEV) ## compile every kernel for seven kinds of GPU, which needs none
	$(RUN) -m pytest -q -s tests/kernels/sweep_cards.py $(ARGS)

test-arm: $(INSTALLED_DEV) ## run the CPU kernels as Arm code, under QEMU; ARGS='--arm apple-m1' chooses
	$(RUN) -m pytest -q $(TWO_PROCESSES) --arm graviton2 -m "not gpu and not slow" $(ARM_TESTS) $(ARGS)

test-models: $(INSTALLED_DEV) ## a tiny model of every causal type of transformers; ARGS='gptj phi' chooses
	$(RUN) tests/model/sweep_models.py $(ARGS)

test-lowest: $(INSTALLED_DEV) ## the main job on the lowest allowed versions, beside the tested ones
	$(RUN) -m scripts.compare_versions lowest $(ARGS)

test-newest: $(INSTALLED_DEV) ## the same on the newest
	$(RUN) -m scripts.compare_versions newest $(ARGS)

fuzz: $(INSTALLED_DEV) ## fuzz each parser for ten minutes; ARGS='csv --seconds 60' chooses
	$(RUN) tests/fuzz/fuzzing.py $(ARGS)

soak: $(INSTALLED_DEV) ## 1,000 kills and I/O faults, checking every row after each; ARGS='--seed 1'
	$(RUN) -m tests.soak $(ARGS)

check-wheels: $(INSTALLED_DEV) ## resolve against published wheels for every platform, installing none
	$(RUN) -m scripts.check_wheels $(ARGS)

lint: $(INSTALLED_DEV) ## style, types and the direction of imports
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c 'from importlinter.cli import lint_imports_command as main; main()' --no-cache

bench: $(INSTALLED) ## the standard workloads on two model shapes, with random weights
	$(RUN) -m benchmarks.yardstick $(ARGS)

bench-gpu: $(INSTALLED_DEV) ## the GPU tests and every GPU measurement, as JSON
	$(RUN) -m benchmarks.gpu $(ARGS)

bench-host: $(INSTALLED) ## the host's milliseconds a step, with no GPU
	$(RUN) -m benchmarks.host $(ARGS)

bench-paper: $(INSTALLED_DEV) ## the experiments of the PagedAttention paper
	$(RUN) -m benchmarks.paper $(ARGS)

bench-cpu: $(INSTALLED_DEV) ## a real model on the CPU, beside transformers, OpenVINO and llama.cpp
	$(RUN) -m benchmarks.cpu $(ARGS)

bench-images: $(INSTALLED_DEV) ## SmolVLM on the CPU: its speed and tokens beside transformers', and its memory
	$(RUN) -m benchmarks.images speed
	$(RUN) -m benchmarks.images memory --tiles 1

schemas: $(INSTALLED) ## write schemas/ again from the code
	$(RUN) -m batchgen.cli.schemas schemas

include jobs/recipes.mk
