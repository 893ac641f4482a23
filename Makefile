# make lab          open the lessons in JupyterLab      (ARGS="--no-browser --port 9000")
# make test         the quick tests                     (ARGS="-k broadcast")
# make test-broad   the rest of what CI runs: browser, lessons, manual, starts, stand-ins' cases
# make test-all     every test
# make test-cases   a folder's cases on one backend     (BACKEND=queued CASES=folder)
# make test-oldest  the manual's first cell and some lessons, on Colab's versions (needs micromamba)
# make test-newest  the cases and the first lessons, on the newest torch (NEWEST_ENV=folder keeps it)
# make lint         ruff, mypy and the import rules
# make docs         the manual as a site, in build/site
# make bench        speed beside the peers, as ratios   (ARGS="calls --repeat 5")
# make check-wheel  the built wheel, in a new environment
# make notebooks    rerun the lessons and save outputs  (ARGS="01 04")

PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
TORCH ?= torch==2.13.0
BACKEND ?= gloo
CASES ?= tests/cases
# Ranks mostly wait, so more workers than cores still help. A file's tests share their labs.
PARALLEL ?= -n 3 --dist loadfile
BIN := .venv/bin
# Some containers set this, and each of the tests' many processes would then compile rankbook anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: lab test test-broad test-all test-cases test-oldest test-newest lint docs bench notebooks check-wheel stand-in

lab: .venv/has-kit
	$(BIN)/rankbook lab $(ARGS)

test: .venv/has-tools
	$(BIN)/pytest $(PARALLEL) -m "not slow and not broad" $(ARGS)

test-broad: .venv/has-tools
	$(BIN)/pytest $(PARALLEL) -m "broad and not slow" $(ARGS)

test-all: .venv/has-tools
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# BACKEND is gloo, nccl, or one of tests/stand_ins, such as queued or uncuttable.
test-cases: .venv/has-tools
	$(BIN)/pytest tests/test_cases.py --backend="$(BACKEND)" --cases="$(CASES)" $(ARGS)

TEST_TOOLS := hypothesis nbclient "pytest>=9" pytest-timeout
FIRST_LESSONS := 01- or 02- or 03- or 04- or 05-

# The manual's first cell may replace ipyparallel and nothing else, or it would break Colab.
test-oldest:
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
	micromamba create --yes --quiet --prefix "$$work/env" --file environment-oldest.yml; \
	export python="$$work/env/bin/python"; \
	"$$python" -m pip list --format freeze --exclude ipyparallel > "$$work/before"; \
	sed -n 's|/path/to/rankbook|.|; s|^%pip |"$$python" -m pip |p' docs/classroom.md | sh -ex; \
	"$$python" -m pip install --quiet --no-warn-conflicts $(TEST_TOOLS); \
	"$$python" -m pip list --format freeze > "$$work/after"; \
	if grep -vxFf "$$work/after" "$$work/before"; then echo "These were replaced."; exit 1; fi; \
	"$$python" -m pytest -m "not slow" tests/notebook tests/test_notebooks.py \
		tests/features/explorer tests/features/exercises \
		-k "not test_notebooks and not completion or runs_as and ($(FIRST_LESSONS) or 11-)" $(ARGS)

# In an environment that is kept, each run upgrades torch and points rankbook at this checkout.
test-newest:
	set -e; env="$(NEWEST_ENV)"; \
	if [ -z "$$env" ]; then env=$$(mktemp -d); trap 'rm -rf "$$env"' EXIT; fi; \
	[ -x "$$env/bin/python" ] || $(PYTHON) -m venv "$$env"; \
	"$$env/bin/python" -m pip install --quiet --upgrade torch --editable . $(TEST_TOOLS); \
	"$$env/bin/python" -m pip list --format freeze | grep '^torch=='; \
	"$$env/bin/python" -m pytest tests/test_cases.py tests/test_notebooks.py \
		--backend=gloo -k "test_cases or runs_as and ($(FIRST_LESSONS))" $(ARGS)

lint: .venv/has-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The whole checkout is the source, so that the links between pages and lessons also work there.
docs: .venv/has-tools
	rm -rf build/site
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir tools/site . build/site
	@echo "Open build/site/index.html"

# The tests would compile it on first use, and wait for that.
stand-in: .venv/has-tools
	cd tests && ../$(BIN)/python -c "import stand_ins; stand_ins.build()"

# The peer stays out of the environment proper, where it would add itself to JupyterLab.
bench: .venv/has-tools
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/peer jupyter-distributed==0.1.1
	$(BIN)/python tests/benchmarks/run.py $(ARGS)

notebooks: .venv/has-tools
	$(BIN)/python tools/rebuild_lessons.py $(ARGS)

# In a new environment outside the checkout, so that a missing file or dependency shows.
check-wheel: .venv/has-tools
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
	$(BIN)/python -m build --outdir "$$work" .; \
	$(BIN)/python -m venv "$$work/env"; \
	cd "$$work"; \
	env/bin/python -m pip install --quiet --no-compile "$(TORCH)" rankbook-*.whl; \
	env/bin/rankbook lab --copy-only; \
	env/bin/jupyter execute rankbook-lessons/01-*.ipynb

# Each step leaves its mark only once it has succeeded, so an interrupted one is done again.
.venv/has-torch:
	$(if $(PYTHON),,$(error Found no Python 3.11 or newer. Install one, or name it: make PYTHON=/path/to/python))
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install "$(TORCH)"
	touch $@

.venv/has-kit: .venv/has-torch pyproject.toml
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/has-tools: .venv/has-torch pyproject.toml
	$(BIN)/python -m pip install --editable ".[dev]"
	touch .venv/has-kit $@
