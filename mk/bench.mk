.PHONY: bench bench-scaling

# `make bench ONLY="--alone vit_infer"` races one workload, against eager alone.
bench: $(READY)
	$(PYTHON) -m benchmarks.run $(or $(ONLY),--chart docs/speed.svg)

bench-scaling: $(READY)
	$(PYTHON) -m benchmarks.scaling
