PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The build of JAX for this machine's accelerators. To choose another, remove the environment and
# run: make demo JAX='jax[cuda13]'
JAX ?= $(shell if nvidia-smi -L >/dev/null 2>&1; then echo 'jax[cuda12]'; \
	elif [ -e /dev/accel0 ] || grep -qs 0x1ae0 /sys/bus/pci/drivers/vfio-pci/*/vendor; \
	then echo 'jax[tpu]'; else echo jax; fi)

.PHONY: demo test bench

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.group-test $(VENV)/.group-megatron
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2

bench: $(VENV)/.group-bench $(VENV)-peers/.done
	$(BIN)/python -m benchmarks --peers $(VENV)-peers/bin/python

# MosaicML Streaming needs older versions of numpy and transformers than the other peers.
$(VENV)-peers/.done:
	$(PYTHON) -m venv $(VENV)-peers
	$(VENV)-peers/bin/python -m pip install --quiet mosaicml-streaming s3fs obstore
	touch $@

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --editable . '$(JAX)'
	touch $@

$(VENV)/.group-%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --no-compile --group $*
	touch $@
