# Every target sets up .venv by itself. `make BASE_PYTHON=python3.12 ...` picks the interpreter.
BASE_PYTHON ?= python3
VENV ?= .venv
PYTHON = $(VENV)/bin/python
READY = $(VENV)/.ready
TORCH ?= torch==2.14.1 torchvision==0.29.1
LAYERS = ir frontends transforms registry executors runtime

.PHONY: demo test test-slow lint types tree

demo: $(READY)
	$(PYTHON) examples/demo.py

test: $(READY)
	$(PYTHON) -m pytest -q -n 2

test-slow: $(READY)
	$(PYTHON) -m pytest -q -m slow

lint: types
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	cd build/tree && ../../$(VENV)/bin/lint-imports --no-cache --config ../../pyproject.toml

types: tree
	$(VENV)/bin/mypy build/tree/sferic

# mypy and import-linter want the folders as they are installed: nested in one package.
tree: $(READY)
	rm -rf build/tree && mkdir -p build/tree && cp -Rp api build/tree/sferic && cp -Rp $(LAYERS) build/tree/sferic/

$(READY): pyproject.toml
	test -x $(PYTHON) || $(BASE_PYTHON) -m venv $(VENV)
	$(PYTHON) -m pip install -q $(TORCH) -e '.[demo,test,lint]'
	touch $@

include $(wildcard mk/*.mk)
