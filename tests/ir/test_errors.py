"""An exception from a signal handler reaches the caller, wherever in Sferic the signal arrives."""

import signal
import sys

import pytest
import torch

from sferic.ir.errors import ignoring, is_interruption
from tests.support.eager import assert_same, served, without_kernels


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
