PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin
EXTRAS := dev,lab,pretrained,phone,cluster,speed
# A twin is a Markdown file with a kernel in its header. Pass TWINS=... to work on a few.
TWINS ?= $(shell grep -rl --include='*.md' --exclude-dir=.ipynb_checkpoints '^  kernelspec:' nbs | sort)
NOTEBOOKS = $(TWINS:.md=.ipynb)

.PHONY: install demo test test-oldest gpu-check lint lab sync figures reproduce

install: .venv/.dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: settings.ini setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.dev: settings.ini setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e '.[$(EXTRAS)]'
	touch $@ .venv/.core

demo: .venv/.core
	$(BIN)/hypfsl run compare -p steps 300

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

# The same tests, with each requirement of the package held at the lowest version that settings.ini allows.
.venv-oldest/.dev: settings.ini setup.py
	$(PYTHON) -m venv .venv-oldest
	sed '/^lab =/,$$d' settings.ini | grep -oE '[a-z-]+>=[0-9.]+' | sed 's/>=/==/' > .venv-oldest/oldest.txt
	.venv-oldest/bin/python -m pip install -c .venv-oldest/oldest.txt -e '.[$(EXTRAS)]'
	touch $@

test-oldest: .venv-oldest/.dev
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest -n 2 --dist worksteal

gpu-check: install
	$(BIN)/hypfsl check --device $(DEVICE)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The root is the clone's, since pages link to outputs/. Autosave is off, so that reading a lesson changes no file.
lab: install
	mkdir -p .venv/share/jupyter/lab/settings
	cp .lab.json .venv/share/jupyter/lab/settings/overrides.json
	$(BIN)/jupyter lab --ServerApp.root_dir=. --LabApp.default_url=/lab/tree/nbs/index.ipynb

SYNC_TWINS = $(BIN)/python -c 'import sys, hypfsl.tools.twins as t; t.sync(sys.argv[1:])' $(TWINS)

sync: install
	@$(SYNC_TWINS)
	@$(BIN)/ruff check --quiet --select I --fix $(NOTEBOOKS)
	@$(BIN)/ruff format --quiet $(NOTEBOOKS)
	@$(BIN)/nbdev-clean --fname nbs
	@$(SYNC_TWINS)
	@$(BIN)/nbdev-export
	@$(BIN)/python -c 'import hypfsl.tools.reference as r; r.REFERENCE.write_text(r.reference_page(), encoding="utf-8")'

# Run the lessons in place, so that the committed notebooks show their figures.
figures: sync
	printf '%s\n' $(filter-out nbs/experiments/%,$(NOTEBOOKS)) | \
		OMP_NUM_THREADS=1 TQDM_DISABLE=1 PYTHONWARNINGS=ignore xargs -P 2 -n 1 $(BIN)/jupyter-execute --inplace
	$(MAKE) sync

reproduce: install
	$(BIN)/hypfsl reproduce
