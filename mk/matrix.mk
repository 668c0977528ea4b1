# Python version, torch version, torchvision version. Each `python3.N` must be on the PATH.
MATRIX = 3.11-2.10.0-0.25.0 3.12-2.11.0-0.26.0 3.13-2.13.0-0.28.0 3.14-2.14.1-0.29.1
matrix_field = $(word $(1),$(subst -, ,$*))

.PHONY: test-matrix

test-matrix:
	$(MAKE) --keep-going $(MATRIX:%=test-on-%)

test-on-%:
	$(MAKE) test VENV=.venvs/$* BASE_PYTHON=python$(call matrix_field,1) \
		TORCH='torch==$(call matrix_field,2) torchvision==$(call matrix_field,3)'
