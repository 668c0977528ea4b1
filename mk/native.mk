.PHONY: test-library-targets

LIBRARY_TESTS := $(wildcard tests/executors/cpu/library/test_*.py)

test-library-targets: $(READY) ## run the library kernels built for AVX2, for SSE, by clang, and under sanitizers (x86-64)
	CC="gcc -march=haswell" $(PYTHON) -m pytest -q $(LIBRARY_TESTS)
	CC="gcc -march=x86-64" $(PYTHON) -m pytest -q $(LIBRARY_TESTS)
	CC=clang $(PYTHON) -m pytest -q $(LIBRARY_TESTS)
	CC="gcc -fsanitize=address,undefined -fno-sanitize-recover=all" ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libubsan.so)" \
		$(PYTHON) -m pytest -q -s $(LIBRARY_TESTS)
