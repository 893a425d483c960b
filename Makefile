PYTHON ?= python3
BIN := .venv/bin
TIME ?= 2m
INSTALLED := .venv/installed

# pip compiles nothing below, so Python must cache the bytecode of what it imports. Compiling torch takes seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-python test-unit test-slow test-gpu benchmark

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py
	cd demo && ../$(BIN)/nnslim analyze digits.onnx
	cd demo && ../$(BIN)/nnslim prune --data train.csv --val test.csv --target digit --max-loss 2 --time 20s
	cd demo && ../$(BIN)/nnslim bench --batch 1,64

# The static checks use one core, so they run beside the tests.
test: $(INSTALLED)
	$(MAKE) -j2 lint test-python

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-python: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal

test-unit: $(INSTALLED)
	$(BIN)/pytest -n 2 tests/unit

test-slow: $(INSTALLED)
	$(BIN)/pytest -n 2 -m slow

test-gpu: $(INSTALLED)
	$(BIN)/pytest -q -rs -m gpu tests/gpu

# DATA=DIRECTORY reads the data from that directory instead of downloading it. TIME=20s shortens the last column.
benchmark: $(INSTALLED)
	$(BIN)/python examples/benchmarks/make_suite.py results $(DATA)
	$(BIN)/python examples/benchmarks/headline.py results $(TIME)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev,transformers]"
	touch $@
