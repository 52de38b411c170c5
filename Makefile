PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: help install run test test-gpu lint bench bench-gpu bench-cpu bench-paper schemas
.DEFAULT_GOAL := help

help: ## list these targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 14

install: $(INSTALLED) ## make .venv, with every extra, at the tested versions

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

run: $(INSTALLED) ## the four best of a beam search for each sample prompt
	$(BIN)/batchgen run jobs/sample.parquet --n 4 --beam 4 --max-tokens 48 --output out/sample
	$(BIN)/batchgen show out/sample

test: $(INSTALLED) ## run the tests that need no GPU
	$(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile -m "not gpu"

test-gpu: $(INSTALLED) ## run those that need one
	$(BIN)/python -m pytest -q -m gpu

lint: $(INSTALLED) ## style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(INSTALLED) ## six workloads on two model shapes, with random weights
	$(BIN)/python -m benchmarks.yardstick $(ARGS)

bench-gpu: $(INSTALLED) ## the GPU tests and every GPU measurement, as JSON in out/gpu
	$(BIN)/python -m benchmarks.gpu $(ARGS)

bench-paper: $(INSTALLED) ## the experiments of the PagedAttention paper
	$(BIN)/python -m benchmarks.paper $(ARGS)

bench-cpu: $(INSTALLED) ## a real model on the CPU, beside transformers
	$(BIN)/python -m benchmarks.cpu $(ARGS)

schemas: $(INSTALLED) ## write schemas/ again from the code
	$(BIN)/python -m batchgen.schemas schemas

include jobs/recipes.mk
