"""A large layer and its cross-entropy run a block of rows at a time, with eager's results."""

import pytest
import torch
import torch.nn.functional as F

import sferic
from sferic.executors.cpu.native.memory import pool
from sferic.ir.regions import GuessRegion
from tests.support.eager import assert_call_matches, backward_of_sum, follow_eager
from tests.support.logits import CLASSES, arguments, as_step, count_as_large, flat, products, regions, shifted


@pytest.fixture
def small(monkeypatch):
    count_as_large(monkeypatch)


def plain(hidden, weight, bias, labels):
    return flat(F.linear(hidden, weight, bias), labels)


def capped(hidden, weight, bias, labels):
    return flat(3 * torch.tanh((hidden @ weight.T + bias) / 3), labels, reduction="sum")


def classes_second(hidden, weight, bias, labels):
    return F.cross_entropy(F.linear(hidden, weight)[:, 1:].transpose(1, 2), labels[:, :-1])


def tied(hidden, weight, bias, labels):
    return flat(F.linear(hidden * F.embedding(labels.clamp(min=0), weight), weight), labels)


def padded_vocabulary(hidden, weight, bias, labels):
    return flat(F.linear(hidden, weight, bias)[..., :-3], labels)


def masked_mean(hidden, weight, bias, labels):
    each = flat(F.linear(hidden, weight), labels.clamp(min=0), reduction="none", ignore_index=5)
    return (each * (labels >= 0).flatten()).sum() / (labels >= 0).sum()


def weighted(hidden, weight, bias, labels):
    return flat(F.linear(hidden, weight), labels, weight=bias.detach().abs())


def smoothed(hidden, weight, bias, labels):
    return flat(F.linear(hidden, weight, bias), labels, label_smoothing=0.1)


def with_z_loss(hidden, weight, bias, labels):
    logits = F.linear(hidden, weight)
    logits /= 2
    return flat(logits, labels) + 0.1 * logits.logsumexp(-1).square().mean()


def by_hand(hidden, weight, bias, labels):
    return F.nll_loss(F.linear(hidden, weight).log_softmax(-1)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def frozen_layer(hidden, weight, bias, labels):
    return flat(F.linear(hidden, weight.detach()), labels)


def each_token(hidden, weight, bias, labels):
    return flat(F.linear(hidden, weight, bias), labels, reduction="none")


def perplexity(hidden, weight, bias, labels):
    return plain(hidden, weight, bias, labels).exp()


def checkpointed(*args):
    return torch.utils.checkpoint.checkpoint(plain, *args, use_reentrant=False)


def follow(function, calls=None, **options):
    return follow_eager(function, calls or [arguments(seed) for seed in range(2)], **options)


slow = pytest.mark.slow
LOSSES = [
    (shifted, 3), (each_token, 4),
    *(pytest.param(loss, 3, marks=slow) for loss in (plain, tied, padded_vocabulary, masked_mean, weighted)),
    *(pytest.param(loss, 3, marks=slow) for loss in (capped, classes_second, smoothed, with_z_loss, by_hand)),
    pytest.param(frozen_layer, 2, marks=slow), pytest.param(perplexity, 4, marks=slow),
    pytest.param(checkpointed, 4, marks=slow),
]  # fmt: skip


@pytest.mark.parametrize(("loss", "count"), LOSSES)
def test_a_loss_with_a_later_backward(small, loss, count):
    assert products(follow(loss)) == count


@pytest.mark.parametrize(("loss", "count"), LOSSES)
def test_a_whole_step(small, loss, count):
    fast = follow(as_step(loss))
    assert products(fast) == (3 if loss is each_token else count) and not regions(fast, GuessRegion)


@slow
def test_two_losses_and_checked_kernels(small):
    def both(hidden, weight, bias, labels):
        return plain(hidden, weight, bias, labels) + shifted(hidden.sin(), weight, bias, labels)

    assert products(follow(both, check=True)) == 6


@slow
def test_a_users_pass_reaches_the_block(small):
    names = []
    follow(plain, transforms=[sferic.transforms.after("autograd", lambda graph: names.append(graph.name) or graph)])
    assert "block" in names


def test_without_gradients(small):
    assert products(follow(torch.no_grad()(shifted))) == 1


def test_a_check_between_forward_and_backward_costs_no_product(small):
    def step(*args):
        loss = plain(*args)
        if loss.isfinite():
            loss.backward()

    assert products(follow(step)) == 3


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 3), pytest.param(torch.float16, 4, marks=slow)])
def test_autocast(small, dtype, count):
    assert products(follow(torch.autocast("cpu", dtype)(shifted), tolerance=1e-2)) == count


