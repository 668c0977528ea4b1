"""Which captures a region keeps, and the memory that they share."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import sferic
from sferic.runtime.cuda_graphs import MAX_CAPTURES
from tests.support.gpu.graphs import counts, graphed, randn
from tests.support.gpu.targets import needs_cuda

pytestmark = needs_cuda
MIB = 2**20


def accumulate(cache, x):
    return cache.add_(x).sum()


def new_cache():
    return sferic.mark_static(torch.zeros(4, device="cuda"))


def serve(compiled, cache, steps):
    for step in range(1, steps + 1):
        assert compiled(cache, torch.ones(4, device="cuda")).item() == 4 * step


def sines(compiled, lengths):
    for length in lengths:
        assert_close(compiled(x := randn(length)), x.sin())


def captures_made(region):
    return len(region.table) + region.table.evictions


def bytes_in_pools():
    gc.collect()
    torch.cuda.empty_cache()
    return sum(part["total_size"] for part in torch.cuda.memory_snapshot() if part["segment_pool_id"] != (0, 0))


def test_a_new_cache_is_captured_at_once_and_a_freed_one_is_forgotten(regions):
    compiled, fillers = graphed(accumulate), []
    for _ in range(20):
        cache = new_cache()
        serve(compiled, cache, 5)
        memory = weakref.ref(cache.untyped_storage())
        del cache
        assert memory() is None
        fillers.append(new_cache())  # it takes the freed address
    assert counts(regions) == [(1, 98)]
    assert regions[0].table.evictions >= 18


def test_a_cache_at_the_address_of_a_freed_one_takes_over_its_capture(regions):
    compiled, memory = graphed(accumulate), new_cache()
    for _ in range(3):
        serve(compiled, sferic.mark_static(torch.from_dlpack(memory.zero_())), 4)  # a new storage each time
    kept = sferic.mark_static(torch.from_dlpack(memory.zero_()))
    serve(compiled, kept, 1)
    serve(compiled, new_cache(), 1)
    assert (len(regions[0].table), regions[0].table.evictions) == (2, 0)


def test_caches_that_live_on_give_way_to_new_ones(regions):
    compiled, caches = graphed(accumulate), [new_cache() for _ in range(20)]
    for cache in caches:
        serve(compiled, cache, 12)
    assert counts(regions) == [(MAX_CAPTURES, 240 - 2 - (20 - MAX_CAPTURES))]


def test_sizes_that_take_turns_keep_their_captures_until_they_are_left_behind(regions):
    compiled = graphed(torch.sin, dynamic=True, strict=False)
    with pytest.warns(sferic.SfericWarning, match="vary too much") as caught:
        sines(compiled, [*range(2, MAX_CAPTURES + 6)] * 8)
    assert len(caught) == 1
    table = regions[0].table
    assert (len(table), table.evictions, table.replays) == (MAX_CAPTURES, 0, 7 * MAX_CAPTURES)
    sines(compiled, [99] * 10)
    assert (table.evictions, table.replays) == (1, 7 * MAX_CAPTURES + 8)


def test_captures_that_never_pay_become_rare_but_never_stop(regions):
    compiled, fillers = graphed(accumulate, strict=False), []
    with pytest.warns(sferic.SfericWarning, match="vary too much"):
        for _ in range(200):
            serve(compiled, new_cache(), 1)
            fillers.append(new_cache())
    assert captures_made(regions[0]) < 30
    replays = regions[0].table.replays
    serve(compiled, new_cache(), 100)
    assert regions[0].table.replays > replays + 30


@pytest.mark.parametrize("trains", [False, True])
def test_many_sizes_take_the_memory_of_the_largest(trains, regions):
    def function(x):
        return (x.exp() @ x.T.sin()).cos()

    compiled, before = graphed(function, dynamic=True), bytes_in_pools()
    taken = []
    for rows in range(8, 2, -1):
        for _ in range(3):
            x = randn(rows, 8000, requires_grad=trains)
            results = [f(x) for f in (compiled, function)]
            if trains:
                results = [torch.autograd.grad(result.sum(), x) for result in results]
            assert_close(*results, rtol=1e-3, atol=1e-2)
        taken.append(bytes_in_pools() - before)
    assert [captures for captures, _ in counts(regions)] == [6] * (1 + trains)
    assert 0 < taken[-1] <= taken[0] + 2 * MIB


def test_what_is_saved_for_backward_survives_the_other_captures_of_its_pool(regions):
    def function(x):
        return (x @ x).tanh() @ x

    first, second = graphed(lambda x: (x.cos() @ x @ x).exp()), graphed(function)
    for _ in range(3):
        first(randn(6, 6))
        second(randn(6, 6, requires_grad=True))
    assert len({capture.pool for region in regions for capture in region.table._keys}) == 1
    for _ in range(3):
        x = randn(6, 6, requires_grad=True)
        results = [f(x).sum() for f in (second, function)]
        first(randn(6, 6))
        assert_close(*(torch.autograd.grad(result, x) for result in results))
    assert counts(regions[:2]) == [(2, 4), (1, 4)]


def test_a_pool_lives_until_the_last_tensor_that_it_lent():
    def function(x):
        return (x @ x).tanh() @ x

    before, compiled = bytes_in_pools(), graphed(function)
    x = randn(6, 6, requires_grad=True)
    for _ in range(2):
        compiled(x)
    result = compiled(x)
    saved = [tensor.detach() for tensor in result.grad_fn.saved_tensors]
    values = [tensor.clone() for tensor in saved]
    del compiled, result
    assert bytes_in_pools() > before
    assert_close(saved, values)
    del saved
    assert bytes_in_pools() == before


def test_streams_share_no_pool(regions):
    compiled, x = graphed(torch.sin), randn(4)
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                torch.cuda._sleep(10**6)
                assert_close(compiled(x + 1), (x + 1).sin())
    assert len({capture.pool for capture in regions[0].table._keys}) == 2


def test_threads_that_share_a_pool_get_their_own_results(regions):
    functions = [lambda x: (x @ x).sin(), lambda x: x.cos() @ x]
    compiled, inputs = [graphed(function) for function in functions], [randn(5, 5) for _ in range(40)]
    for each in compiled * 3:
        each(inputs[0])
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda at: compiled[at % 2](inputs[at]), range(40)))
    assert_close(results, [functions[at % 2](x) for at, x in enumerate(inputs)])
    assert counts(regions) == [(1, 21)] * 2
