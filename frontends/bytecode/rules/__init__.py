"""Rules for the callables that can't be interpreted, or shouldn't be. Each file here is imported, for its rules.

A Python function with no rule is interpreted. A native one with no rule is an opaque call. To add a rule, put it
in the file for its subject (`torch_*.py` for torch's). To test it, add to tests/support/programs/library.py a function
that takes a `State` and calls it, and run `pytest tests/frontends/bytecode/test_interpreter.py -k <name>`. The tests
use `zlib` as their example of native code with no rule, so they need another if it gets one.

Most callables need only a ready-made rule, from `pure.py` or `torch_bindings.py`:

    rule(function)(call_pure)                   it computes only from its arguments, as `chr` does
    torch_rule(function)(run_directly)          all that it does to tensors goes through torch's dispatcher
    torch_rule(function)(run_unrecorded)        later calls needn't repeat it
    torch_rule(function)(read_state)            it reads global state, which the guards then check

Any other rule is a function under `@rule(callable)`, such as `_sum_exactly` in `pure.py`. It gets the interpreter
(`vm`), the callable and the call's arguments. It does what the callable does, and gives the result or DECLINE. It must
touch objects that existed before the call only through `vm`, which records the guards and effects: `vm.getattr`,
`vm.items`, `vm.call`, `vm.containers`, `vm.outside`, and `protocols/`.

`torch_rule` is `rule` for a callable that reads all that it is given: the arguments are guarded first. A callable has
at most one rule. If it has none, or that one declines, the families are asked (`@family`), which find rules for
callables that are too many to list. One of them covers all of torch's operators, so those need no rule.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
