# The GPU executors. docs/gpu.md says what each target shows.
NVFUSER_BASE_PYTHON ?= python3.12
NVFUSER_VENV = .venvs/nvfuser
NVFUSER_PYTHON = $(NVFUSER_VENV)/bin/python
NVFUSER_READY = $(NVFUSER_VENV)/.ready

.PHONY: gpu-check gpu-rehearse gpu-cubins gpu-launches test-standin test-standin-operators nvfuser-env test-nvfuser

# Offline: it installs nothing if .venv is ready or BASE_PYTHON has torch, and imports Sferic from a copy of the tree.
# `make gpu-check GPU_PYTHON=... ARGS='--logs DIR --no-tests llama_decode'`
HAS_TORCH = $(BASE_PYTHON) -c 'import importlib.util as u; exit(not u.find_spec("torch"))'
GPU_PYTHON ?= $(shell test ! -e $(READY) && $(HAS_TORCH) && echo $(BASE_PYTHON) || echo $(PYTHON))
gpu-check:
	@command -v $(GPU_PYTHON) >/dev/null || $(MAKE) $(READY)
	@rm -rf build/gpu && mkdir -p build/gpu && cp -Rp api build/gpu/sferic && cp -Rp $(LAYERS) build/gpu/sferic/
	@PYTHONPATH="$(CURDIR)/build/gpu$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) -m benchmarks.gpu.check $(ARGS)

gpu-rehearse:
	@$(MAKE) --no-print-directory gpu-check ARGS='--rehearse $(ARGS)'

gpu-cubins: $(READY)
	$(PYTHON) -m pytest -q -s -m 'slow or not slow' tests/executors/gpu/test_cubins.py

# `make test-standin ARGS='-k generate'`
STANDIN = $(PYTHON) -m tests.support.standin
test-standin: $(READY)
	$(STANDIN) --tests -q -m 'slow or not slow' $(ARGS)

# `make gpu-launches ARGS='llama_static_cache --contenders sferic'`
gpu-launches: $(READY)
	$(STANDIN) -m benchmarks.gpu.launches $(ARGS)

# `make test-standin-operators ARGS='--dtypes float32 --executors triton add sort'`
test-standin-operators: $(READY)
	$(STANDIN) -m tests.support.operator_sweep --device cuda $(ARGS)

# nvFuser's wheels need Python 3.12 and torch 2.10, which brings Triton 3.6.
nvfuser-env: $(NVFUSER_READY)

test-nvfuser: $(NVFUSER_READY)
	$(NVFUSER_PYTHON) -m pytest -q -m 'slow or not slow' tests/executors/gpu -k 'nvfuser or mixing'

$(NVFUSER_READY):
	test -x $(NVFUSER_PYTHON) || $(NVFUSER_BASE_PYTHON) -m venv $(NVFUSER_VENV)
	$(NVFUSER_PYTHON) -m pip install -q --no-compile -e '.[nvfuser]' pytest numpy
	touch $@
