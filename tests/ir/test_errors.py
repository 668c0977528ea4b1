"""An exception from a signal handler reaches the caller, wherever in Sferic the signal arrives."""

import ast
import signal
import sys
from pathlib import Path

import pytest
import torch

from sferic.ir.errors import ignoring, is_interruption
from tests.support.eager import assert_same, served, without_kernels

ROOT = Path(__file__).parents[2]
LAYERS = ("api", "executors", "frontends", "ir", "registry", "runtime", "transforms")
CATCH_A_TIMEOUT = {"Exception", "OSError"}


def plain(number, frame):
    raise TimeoutError


def forgetful(number, frame):
    del number, frame
    raise TimeoutError


@pytest.mark.parametrize("handler", [plain, forgetful, lambda *_: plain(0, None)])
def test_a_handlers_exception_is_never_ignored(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError), ignoring(OSError):
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_another_exception_is_no_interruption():
    with pytest.raises(TimeoutError) as caught:
        forgetful(0, None)
    assert not is_interruption(caught.value)
    with ignoring(OSError):
        plain(0, None)


@pytest.mark.parametrize(
    "where",
    [
        "_handle",
        "__hash__",
        "_suspend",
        "_observe",
        "_record",
        "_result_types",
        "fold",
        "run_node",
        "claim",
        "make_entry",
    ],
)
@pytest.mark.parametrize("kind", [TimeoutError, KeyboardInterrupt])
def test_a_signal_in_a_first_call(where, kind):
    def function(x):
        with torch.no_grad():
            return x.sin() + torch.arange(3).exp()

    def handler(*_):
        raise kind

    def ring(frame, event, _):
        if event == "call" and frame.f_code.co_name == where:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    fast, x = without_kernels(function, dynamic=True), torch.randn(2, 1)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(kind):
            sys.setprofile(ring)
            fast(x)
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGUSR1, before)
    assert torch.is_grad_enabled() and not torch._C._len_torch_dispatch_stack()
    assert torch.ones(1, requires_grad=True).sin().grad_fn
    fast(x)
    assert_same(served(fast, x + 1), function(x + 1))


def test_no_broad_handler_keeps_an_interruption():
    def is_broad(*nodes):
        return any(getattr(part, "id", None) in CATCH_A_TIMEOUT for node in nodes for part in ast.walk(node))

    def may_keep(node):
        if isinstance(node, ast.ExceptHandler) and node.type and is_broad(node.type):
            return ast.unparse(node.body[-1]) != "raise" and "interruption(" not in ast.unparse(node)
        return isinstance(node, ast.Call) and ast.unparse(node.func).endswith("suppress") and is_broad(*node.args)

    paths = [path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")]
    sources = {path: text for path in paths if "except" in (text := path.read_text()) or "suppress" in text}
    found = [f"{path}:{n.lineno}" for path, text in sources.items() for n in ast.walk(ast.parse(text)) if may_keep(n)]
    assert not found, "call `reraise_interruption` first, or use `ignoring`"
