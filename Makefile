MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
FLAGS ?=
VENV ?= .venv

# Run by a Python, this fails if it is too old.
NEW_ENOUGH = import sys; sys.exit(sys.version_info < (3, 11))

# The first Python that is new enough and can make an environment: on the PATH, from uv, or from pyenv.
PYTHON ?= $(shell \
	for python in python3 python3.12 python3.13 python3.11 python3.14 \
			"$$HOME"/.local/bin/python3.* "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/3.*/bin/python; do \
		if "$$python" -c 'import ensurepip; $(NEW_ENOUGH)' 2>/dev/null; then echo "$$python"; exit; fi; \
	done; echo python3)

# CUDA 13 needs a driver from 580 on, and cards of compute capability 7.5 or more. CUDA 12 runs on those too, so an
# environment that has it keeps it.
CUDA = $(if $(wildcard $(VENV)/has-cuda12),cuda12,$(shell \
	nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '$$1 + 0 < 580 || $$2 + 0 < 7.5 { old = 1 } END { print (old || !NR) ? "cuda12" : "cuda" }'))

# CUDA if an NVIDIA GPU answers, tpu if one of Google's accelerator chips is on the PCI bus, or else cpu.
HARDWARE ?= $(shell \
	if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then echo $(CUDA); \
	elif grep -qsE 'v0*1AE0d0*(27|56|5E|62|63|6F|76|7C|83)sv' /sys/bus/pci/devices/*/modalias; then echo tpu; \
	else echo cpu; fi)

.PHONY: serve test lint usable-venv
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

# The project with one extra. A CPU needs none. The two CUDAs overwrite each other's libraries, so they are never mixed.
$(VENV)/has-%: pyproject.toml | $(VENV)/bin/pip
	@$(if $(and $(filter cuda%,$*),$(filter-out %/has-$*,$(wildcard $(VENV)/has-cuda*))), \
		echo "$(VENV) has another CUDA than that of the $* extra. Remove $(VENV) and run make again." >&2; exit 1)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable '.$(filter-out [cpu],[$*])'
	@touch $@

$(VENV)/bin/pip: | usable-venv
	@if ! $(PYTHON) -c '$(NEW_ENOUGH)'; then \
		echo "jaxinfer needs Python 3.11 or later with its venv module, and $(PYTHON) is not that." >&2; \
		echo "Name one with PYTHON=, or get one: pip install uv && python3 -m uv python install 3.12" >&2; \
		exit 1; \
	fi
	$(PYTHON) -m venv $(VENV) $(if $(wildcard $(VENV)),,|| { rm -rf $(VENV); exit 1; })

usable-venv:
	@if [ -e $(VENV)/pyvenv.cfg ] && ! $(VENV)/bin/python -c '$(NEW_ENOUGH)' 2>/dev/null; then \
		echo "The Python of $(VENV) is gone, or older than 3.11. Remove $(VENV) and run make again." >&2; \
		exit 1; \
	fi
