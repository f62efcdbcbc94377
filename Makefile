# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PEERS ?=

.PHONY: bench docs test test-docs test-forkserver test-gpu test-slow test-thorough test-minio test-peers test-oldest lint

bench: .venv/.installed
	$(BIN)/feedrate bench --install --loaders feedrate,feedrate-packed,torch,torch-tv,webdataset \
		--recipe imagenet --size 128 --batch-size 32 --batch-sizes none \
		--json feedrate-bench.json --html feedrate-bench.html

test: .venv/.developing
	$(BIN)/pytest -q -n 2 --dist worksteal

# The loader's tests again, with the start method that is the default from Python 3.14 on.
test-forkserver: .venv/.developing
	FEEDRATE_TEST_FORKSERVER=1 $(BIN)/pytest -q -n 2 --dist worksteal tests/loader

# The tests that need a GPU, and a short benchmark. Without one, the benchmark uses a stand-in.
test-gpu: .venv/.developing
	$(BIN)/pytest -q -m gpu
	$(BIN)/python benchmarks/gpu.py

# Training under DDP, Lightning, Accelerate and the Trainer, a short soak, and the longest others.
test-slow: .venv/.frameworks
	$(BIN)/pytest -q -n 2 --dist worksteal -m "slow and not thorough"

# The manual, in site/. A broken link or a docstring that does not fit its function is an error.
docs: .venv/.developing
	$(BIN)/mkdocs build

# The examples of the README, the quick start and the guides.
test-docs: .venv/.frameworks
	$(BIN)/pytest -q -n 2 --dist worksteal -m docs

test-thorough: .venv/.frameworks
	$(BIN)/pytest -q -n 2 --dist worksteal -m thorough

# The tests of object stores again, with the `minio` on PATH in place of moto.
test-minio: .venv/.developing
	FEEDRATE_TEST_MINIO=minio $(BIN)/pytest -q -n 2 --dist worksteal tests/remote tests/storage \
		tests/datasets/test_reading.py

# Every peer, or those in PEERS="hub or squirrel". FFCV needs system packages: see docs/reference/peers.md.
test-peers: .venv/.developing
	$(BIN)/pytest -q -n 2 --dist loadgroup -m peers -k "$(PEERS)"

# The tests on the oldest torch that feedrate allows, in an environment of their own.
test-oldest:
	$(PYTHON) -m venv .venv/oldest
	.venv/oldest/bin/python -m pip install --quiet --editable ".[dev]" "torch==2.6.*" "torchvision==0.21.*"
	.venv/oldest/bin/pytest -q -n 2 --dist worksteal

lint: .venv/.developing
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.developing: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/.installed

.venv/.frameworks: .venv/.developing
	$(BIN)/python -m pip install --quiet --editable ".[frameworks]"
	touch $@
