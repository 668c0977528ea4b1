.PHONY: test-sanitized test-targets test-library-targets test-isa test-lanes accuracy

test-sanitized: $(READY) ## run generated C under AddressSanitizer and UBSan
	$(PYTHON) -m pytest -m slow -n auto tests/executors/cpu/test_targets.py -k sanitized

test-targets: $(READY) ## run generated C built for AVX2, AVX-512 and Arm, and by clang
	$(PYTHON) -m pytest -m slow -n auto -rs tests/executors/cpu/test_targets.py -k 'not sanitized'

accuracy: $(READY) ## measure the errors of the vector functions on every STEP-th float32
	ACCURACY_STEP=$(or $(STEP),101) $(PYTHON) -m pytest -s tests/executors/cpu/test_vector_functions.py

# For each instruction set: its name in torch, in oneDNN, in MKL and in the C compiler.
ISA ?= avx2
ISA_sse = default SSE41 SSE4_2 x86-64
ISA_avx2 = avx2 AVX2 AVX2 haswell
ISA_avx512 = avx512 AVX512_CORE AVX512 skylake-avx512
isa_name = $(or $(word $(1),$(ISA_$(ISA))),$(error ISA must be sse, avx2 or avx512, not "$(ISA)"))

test-isa: $(READY) ## run the tests with torch and our kernels held to ISA, which this x86-64 processor must have
	ATEN_CPU_CAPABILITY=$(call isa_name,1) ONEDNN_MAX_CPU_ISA=$(call isa_name,2) \
		MKL_ENABLE_INSTRUCTIONS=$(call isa_name,3) CC="$(CC) -march=$(call isa_name,4)" \
		$(PYTHON) -m pytest -q $(or $(ARGS),-n 2)

test-lanes: $(READY) ## run the cpu executor's tests with the 16 lanes of AVX-512, on a processor with only AVX2
	CC="gcc -O1 -include $(CURDIR)/tests/executors/cpu/sixteen_lanes.h" \
		$(PYTHON) -m pytest -q $(or $(ARGS),tests/executors/cpu)

LIBRARY_TESTS := $(wildcard tests/executors/cpu/library/test_*.py)

test-library-targets: $(READY) ## run the library kernels built for AVX2, for SSE, by clang, and under sanitizers (x86-64)
	CC="gcc -march=haswell" $(PYTHON) -m pytest -q $(LIBRARY_TESTS)
	CC="gcc -march=x86-64" $(PYTHON) -m pytest -q $(LIBRARY_TESTS)
	CC=clang $(PYTHON) -m pytest -q $(LIBRARY_TESTS)
	CC="gcc -fsanitize=address,undefined -fno-sanitize-recover=all" ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libubsan.so)" \
		$(PYTHON) -m pytest -q -s $(LIBRARY_TESTS)
