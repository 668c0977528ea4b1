"""A torch release that drops a private name costs one warning and eager execution, never an ImportError."""

import ast
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

_WITHOUT_NAMES = """
import warnings, torch
del torch._C._dynamo.guards.TensorGuards, torch._C._dynamo.eval_frame.get_eval_frame_callback
del torch._C._push_on_torch_dispatch_stack, torch._C.DispatchKeySet, torch._C._storage_address
import sferic
net, x = torch.nn.Linear(2, 2), torch.ones(2)
fast = sferic.compile(net)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert all(torch.equal(fast(x), net(x)) for _ in range(3))
assert sferic.stats(fast).fallbacks == 3
print(*(warning.message for warning in caught), sep="\\n")
"""


def test_private_names_that_torch_has_dropped():
    done = subprocess.run([sys.executable, "-c", _WITHOUT_NAMES], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    (message,) = done.stdout.splitlines()
    assert "has no `torch._C." in message


def test_no_private_name_is_read_at_import_without_a_check():
    for path in (Path(import_module(f"sferic.{layer}._torch").__file__) for layer in ("ir", "frontends", "runtime")):
        statements = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.Assign | ast.AnnAssign)]
        reads = {ast.unparse(node) for top in statements for node in ast.walk(top) if isinstance(node, ast.Attribute)}
        assert not [read for read in reads - {"torch._C"} if re.match(r"(torch|_C)\b.*\._[^_]", read)], path
