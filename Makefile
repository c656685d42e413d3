# Each target makes its own virtual environment first. `make run ARGS="--config.seed=1"` passes flags on.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# CUDA 13 needs driver 580 and compute capability 7.5. Override with EXTRA=tpu, or EXTRA= for the CPU.
EXTRA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', *' 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12" }')

# uv does not read pip's settings, so it is given the system's certificates and pip's folders of wheels.
UV_INSTALL = $(BIN)/uv --system-certs pip install --quiet --python $(BIN)/python $(addprefix --find-links=,$(PIP_FIND_LINKS))
export UV_HTTP_TIMEOUT ?= 180

.PHONY: install run test test-slow test-hub test-newest test-notebooks test-gpu-compiler lint

install: $(VENV)/.installed-$(or $(EXTRA),cpu)

run: install
	$(BIN)/python -m rlhf_jax.main --config=configs/ppo_tldr.py $(ARGS)

# The tests simulate eight CPU devices. JAX_PLATFORMS=cuda runs them on a GPU.
test: $(VENV)/.installed-dev
	JAX_PLATFORMS=$${JAX_PLATFORMS:-cpu} $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-slow: $(VENV)/.installed-dev
	JAX_PLATFORMS=$${JAX_PLATFORMS:-cpu} $(BIN)/python -m pytest -n 2 --dist worksteal -m "(slow or browser) and not hub" $(ARGS)

test-hub: $(VENV)/.installed-dev $(VENV)/.installed-compare
	JAX_PLATFORMS=$${JAX_PLATFORMS:-cpu} $(BIN)/python -m pytest -n 2 --dist worksteal -m hub $(ARGS)

# In a VENV of its own, under a Python that the newest JAX supports.
test-newest: $(VENV)/.installed-dev $(VENV)/.installed-cuda12
	JAX_PLATFORMS=$${JAX_PLATFORMS:-cpu} $(BIN)/python -m pytest -n 2 --dist worksteal -m "not hub and not browser and not notebooks" \
		-k "from_the_command_line or eight_devices or a_mesh or release_2_ppo or lowers_for or recording or selftest_passes or a_gpu_plan" $(ARGS)

# Under Python 3.13, as on Colab.
test-notebooks: $(VENV)/.installed-dev
	JAX_PLATFORMS=cpu $(BIN)/python -m pytest -m notebooks $(ARGS)

# Compiles for GPUs without needing one. The CUDA libraries take 5 GB.
test-gpu-compiler: $(VENV)/.installed-dev $(VENV)/.installed-cuda12
	JAX_PLATFORMS=cpu $(BIN)/python -m pytest -n 2 --dist worksteal -m gpu_compiler $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("Python 3.11 to 3.13 is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet "uv>=0.14"

$(VENV)/.installed-%: pyproject.toml | $(BIN)/uv
	$(UV_INSTALL) --editable ".$(if $(filter-out cpu,$*),[$*])"
	@touch $@
