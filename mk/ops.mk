.PHONY: test-operators
test-operators: $(READY)  ## compare every operator of PyTorch's database with eager (ARGS="--samples 20 add mul")
	$(PYTHON) -m tests.support.operator_sweep $(ARGS)
