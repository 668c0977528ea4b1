# Random tensor programs against eager. `make fuzz EXECUTOR=cpu PROGRAMS=1000 FIRST=50000` picks others.
EXECUTOR ?= torch
PROGRAMS ?= 20000
FIRST ?= 0

.PHONY: fuzz
fuzz: $(READY)
	SFERIC_VERIFY=1 $(PYTHON) -m tests.transforms.fuzz --executor $(EXECUTOR) --programs $(PROGRAMS) --first $(FIRST)
