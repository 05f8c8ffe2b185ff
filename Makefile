MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
FLAGS ?=
PYTHON ?= python3
VENV ?= .venv

# cuda if an NVIDIA GPU answers, tpu if one of Google's accelerator chips is on the PCI bus, or else cpu.
HARDWARE ?= $(shell \
	if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then echo cuda; \
	elif grep -qsE 'v0*1AE0d0*(27|56|5E|62|63|6F|76|7C|83)sv' /sys/bus/pci/devices/*/modalias; then echo tpu; \
	else echo cpu; fi)

.PHONY: serve test lint
.PRECIOUS: $(VENV)/has-%

serve: $(VENV)/has-$(HARDWARE)
	$(VENV)/bin/jaxinfer serve $(MODEL) $(FLAGS)

# The test models are tiny, so their time goes into compiling, and optimising their machine code would double it.
test: $(VENV)/has-test
	XLA_FLAGS=--xla_backend_optimization_level=0 $(VENV)/bin/pytest -n 2 --dist worksteal $(FLAGS)

lint: $(VENV)/has-lint $(VENV)/has-test
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

# The project with one extra. A CPU needs none.
$(VENV)/has-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable '.$(filter-out [cpu],[$*])'
	@touch $@

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)
