.PHONY: test-sanitized test-targets accuracy

test-sanitized: $(READY) ## run generated C under AddressSanitizer and UBSan
	$(PYTHON) -m pytest -m slow -n auto tests/executors/cpu/test_cpu_targets.py -k sanitized

test-targets: $(READY) ## run generated C built for AVX2, AVX-512 and Arm, and by clang
	$(PYTHON) -m pytest -m slow -n auto -rs tests/executors/cpu/test_cpu_targets.py -k 'not sanitized'

accuracy: $(READY) ## measure the errors of the vector functions on every STEP-th float32
	ACCURACY_STEP=$(or $(STEP),101) $(PYTHON) -m pytest -s tests/executors/cpu/test_cpu_functions.py
