PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS := benchmarks/.peers
INSTALL := -m pip install --quiet --disable-pip-version-check --constraint requirements/pins.txt

.PHONY: demo test test-without-torch test-system test-optimised test-exhaustive test-gpu lint cuda-plugin h100-estimate benchmark

demo: $(VENV)/installed
	$(BIN)/meshloom demo

test: $(VENV)/installed-torch test-without-torch

# Skips the comparisons with `transformers` unless PyTorch is there. The slow files come first as they are.
test-without-torch: $(VENV)/installed-dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not system and not exhaustive"

# Some need SeaweedFS's `weed`, Chromium, Slurm or Open MPI on the PATH, or root for a network namespace.
# Without, they are skipped.
test-system: $(VENV)/installed-dev $(VENV)-tf/installed $(VENV)-cuda/installed
	MESHLOOM_CUDA_PLUGIN=$(VENV)-cuda \
	MESHLOOM_TEST_TF_PYTHON=$(abspath $(VENV)-tf/bin/python) \
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m "system and not exhaustive"

# The other tests turn XLA's optimisations off, to compile sooner.
test-optimised: $(VENV)/installed-dev $(VENV)/installed-torch
	MESHLOOM_TEST_OPTIMISED=1 $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m optimised

# Every family on every kind of mesh, and each recipe's further cases. CI has no time for these.
test-exhaustive: $(VENV)/installed-dev $(VENV)/installed-torch $(VENV)-transformers-4/installed
	MESHLOOM_TEST_TRANSFORMERS_4=$(abspath $(VENV)-transformers-4) \
	$(BIN)/pytest --quiet --numprocesses 2 -m exhaustive

# Needs JAX's plugin for CUDA in the environment. docs/accelerators.md has the command for an offline machine.
test-gpu: $(VENV)/installed-dev
	MESHLOOM_TEST_GPU=1 $(BIN)/pytest --quiet tests/gpu

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/installed $(PEERS)/installed
	! command -v nvidia-smi || $(BIN)/python $(INSTALL) --editable '.[cuda]'
	$(BIN)/python benchmarks/speed $(ARGS)

# Compiles for H100s and estimates the speed. It needs Linux and no GPU.
h100-estimate: $(VENV)-cuda/installed
	MESHLOOM_CUDA_PLUGIN=$(VENV)-cuda $(BIN)/python benchmarks/h100 $(ARGS)

cuda-plugin: $(VENV)-cuda/installed

$(VENV)/installed: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed requirements/dev.txt
	$(BIN)/python $(INSTALL) --requirement requirements/dev.txt
	touch $@

$(VENV)/installed-torch: $(VENV)/installed
	$(BIN)/python $(INSTALL) torch sentence-transformers peft trl
	touch $@

# Apart, because other libraries behave differently when TensorFlow is installed.
$(VENV)-tf/installed: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv $(VENV)-tf
	$(VENV)-tf/bin/python $(INSTALL) --editable '.[tf]'
	touch $@

# Only packages, to go before the others on the path, so that PyTorch is not installed twice.
$(VENV)-transformers-4/installed: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --upgrade --no-warn-conflicts --target $(@D) transformers==4.57.6
	touch $@

# Only the compiler, without CUDA's libraries, and apart, so that nothing else loads it.
$(VENV)-cuda/installed: $(VENV)/installed
	$(BIN)/python $(INSTALL) --upgrade --no-warn-conflicts --target $(@D) nvidia-cuda-nvcc-cu12==12.9.86 \
		jax-cuda12-plugin==$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')
	touch $@

$(PEERS)/installed: requirements/pins.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python $(INSTALL) torch transformers accelerate sentence-transformers peft trl
	touch $@
