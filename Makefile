PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV   := .venv
BIN    := $(VENV)/bin
ENGINE := .tools/transformers
COMPILED := .tools/compiled

BENCHMARKS ?= cpu capacity stalls bodies chaos control_plane picking scraping scheduling scheduling.simulated \
	scaling gateway fairness policy model_serving statefulset

# The tests start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-plain compiled test-compiled lint test-engine fuzz bench crds schema lock

demo: $(VENV)/.runtime ## Serve the router over simulated engines
	$(BIN)/inferlane demo

test: ## Lint, check types and layers, and run the tests, plain and compiled
	$(MAKE) -j4 test-compiled test-plain lint MARKERS='not compiled_only'

# Files run in directory order, so that the slow cluster tests do not start last.
test-plain: $(VENV)/.dev
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder -m '$(MARKERS)'

# A copy of the checkout with the wheel unpacked over it. Optimisation is off, for a faster build.
compiled: | $(BIN)/pip
	rm -rf $(COMPILED) && mkdir -p $(COMPILED)
	INFERLANE_COMPILE=1 MYPYC_OPT_LEVEL=0 PIP_CONSTRAINT=requirements.lock \
		$(BIN)/pip wheel --quiet --no-deps --wheel-dir $(COMPILED) .
	cp -R config testkit tests pyproject.toml $(COMPILED) && ln -s .. $(COMPILED)/.tools
	cd $(COMPILED) && $(CURDIR)/$(BIN)/python -m zipfile -e *.whl .

test-compiled: compiled $(VENV)/.dev ## Run the request path's tests on the compiled build
	cd $(COMPILED) && $(CURDIR)/$(BIN)/python -m router --version | grep 'compiled build'
	cd $(COMPILED) && $(CURDIR)/$(BIN)/python -m pytest -n 4 tests/router -m 'not plain_only'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	nice $(BIN)/mypy
	$(BIN)/lint-imports

test-engine: $(VENV)/.dev $(ENGINE)/bin/guidellm ## Route real clients to real engines, on the CPU
	$(BIN)/pytest tests/real_engine tests/router/test_differential.py

fuzz: $(VENV)/.dev ## Fuzz the response parser and the event scanner for a minute
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz.parsers -max_total_time=60

bench: $(VENV)/.dev ## Run BENCHMARKS, one after another. Keep the machine otherwise idle
	@set -e; for name in $(BENCHMARKS); do \
		printf '\n## %s\n\n' $$name; $(BIN)/python -m benchmarks.$$name; done

crds: $(VENV)/.runtime ## Write config/crd from the typed specs
	$(BIN)/inferlane crds --output config/crd

schema: $(VENV)/.runtime ## Write the chart's schema of router.config from the config's models
	$(BIN)/python -m config.values_schema

lock: ## Upgrade and pin every dependency (needs uv)
	uv pip compile --quiet --universal --all-extras --upgrade --python-version $(PYTHON_VERSION) \
		--no-header --no-annotate pyproject.toml -o requirements.lock

$(ENGINE)/bin/guidellm:
	$(PYTHON) -m venv $(ENGINE)
	$(ENGINE)/bin/pip install --quiet torch==2.13.0 'transformers[serving]==5.27.1' guidellm==0.8.1

$(BIN)/pip:
	@$(PYTHON) --version > /dev/null 2>&1 || { echo "$(PYTHON) was not found. Install it, for example" \
		"with 'uv python install $(PYTHON_VERSION)', or set PYTHON to its path." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml requirements.lock | $(BIN)/pip
	$(BIN)/pip install --quiet -c requirements.lock -e .
	touch $@

$(VENV)/.dev: pyproject.toml requirements.lock | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile -c requirements.lock -e '.[dev,kv-events,tracing]'
	touch $@ $(VENV)/.runtime
