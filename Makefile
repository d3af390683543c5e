PYTHON ?= python3
VENV ?= .venv
PART ?= tests
BIN := $(abspath $(VENV))/bin
NATIVE := setup.py CMakeLists.txt $(shell find csrc -type f)
# Some tests start threads of their own, which must not spin on a core that another worker needs.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q \
	-n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder
TORCH := $(shell grep -o -m 1 "torch==[0-9.]*" pyproject.toml)
export PATH := $(BIN):$(PATH)

.PHONY: demo setup test test-graphs test-oldest test-clients families lint gpu-check

demo: $(VENV)/.demo $(VENV)/.built
	$(BIN)/python examples/demo.py

# All that CI installs. With -j, the kernels compile while pip works.
setup: $(VENV)/.dev $(VENV)/.built $(VENV)/.oracles $(VENV)/.oldest

test: $(VENV)/.dev $(VENV)/.built $(VENV)/.oracles
	PYTHONPATH=$(abspath $(VENV))/oracles $(PYTEST) $(ARGS)

# Graphs are the default on a GPU, so a fixed sample of the decoding tests runs again through their stand-in.
test-graphs: $(VENV)/.dev $(VENV)/.built $(VENV)/.oracles
	PYTHONPATH=$(abspath $(VENV))/oracles $(PYTEST) -n 0 --graphs --sample 50 -m "not hub and not gpu" \
		tests/decoding tests/heads tests/requests --ignore tests/decoding/test_graphs.py $(ARGS)

# What depends on transformers or Triton, again on their oldest supported releases. Those shadow the
# environment's own, whose pytest plugins would then not load.
test-oldest: $(VENV)/.dev $(VENV)/.built $(VENV)/.oldest
	PYTHONPATH=$(abspath $(VENV))/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(PYTEST) -p xdist.plugin -m "oldest and not hub" $(ARGS)

# lm-evaluation-harness, xgrammar, Outlines and Mistral's tokenizers, which are too heavy for CI.
test-clients: $(VENV)/.dev $(VENV)/.built $(VENV)/.clients
	$(BIN)/python -m pytest -q tests/clients/test_clients.py tests/clients/test_harness.py $(ARGS)

# Every model family of transformers against stock `generate`. It takes too long for CI.
families: $(VENV)/.dev $(VENV)/.built
	$(BIN)/python -m tests.families.sweep $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing: it uses the packages of $(PYTHON), so that it runs on a machine with no network.
# PART is tests, targets, baselines or kernels. Each ends within ten minutes.
gpu-check: PATH := $(subst $(BIN):,,$(PATH))
gpu-check:
	$(PYTHON) -m bench.gpu_check --part $(PART) --output build/gpu_check_$(PART).json $(ARGS)

$(VENV)/.pip:
	@echo "== Making $(VENV)"
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q "pip>=25.1" "setuptools>=77.0.3"
	touch $@

# The usual build of torch brings several GB of CUDA libraries, which a machine without a GPU cannot use.
$(VENV)/.torch: $(VENV)/.pip
	@echo "== Choosing a build of torch"
	@nvidia-smi -L 2>/dev/null || $(BIN)/python -m pip install "$(TORCH)+cpu" \
		|| echo "pip's indexes offer no CPU build, so the usual one follows. PIP_EXTRA_INDEX_URL adds an index."
	touch $@

$(VENV)/.demo $(VENV)/.dev $(VENV)/.clients: $(VENV)/.%: pyproject.toml $(VENV)/.torch
	@echo "== Installing the packages of the $* group"
	$(BIN)/python -m pip install --group $*
	touch $@

$(VENV)/.oldest: pyproject.toml $(VENV)/.pip
	rm -rf $(VENV)/oldest
	$(BIN)/python -m pip install -q --no-warn-conflicts --group oldest --target $(VENV)/oldest
	touch $@

$(VENV)/.oracles: pyproject.toml $(VENV)/.pip
	rm -rf $(VENV)/oracles
	$(BIN)/python -m pip install -q --no-deps --group oracles --target $(VENV)/oracles
	touch $@

$(VENV)/.built: pyproject.toml $(VENV)/.pip $(NATIVE)
	@echo "== Compiling the kernels, which takes a few minutes"
	$(BIN)/python -m pip install --no-deps --editable .
	touch $@
