.PHONY: finetune saved-bytes

finetune: $(READY)
	$(PYTHON) examples/finetune.py

saved-bytes: $(READY)
	$(PYTHON) -m benchmarks.saved_bytes
