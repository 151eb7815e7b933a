# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
PYTEST := $(BIN)/python -m pytest --numprocesses 3 --dist worksteal
export PATH := $(BIN):$(PATH)
# Tests start hundreds of processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

FAULTS ?= 200
SEED ?= 1

.PHONY: demo test test-long test-servers test-frameworks test-extras test-wheel test-pythons lint \
	chaos fuzz bench bench-dashboard

demo: $(VENV)/.demo  ## Trains CartPole on 4 workers, with or without a Redis installed.
	$(BIN)/runfold run --run cartpole -- $(BIN)/python examples/cartpole.py

# Random searches, and tests that start many processes or torch's compiler.
LONG := $(addprefix tests/,core/test_evaluation_oracle.py \
	aggregator/test_forgetting.py aggregator/test_restart_model.py \
	cli/test_cli_findings.py cli/test_cli_history.py cli/test_why.py docs/test_examples.py \
	history/test_folder.py producer/test_children.py producer/test_compiled.py \
	producer/test_signals.py producer/test_watching.py reader/test_history.py \
	reader/test_compare.py reader/test_run_record.py)

test: $(VENV)/.test
	$(PYTEST) $(addprefix --ignore ,$(LONG))

test-long: $(VENV)/.test
	$(PYTEST) $(LONG)

test-servers: $(VENV)/.test  ## Redis 8, Valkey, Sentinel, Cluster, TLS, and a short fault run.
	$(PYTEST) tests/chaos tests/servers

test-frameworks: $(VENV)/.frameworks
	$(PYTEST) tests/frameworks

test-extras: $(VENV)/.extras .servers/axe/node_modules  ## The exports, and the dashboard in browsers.
	$(PYTEST) tests/extras

test-wheel: $(VENV)/.base
	PYTHON=$(BIN)/python .ci/installed

# Neither Python gets torch or scikit-learn, and these files can't be imported without them.
WITHOUT_TORCH := --ignore tests/core/test_same.py --ignore tests/core/test_evaluation_oracle.py \
	$(foreach name,compiled devices producer_input,--ignore tests/producer/test_$(name).py)

test-pythons: .servers/python-newest/.test .servers/python-free-threaded/.test  ## Needs micromamba.
	.servers/python-newest/bin/python -m pytest --numprocesses 3 tests/core tests/producer \
		$(WITHOUT_TORCH)
	PYTHON_GIL=0 .servers/python-free-threaded/bin/python -m pytest --numprocesses 3 tests/producer \
		$(WITHOUT_TORCH)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python tests/chaos --faults $(FAULTS) --seed $(SEED)

fuzz: $(VENV)/.fuzz
	PYTHONPATH=tests $(BIN)/python tests/fuzz_decoder.py

bench: $(VENV)/.bench  ## SECTIONS="logging merging" runs only those.
	PYTHONPATH=tests $(BIN)/python benchmarks/run.py $(SECTIONS)

bench-dashboard: $(VENV)/.bench  ## Needs Chromium on PATH.
	$(BIN)/python benchmarks/dashboard.py

.servers/axe/node_modules:
	npm install --prefix $(@D) --no-save --no-audit --no-fund --ignore-scripts axe-core@4.14.1

.servers/python-newest/.test: PACKAGE = python
.servers/python-free-threaded/.test: PACKAGE = python-freethreading
.servers/python-%/.test: pyproject.toml requirements/pythons.txt
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge $(PACKAGE) pip
	$(@D)/bin/python -m pip --disable-pip-version-check --quiet install \
		--requirement requirements/pythons.txt
	touch $@

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --editable .
	touch $@

# torch goes in alone and first, so that no other package chooses its version.
$(VENV)/.torch: $(VENV)/.base
	$(PIP) install torch==2.13.0
	touch $@

$(VENV)/.test $(VENV)/.fuzz: $(VENV)/.torch
$(VENV)/.frameworks $(VENV)/.extras $(VENV)/.bench: $(VENV)/.test
$(VENV)/.%: requirements/%.txt $(VENV)/.base
	$(PIP) install --requirement $<
	touch $@
