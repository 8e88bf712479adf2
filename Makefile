# `make run` and `make test` create .venv on first use. To choose torch's build, pass it: make run TORCH=torch==2.13.0
PYTHON ?= python3
TORCH ?=
BIN := .venv/bin
SOURCE := conf experiments optim receipts

.PHONY: run test lint types

run: .venv/.run
	$(BIN)/gpu-receipts run experiment=native 'arms=[eager,bf16,compact,tuned]'

test: lint types
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# The four folders install as gpu_receipts.<folder>, so mypy looks at them through a folder of links.
types: .venv/.test
	mkdir -p .venv/types/gpu_receipts
	for folder in $(SOURCE); do ln -sfn ../../../$$folder .venv/types/gpu_receipts/$$folder; done
	cd .venv/types && ../bin/mypy --config-file ../../pyproject.toml -p gpu_receipts

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable . $(TORCH)
	touch $@

.venv/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev,deepspeed,pocl,slurm,tensorboard]' $(TORCH)
	touch $@
