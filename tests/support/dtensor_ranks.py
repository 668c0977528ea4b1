"""One of two processes that test DTensors and functional collectives. It is started as `ranks.py` is.

Each scenario runs eagerly on both ranks, and then compiled. At `RETRACED` one rank alone traces again, and so runs
eager's collectives against the other's compiled ones.
"""

import contextlib
import functools
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils.checkpoint import checkpoint

import sferic
from tests.support import llama, ranks
from tests.support.eager import assert_same
from tests.support.subclasses import unwrapped

STEPS, RETRACED = 5, 3


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,))


def follows_eager(scenario):
    """`scenario(wrap)` yields what must be equal. It passes each function that it compiles through `wrap`."""

    @functools.wraps(scenario)
    def run():
        made = []

        def wrap(function, **options):
            made.append(sferic.compile(function, strict=True, **{"executors": ["torch"], **options}))
            return made[-1]

        outcomes = [[unwrapped(each) for each in scenario(how)] for how in (wrap, lambda function, **_: function)]
        assert_same(*outcomes, tolerance=1e-4)
        for stats in map(sferic.stats, made):
            assert stats.hits >= 2 and not stats.fallbacks, stats

    return run


def batches(seed=0):
    generator = torch.Generator().manual_seed(seed)
    for step in range(STEPS):
        yield torch.randint(llama.WORDS, (2, 7), generator=generator), step == RETRACED and dist.get_rank() == 1


def train_in_parallel(wrap, by_sequence):
    model = llama.tensor_parallel(llama.Llama(), mesh(), by_sequence)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)

    def loss_of(tokens, retraces):
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    loss_of, step = wrap(loss_of, executors=None if by_sequence else ["torch"]), wrap(optimizer.step)
    for tokens, retraces in batches():
        optimizer.zero_grad()
        with loss_parallel() if by_sequence else contextlib.nullcontext():
            loss = loss_of(tokens, retraces)
            loss.backward()
        yield loss, [parameter.grad for parameter in model.parameters()]
        step()
    yield list(model.parameters())


@follows_eager
def tensor_parallel(wrap):
    return train_in_parallel(wrap, by_sequence=False)


@follows_eager
def sequence_and_loss_parallel(wrap):
    return train_in_parallel(wrap, by_sequence=True)


@follows_eager
def whole_steps(wrap):
    for by_sequence in (False, True):
        yield from train_in_whole_steps(wrap, by_sequence)


def train_in_whole_steps(wrap, by_sequence):
    model = llama.tensor_parallel(llama.Llama(), mesh(), by_sequence)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @wrap
    def step(tokens, retraces):
        optimizer.zero_grad()
        logits = model(tokens[:, :-1])
        logits = logits.full_tensor() if by_sequence else logits
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    for batch in [*batches(), *batches()]:
        yield step(*batch), [parameter.grad for parameter in model.parameters()]
    yield list(model.parameters())


@follows_eager
def a_checkpoint_around_a_parallel_block(wrap):
    block = llama.tensor_parallel(llama.Llama(), mesh()).blocks[0]
    run = wrap(lambda x, retraces: block(x))
    for _, retraces in batches():
        x = torch.randn(2, 6, llama.WIDTH, requires_grad=True)
        checkpoint(run, x, retraces, use_reentrant=False).square().sum().backward()
        yield x.grad, [parameter.grad for parameter in block.parameters()]


@follows_eager
def tensor_parallel_inference(wrap):
    model = wrap(llama.tensor_parallel(llama.Llama(), mesh()))
    with torch.inference_mode():
        for tokens, _ in batches():
            yield model(tokens) + 0


@follows_eager
def fsdp_with_clipping_and_a_schedule(wrap):
    model = llama.Llama()
    model.blocks[0] = wrap(model.blocks[0])
    llama.fully_sharded(model, mesh())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4, foreach=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    @wrap
    def update():
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    for tokens, _ in batches(dist.get_rank()):
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        yield loss, update().full_tensor()
        schedule.step()
    yield list(model.parameters())


@follows_eager
def placements_of_arguments_and_gradients(wrap):
    @wrap
    def function(x, weight, retraces):
        product = (x @ weight).redistribute(placements=[Shard(0)])
        return product.tanh(), DTensor.from_local(x.to_local().sum(), mesh(), [Partial()]).full_tensor()

    torch.manual_seed(0)
    for placements in ([Shard(1), Shard(0)], [Replicate(), Shard(1)]):
        for _, retraces in batches():
            x, weight = (distribute_tensor(torch.randn(5, 5), mesh(), [each]).requires_grad_() for each in placements)
            result, total = function(x, weight, retraces)
            result.full_tensor().square().sum().backward()
            total.backward()
            yield result, total, x.grad, weight.grad


@follows_eager
def functional_collectives(wrap):
    """A rank's data may also take another branch, so that its program misses before the first collective."""

    @wrap
    def function(x, pending, retraces):
        x = x * 2 if x[0, 0] > 0 else x
        collectives.all_reduce(x + 1, "max", mesh())
        summed = collectives.all_reduce(x, "sum", dist.group.WORLD)
        gathered = collectives.all_gather_tensor(x.cos(), 1, (mesh(), 0))
        scattered = collectives.reduce_scatter_tensor(gathered * pending[0, 0], "sum", 0, mesh())
        swapped = collectives.all_to_all_single(x, None, None, mesh()).wait()
        x.mul_(3)
        first, second = collectives.all_reduce_coalesced([x, x[0]], "sum", mesh())
        return summed * swapped + first * second, scattered, collectives.broadcast(x, 1, mesh())

    torch.manual_seed(dist.get_rank())
    for step, (_, retraces) in enumerate([*batches(), *batches()]):
        x = torch.rand(4, 3) - float(step == 7 and dist.get_rank() == 0)
        results = function(x, collectives.all_reduce(x, "sum", mesh()), retraces)
        yield [(type(result).__name__, result + 0) for result in results]


SCENARIOS = [
    tensor_parallel,
    sequence_and_loss_parallel,
    whole_steps,
    a_checkpoint_around_a_parallel_block,
    tensor_parallel_inference,
    fsdp_with_clipping_and_a_schedule,
    placements_of_arguments_and_gradients,
    functional_collectives,
]

if __name__ == "__main__":
    ranks.main(int(sys.argv[1]), sys.argv[2], SCENARIOS)
