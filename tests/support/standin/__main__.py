"""Run Python on the stand-in: python -m tests.support.standin (SCRIPT | -m MODULE | -c CODE | --tests) [ARGUMENT ...]

`--tests` runs pytest on every file of tests that uses CUDA tensors.
"""

import runpy
import sys

from tests.support import standin

arguments = sys.argv[1:]
if not arguments or arguments[0] in ("-h", "--help") or arguments in (["-m"], ["-c"]):
    sys.exit(__doc__)
if arguments[0] == "--tests":
    arguments[:1] = ["-m", "pytest", *standin.cuda_tests()]
standin.start()
match arguments:
    case ["-m", module, *rest]:
        sys.argv = [module, *rest]
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    case ["-c", code, *rest]:
        sys.argv = ["-c", *rest]
        exec(code, {"__name__": "__main__"})
    case _:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