@pytest.mark.parametrize("function", [shifted, pytest.param(as_step(shifted), marks=slow)])
def test_symbolic_sizes(small, function):
    sizes = [(3, 13), (4, 15), (5, 9), (7, 11)]
    fast = follow(function, [arguments(0, *size) for size in sizes], traces=2, hits=2)
    assert products(fast) == 3
    for seed in range(2):
        assert_call_matches(function, fast, *arguments(seed, 2, 4), tolerance=1e-4)
    assert not products(fast)


@slow
def test_every_size_symbolic(small):
    calls = [arguments(0, 3 + n, 13 + n, 8 + n, 40 + n) for n in range(4)]
    assert products(follow(plain, calls, traces=2, hits=2)) == 3


def twice(run, *args):
    loss = run(*args)
    loss.backward(retain_graph=True)
    args[1].grad.mul_(2)
    (3 * loss).backward()
    return loss


def second_derivative(run, *args):
    (slope,) = torch.autograd.grad(run(*args), args[0], create_graph=True)
    slope.square().sum().backward()
    return slope


def writing_to(position, write):
    def use(run, *args):
        loss = run(*args)
        write(args[position])
        loss.backward()

    return use


def test_backward_is_eagers_whatever_comes_before_it(small):
    fast = follow(plain)
    writes = [writing_to(at, lambda tensor: tensor.data.mul_(0).add_(2)) for at in range(4)]
    for use in (twice, second_derivative, *writes):
        assert assert_call_matches(plain, fast, *arguments(2), use=use, tolerance=1e-4) is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        writing_to(1, lambda tensor: tensor.detach().mul_(2))(fast, *arguments(3))
    assert sferic.stats(fast).traces == 1 and regions(fast, GuessRegion)


def test_bad_labels_and_none_that_count(small):
    fast = follow(shifted)
    for label, error in ((CLASSES, IndexError), (-1, IndexError), (-100, None)):
        *floats, labels = arguments(2)
        labels[(-1, -1) if error else ...] = label
        found = assert_call_matches(shifted, fast, *floats, labels, tolerance=1e-4)
        assert (found and found[0]) is error


def returning_logits(hidden, weight, bias, labels):
    logits = F.linear(hidden, weight)
    return flat(logits, labels), logits


def mixing_rows(hidden, weight, bias, labels):
    logits = F.linear(hidden, weight)
    return flat(logits - logits.mean((0, 1)), labels)


@slow
def test_a_loss_that_mixes_rows(small):
    follow(mixing_rows)


def test_backward_overwrites_its_copy_of_returned_logits_only_if_no_one_needs_it(small):
    def repeated(run, *args):
        loss, logits = run(*args)
        logits.data.zero_()
        for retain_graph in (True, True, False):
            loss.backward(retain_graph=retain_graph)

    def hooked(run, *args):
        seen = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append((x, x.clone())) or x, lambda x: x):
            loss, _ = run(*args)
        loss.backward()
        return all(torch.equal(*pair) for pair in seen)

    fast = follow(returning_logits)
    for use in (repeated, hooked):
        assert assert_call_matches(returning_logits, fast, *arguments(2), use=use, tolerance=1e-4) is None
    assert "memory.consume" in str(sferic.graphs(fast)["finish"]) and sferic.stats(fast).hits == 3


def test_small_logits_stay_whole():
    assert not products(follow(plain))


def peak_bytes(work):
    """The most that torch's allocator and the pool hold at once, beyond what they held before."""
    pool.release()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return int(changes.cumsum(0).max()) + pool.kept_bytes


@pytest.mark.parametrize(
    ("function", "share"),
    [(shifted, 0.3), pytest.param(as_step(shifted), 0.3, marks=slow), pytest.param(returning_logits, 2.2, marks=slow)],
)
def test_the_peak_as_a_share_of_the_logits(function, share):
    fast = sferic.compile(function)

    def work():
        result = fast(*arguments(0, 8, 512, 8, 2100))
        backward_of_sum(lambda: result[0] if type(result) is tuple else result)

    work()
    work()
    assert peak_bytes(work) < share * 8 * 512 * 2100 * 4 and sferic.stats(fast).hits == 2


@slow
@pytest.mark.parametrize("family", ["GPT2", "Gemma2"])
@pytest.mark.parametrize("wrap", [lambda loss_of: loss_of, as_step])
def test_the_loss_of_a_transformers_model(small, family, wrap):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": CLASSES}
    sizes |= {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8} if family == "Gemma2" else {}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    function = wrap(lambda ids: model(ids, labels=ids, use_cache=False).loss)

    def use(run, ids):
        model.zero_grad()
        return backward_of_sum(run, ids), [weight.grad for weight in model.parameters()]

    assert products(follow(function, [torch.randint(CLASSES, (4, 12)) for _ in range(3)], use=use)) == 3
