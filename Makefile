PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt
BENCHMARKS := checking modules examples chart training quantizing decoding gpu loading planning editor importing

.PHONY: demo install lint test test-checkpoints bench

demo: .venv/torch.installed
	$(BIN)/netdsl check examples/swiglu.net
	mkdir -p build/demo
	$(BIN)/netdsl build examples/swiglu.net -o build/demo/swiglu.py --quiet
	cd build/demo && ../../$(BIN)/python -c 'import torch, swiglu; print(swiglu.Model()(torch.randn(4, 16)).shape)'

install: .venv/dev.installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# A stamp for each extra, so that it is installed again only when the requirements change.
.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable ".[$*]"
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
	$(BIN)/netdsl fmt --check examples ops
	$(BIN)/python tools/generate_docs.py --check

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto

test-checkpoints: install
	$(BIN)/pytest -m checkpoints -s tests/checkpoints

# Whole-process figures are taken from a copy installed on its own, as users have it.
bench: install
	$(PIP) hndl==0.10.0 gguf llama-cpp-python nncf scikit-image scikit-learn
	$(PYTHON) -m venv --clear build/installed
	build/installed/bin/pip install --quiet ".[lsp]"
	for name in $(BENCHMARKS); do \
		date "+%T $$name"; NETDSL=$(CURDIR)/build/installed/bin/netdsl $(BIN)/python benchmarks/$$name.py || exit 1; \
	done
