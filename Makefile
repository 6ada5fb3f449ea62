PYTHON ?= python3
BIN := .venv/bin
# ONNX Runtime would otherwise report each session of the tests to its maker.
export ORT_DISABLE_TELEMETRY := 1

.PHONY: run install test test-long lint format docs

run: install
	$(BIN)/modelkiln serve

install: .venv/installed

.venv/installed: pyproject.toml client/pyproject.toml constraints.txt $(wildcard scripts/install*) \
		tests/targets/tensorrt/classic/wheels.txt
	PYTHON="$(PYTHON)" scripts/install.sh
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The tests start hundreds of processes, and PYTHONDONTWRITEBYTECODE would make each compile anew.
# Two halves run at once, each on one core.
test: lint
	$(BIN)/python -m compileall -q app client modelkiln workers
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

# Each file runs in one process, so that a census is taken once.
test-long: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[pretrained]"
	$(BIN)/python -m compileall -q app client modelkiln workers
	OMP_NUM_THREADS=1 $(BIN)/pytest -m long --numprocesses 2 --dist loadfile --no-loadscope-reorder

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: install
	$(BIN)/python -m scripts.tables
	$(BIN)/python -m modelkiln.render.schema > docs/report.schema.json
