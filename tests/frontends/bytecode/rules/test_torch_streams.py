"""Streams, events, waits and pinned memory are compiled, in eager's order.

`stall()` holds the current stream up, so that work which doesn't wait for it reads stale numbers.
"""

import contextlib

import pytest
import torch
from torch.testing import assert_close

import sferic
from tests.support.gpu.targets import executor, needs_cuda

pytestmark = needs_cuda


@pytest.fixture(params=[False, True], ids=["launches", "graphs"])
def compile(request):
    def compile(function):
        return sferic.compile(function, executors=[executor("triton"), "cpu"], cuda_graphs=request.param, strict=True)

    yield compile
    torch.cuda.synchronize()


def stall(stream=None):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)


def calls(*compiled):
    """New numbers for a trace, a warm-up, a capture and a replay, of which all but the first must be hits."""
    yield from (torch.randn(8, device="cuda") for _ in range(4))
    assert [sferic.stats(each).hits for each in compiled] == [3] * len(compiled)


def by_event(event):
    event.record()
    event.synchronize()


WAITS = {
    "device": torch.cuda.synchronize,
    "named device": lambda: torch.cuda.synchronize(torch.device("cuda")),
    "stream": lambda: torch.cuda.current_stream().synchronize(),
    "event": lambda: by_event(torch.cuda.Event()),
    "accelerator": torch.accelerator.synchronize,
    "generic stream": lambda: torch.accelerator.current_stream().record_event().synchronize(),
    "generic event": lambda: by_event(torch.Event("cuda")),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_the_host_reads_a_download_only_after_its_wait(wait):
    def function(x):
        y = x.flip(0).to("cpu", non_blocking=True)
        wait()
        return y + 1 if y.sum() < 1e9 else y  # a check on data may follow

    fast = sferic.compile(function, executors=["torch"], strict=True)
    for x in calls(fast):
        want = x.cpu().flip(0) + 1
        stall()
        assert_close(fast(x), want)


def test_no_work_is_merged_or_fused_across_a_wait(compile):
    def function(host, x):
        early = host * 2
        torch.cuda.synchronize()
        return early, host * 2 + 1, x + 1

    fast, host = compile(function), torch.zeros(8, pin_memory=True)
    for x in calls(fast):
        want = x.cpu() * 2 + 1
        stall()
        host.copy_(x, non_blocking=True)
        assert_close(fast(host, x)[1], want)


def test_downloads_that_the_caller_waits_for_are_pinned_and_whole(compile):
    def function(x):
        grid = (x * 2).view(2, 4).T
        values = grid, grid, torch.arange(3, device="cuda")
        return [value.to("cpu", non_blocking=True) for value in values]

    fast = compile(function)
    for x in calls(fast):
        stall()
        got = fast(x)
        want = function(x)
        torch.cuda.synchronize()
        assert_close(got, want, check_stride=True)
        assert all(tensor.is_pinned() for tensor in got)


def test_check_waits_for_a_download_and_ignores_a_functions_context():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    def function(x):
        y = Double.apply(x)
        return y, y.detach().to("cpu", non_blocking=True)

    fast = sferic.compile(function, executors=["torch"], check=True)
    for x in calls(fast):
        stall()
        fast(x.requires_grad_())


@pytest.mark.parametrize("part", [slice(None), slice(2, 10)])
def test_a_download_into_the_callers_buffer(compile, part):
    def function(buffer, x):
        buffer[part].copy_(x * 2, non_blocking=True)

    fast, buffer = compile(function), torch.zeros(part.stop or 8, pin_memory=True)
    for x in calls(fast):
        stall()
        fast(buffer, x)
        torch.cuda.synchronize()
        assert_close(buffer[part], x.cpu() * 2)


def test_an_upload_reads_the_copy_that_the_function_made(compile):
    def function(host):
        staged = (host + 1).pin_memory()
        return host.clone().to("cuda", non_blocking=True), staged.to("cuda", non_blocking=True), staged * 2

    fast, host = compile(function), torch.zeros(8, pin_memory=True)
    for x in calls(fast):
        host.copy_(x)
        stall()
        got = fast(host)
        host.zero_()
        assert_close(got[:2], (x, x + 1))


def test_whether_an_input_is_pinned_is_guarded():
    fast = sferic.compile(lambda x: (x.pin_memory(), x[1:].is_pinned(), torch.tensor([1], pin_memory=True)))
    for is_pinned in (True, False) * 2:
        x = torch.randn(3, pin_memory=is_pinned)
        y, answer, literal = fast(x)
        assert y.is_pinned() and literal.is_pinned() and torch.equal(x, y) and (y is x) == answer == is_pinned
    assert sferic.stats(fast).hits == 2


def test_pinned_memory_that_the_function_fills_and_returns_stays_pinned():
    fast = sferic.compile(lambda x: torch.empty(8, pin_memory=True).copy_(x, non_blocking=True))
    with pytest.warns(sferic.SfericWarning, match="fills pinned memory"):
        assert all(fast(torch.ones(8, device="cuda")).is_pinned() for _ in range(2))


@pytest.mark.parametrize("kind", [torch.cuda.Stream, lambda: torch.Stream("cuda")], ids=["cuda", "generic"])
def test_a_branch_on_another_stream(compile, kind):
    side = kind()
    context = torch.cuda.stream if type(side) is torch.cuda.Stream else lambda stream: stream

    def function(x):
        main, y = torch.accelerator.current_stream(), x * 2
        side.wait_stream(main)
        with context(side):
            z = y.cumsum(0)
        others = [x.roll(shift) for shift in range(1, 8)]  # one would take the memory of y
        main.wait_stream(side)
        return z + torch.stack(others).sum(0)

    fast = compile(function)
    for x in calls(fast):
        want = (x * 2).cumsum(0) + x.sum() - x
        stall(side)
        assert_close(fast(x), want)
    assert str(sferic.graphs(fast)["finish"]).count("stream.wait_stream") == 2  # so the branches still overlap


def test_work_runs_on_the_stream_that_the_function_is_given(compile):
    def function(stream, buffer):
        with torch.cuda.stream(stream):
            return buffer + 1

    fast, buffer = compile(function), torch.zeros(8, device="cuda")
    for x in calls(fast):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            stall()
            buffer.copy_(x)
        y = fast(side, buffer)
        side.synchronize()
        assert_close(y, x + 1)


def test_two_streams_fill_one_tensor(compile):
    def function(x, blank):
        main, out, done = torch.cuda.current_stream(), blank.clone(), []
        for row, stream in enumerate(streams):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                out[row] = x * (row + 2)
                done.append(stream.record_event())
        for event in done:
            main.wait_event(event)
        return out

    fast, streams = compile(function), [torch.cuda.Stream(), torch.cuda.Stream()]
    for x in calls(fast):
        stall(streams[0])
        assert_close(fast(x, torch.zeros(2, 8, device="cuda")), torch.stack([x * 2, x * 3]))


@pytest.mark.parametrize("signal", ["event", "stream", "host"])
def test_a_write_and_a_result_are_done_when_the_function_says_so(compile, signal):
    reader, event = torch.cuda.Stream(), torch.cuda.Event()
    signals = {
        "event": event.record,
        "stream": lambda: reader.wait_stream(torch.cuda.current_stream()),
        "host": torch.cuda.synchronize,
    }

    def function(state, x):
        state.copy_(x * 2)
        copy = x.clone()
        signals[signal]()
        return copy

    fast, state = compile(function), torch.zeros(8, device="cuda")
    for x in calls(fast):
        want = x.cpu() * 3
        stall()
        copy = fast(state, x)
        with torch.cuda.stream(reader):
            event.wait()
            assert_close((state + copy).cpu(), want)


def test_an_input_is_overwritten_only_after_the_wait_for_its_reader(compile):
    reader = torch.cuda.Stream()

    def function(state):
        new = state + 1
        torch.cuda.current_stream().wait_stream(reader)
        state.copy_(new)

    fast = compile(function)
    for state in calls(fast):
        want = state.cpu()
        with torch.cuda.stream(reader):
            stall()
            seen = state.clone()
        fast(state)
        assert_close((state.cpu(), seen.cpu()), (want + 1, want))


def test_training_on_an_input_that_another_stream_is_still_making(compile):
    loader, weight = torch.cuda.Stream(), torch.randn(8, device="cuda", requires_grad=True)

    def function(batch):
        main = torch.cuda.current_stream()
        with torch.cuda.stream(loader):
            hidden = (batch + 1) * weight
            batch.zero_()
        main.wait_stream(loader)
        hidden.record_stream(main)
        host = hidden.detach().to("cpu", non_blocking=True)
        main.synchronize()
        return hidden.sin().sum(), host + 1

    fast, batch = compile(function), torch.zeros(8, device="cuda")
    for x in calls(fast):
        hidden = (x + 1) * weight.detach()
        torch.cuda.synchronize()
        with torch.cuda.stream(loader):
            stall()
            batch.copy_(x)
        loss, host = fast(batch)
        assert_close((torch.autograd.grad(loss, weight)[0], host), (hidden.cos() * (x + 1), hidden.cpu() + 1))
        del loss  # or torch warns that the weight's gradient has changed streams


def test_the_callers_stream_is_current_again_after_a_miss_or_an_error():
    def function(x, at):
        with torch.cuda.stream(side):
            return torch.tensor([1.0, 1.0, 0.0])[at] * (2 if x.sum() > 0 else 3)

    fast, side, main = sferic.compile(function), torch.cuda.Stream(), torch.cuda.current_stream()
    for sign, at, want in ((1, 0, 2), (1, 1, 2), (-1, 0, 3), (-1, 5, None), (-1, 0, 3)):
        x = torch.full((2,), sign, device="cuda")
        torch.cuda.synchronize()
        with pytest.raises(IndexError) if want is None else contextlib.nullcontext():
            assert fast(x, torch.tensor([at])).item() == want
        assert torch.cuda.current_stream() == main
    assert sferic.stats(fast).hits == 2


def test_a_stream_that_the_function_makes_and_leaves_current(compile):
    def function(x):
        stream = torch.cuda.Stream(priority=0)
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_stream(stream)
        return x + 1, stream

    fast, main = compile(function), torch.cuda.current_stream()
    for x in calls(fast):
        with torch.cuda.stream(main):
            y, stream = fast(x)
            assert torch.cuda.current_stream() == stream != main
            assert_close(y, x + 1)


def test_what_the_function_asks_about_its_stream_is_guarded():
    def function():
        return torch.cuda.current_stream().cuda_stream, torch.cuda.current_stream() == torch.cuda.default_stream()

    fast = sferic.compile(function, strict=True)
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()) * 2:
        with torch.cuda.stream(stream):
            assert fast() == function()
    assert sferic.stats(fast).hits == 2


def test_device_contexts_and_questions(compile):
    def function(x):
        with torch.cuda.device(x.device), torch.cuda.device_of(x), torch.accelerator.device_index(0):
            torch.cuda.set_device(torch.cuda.current_device())
            with torch.cuda.nvtx.range("sum"):
                y = x + torch.arange(8, device="cuda")
        torch.cuda.empty_cache()
        properties = torch.cuda.get_device_properties(x.device)
        answers = torch.cuda.get_device_name(), torch.cuda.get_device_capability(), torch.cuda.is_bf16_supported()
        return y * properties.multi_processor_count, (*answers, torch.cuda.is_current_stream_capturing())

    fast = compile(function)
    for x in calls(fast):
        (got, answers), (want, expected) = fast(x), function(x)
        assert_close(got, want)
        assert answers == expected
