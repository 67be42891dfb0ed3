PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install serve test test-all test-oldest-triton test-newest test-oldest lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "rorqual needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

# For example: make serve ARGS='path/to/model --port 8001'
serve: install
	$(BIN)/rorqual serve $(ARGS)

# Many tests start processes, and without cached bytecode each would compile torch anew.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test: install
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: install
	$(PYTEST) $(ARGS)

# Compiles the kernels with the oldest Triton that pyproject.toml admits, which is installed beside .venv's own.
test-oldest-triton: install
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target .venv/oldest-triton \
		triton==$$(sed -nE 's/^ *"triton>=([0-9.]+).*/\1/p' pyproject.toml)
	PYTHONPATH=$(CURDIR)/.venv/oldest-triton PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q tests/ops/test_compilation.py \
		-k test_every_kernel_compiles_and_fits

# Each installs and serves in empty environments, with the newest or the oldest libraries that pyproject.toml admits.
test-newest test-oldest: test-%:
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && export PYTHON=$(PYTHON) && \
		.ci/download $* "$$folder" && .ci/check-install "$$folder" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
