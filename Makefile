PYTHON ?= python3
MINUTES ?= 9
REPORT ?= gpu-report.md
OLD_ENVS ?= /tmp/old-envs
SIMULATED ?= tests.simulated_cuda pytest -q tests/gpu
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q
CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge --prefix

.PHONY: demo gpu-report test test-exhaustive test-cpu test-simulated lint test-old old-envs

demo: .venv/.installed
	$(BIN)/python -m examples.demo

# Each behaviour once. The GPU's tests run on a simulated device, and then on a real one if there is any: there
# one at a time, as they would take each other's memory.
test: .venv/.installed-for-tests
	$(BIN)/python -m compileall -q common datasets examples benchmarks # once, for the hundreds of processes that the tests start
	PYTEST_ADDOPTS='-m "not exhaustive"' $(MAKE) --jobs 2 test-cpu test-simulated
	if $(BIN)/python -c 'import torch; exit(not torch.cuda.is_available())'; then $(PYTEST) tests/gpu; fi

# What `make test` leaves: the other pipelines, autoencoders and layouts of its grids, and the benchmarks.
test-exhaustive: .venv/.installed-for-tests
	PYTEST_ADDOPTS='-m exhaustive' $(MAKE) --jobs 2 test-cpu test-simulated \
		SIMULATED='benchmarks.report --simulated --minutes 600 --output build/simulated-report.md'

# Three workers even on two cores, as many tests wait for a process or a server.
test-cpu: .venv/.installed-for-tests
	$(PYTEST) -n 3 --dist worksteal --ignore tests/gpu --ignore tests/old

test-simulated: .venv/.installed-for-tests
ifeq ($(shell uname),Linux) # Triton exists for no other system
	$(BIN)/python -m $(SIMULATED)
endif

# The GPU's tests and benchmarks, the most valuable first. Each result is added to REPORT as it comes.
gpu-report: .venv/.installed-for-tests
	$(BIN)/python -m benchmarks.report --minutes $(MINUTES) --output $(REPORT) $(REPORT_FLAGS)

lint: .venv/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The scripts and the loaders on the oldest Python and libraries that they support. Needs micromamba.
test-old: .venv/.installed-for-tests old-envs
	OLD_ENVS=$(OLD_ENVS) $(PYTEST) tests/old

old-envs: $(OLD_ENVS)/loaders/.created $(OLD_ENVS)/scripts/.installed

.venv/.installed: requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.10 or later is needed: make PYTHON=python3.12" if sys.version_info < (3, 10) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

.venv/.installed-for-tests: .venv/.installed tests/requirements.txt
	$(BIN)/python -m pip install -r requirements.txt -r tests/requirements.txt
	touch $@

$(OLD_ENVS)/loaders/.created:
	$(CREATE) $(@D) python=3.9 'pytorch=2.0.*=cpu*' torchvision 'numpy<2' pillow h5py python-xxhash pip pytest
	touch $@

$(OLD_ENVS)/scripts/.created:
	$(CREATE) $(@D) python=3.10 'pytorch=2.4.*=cpu*' torchvision numpy=1.26 pillow=10.0 pip
	touch $@

$(OLD_ENVS)/scripts/.installed: $(OLD_ENVS)/scripts/.created requirements.txt tests/old/requirements.txt
	$(@D)/bin/python -m pip install --quiet -r requirements.txt -r tests/old/requirements.txt
	touch $@
