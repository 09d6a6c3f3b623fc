PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint bench chaos

demo: .venv/product
	$(BIN)/surefill demo $(ARGS)

test: .venv/test
	$(BIN)/pytest -n 4 --dist worksteal -m 'not slow' $(ARGS)

test-slow: .venv/test
	$(BIN)/pytest -n 4 --dist worksteal -m slow $(ARGS)

lint: .venv/test .venv/lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy examples/trade.py examples/follow_events.py examples/request.py examples/own_contract.py
	$(BIN)/lint-imports
	$(BIN)/python -m surefill_contracts.build --check

bench: .venv/test
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/test
	$(BIN)/python -m tests.chaos $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Surefill needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/test .venv/lint: .venv/product
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(@F)]'
	@touch $@
