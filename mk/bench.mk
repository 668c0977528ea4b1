.PHONY: bench bench-models bench-architectures bench-runtimes bench-decoding bench-scaling bench-starting
PEERS_READY = $(VENV)/.peers

# Every workload and peer. llama.cpp joins if LLAMA_CPP names the folder of its programs.
bench: bench-models $(if $(ONLY),,bench-runtimes $(if $(LLAMA_CPP),bench-decoding))

# `make bench ONLY="--alone vit_infer"` races one workload, against eager alone.
bench-models: $(READY)
	$(PYTHON) -m benchmarks.run $(or $(ONLY),--chart docs/speed.svg)

# `make bench-architectures ONLY=swin` runs one.
bench-architectures: $(PEERS_READY)
	$(PYTHON) -m benchmarks.architectures $(ONLY)

bench-runtimes: $(PEERS_READY)
	$(PYTHON) -m benchmarks.runtimes

bench-decoding: $(PEERS_READY)
	$(PYTHON) -m benchmarks.decoding $(or $(LLAMA_CPP),$(error set LLAMA_CPP to the folder that has llama-bench))

bench-scaling: $(READY)
	$(PYTHON) -m benchmarks.scaling

bench-starting: $(READY)
	$(PYTHON) -m benchmarks.starting $(ONLY)

$(PEERS_READY): $(READY)
	$(PYTHON) -m pip install -q onnx onnxscript onnxruntime openvino gguf torchao timm
	touch $@
