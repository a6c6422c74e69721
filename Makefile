BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
BENCHMARKS := checking modules examples chart training quantizing compiling decoding gpu loading building sizing \
	editor pictures

.PHONY: install lint test test-checkpoints bench

install:
	python3 -m venv .venv
	$(PIP) --editable ".[dev]"

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
	$(BIN)/netdsl fmt --check examples ops
	$(BIN)/python tools/generate_docs.py --check

test:
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto

test-checkpoints:
	$(BIN)/pytest -m checkpoints -s tests/checkpoints

# Whole-process figures are taken from a copy installed on its own, as users have it.
bench:
	$(PIP) hndl==0.10.0
	python3 -m venv --clear build/installed
	build/installed/bin/pip install --quiet ".[lsp]"
	for name in $(BENCHMARKS); do NETDSL=$(CURDIR)/build/installed/bin/netdsl $(BIN)/python benchmarks/$$name.py || exit 1; done
