"""Backward sees what eager's would, whatever is done between the two, and however it is called."""

import contextlib
import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sferic
from tests.support.backward_programs import FUNCTIONS, Product, gated, two_matrices
from tests.support.eager import assert_call_matches, backward_of_sum, without_kernels
from tests.support.training import PLAIN, agree, leaf, saved_bytes, warmed


def complaint(action):
    """The kind of error that a backward raises, as a number that `assert_close` can compare."""
    try:
        action()
    except RuntimeError as error:
        kinds = ("inplace", "second time", "returned nan", "use_reentrant")
        return 1 + [kind in str(error) for kind in kinds].index(True)
    return 0


def stepped(tensor):
    with torch.no_grad():
        tensor.mul_(0.5)


def swapped(tensor):
    tensor.data = tensor.data.mT.contiguous().mT * 0.5


def through_numpy(tensor):
    tensor.detach().numpy()[...] *= 0.5


@pytest.mark.parametrize("name", FUNCTIONS)
def test_writes_between_forward_and_backward(name):
    def use(run, x, w):
        seen = []
        for write in (stepped, swapped, through_numpy):
            for target in range(3):
                own = copy.deepcopy((x, w))
                result = run(*own)
                total = (result * torch.arange(result.shape[-1])).sum()
                write((*own, result)[target])
                error = complaint(total.backward)
                seen.append(error or [tensor.grad for tensor in own])
        return seen

    compiled = sferic.compile(FUNCTIONS[name], **PLAIN)
    compiled(*two_matrices())
    inputs = two_matrices()
    assert_close(use(compiled, *inputs), use(FUNCTIONS[name], *inputs))
    assert sferic.stats(compiled).hits == 9


@pytest.mark.parametrize("function", [torch.exp, Product.apply, torch.cumprod], ids=["rule", "custom", "generic"])
def test_a_saved_tensor_that_the_function_overwrites_raises(function):
    def overwrites(x):
        other = {torch.exp: (), torch.cumprod: (0,)}.get(function, (x,))
        return function(x, *other).add_(1), x.sin()

    def use(run, x):
        broken, sound = run(x)
        return complaint(sound.sum().backward), complaint(broken.sum().backward)

    agree(overwrites, lambda: (leaf(3),), use)


def test_swapped_data_of_another_size_reaches_no_kernel():
    def use(run, x, w):
        result = run(x, w)
        w.data = w.data[:1].clone()
        result.sum().backward()

    agree(lambda x, w: x * w, lambda: (leaf(64), torch.randn(64)), use, executors=["cpu"])


@pytest.mark.parametrize("function", [lambda h: (h * 2 + 1).sum(), lambda h: torch.fft.fft(h * 1j).real.sum()])
def test_an_input_that_eager_does_not_save_is_not_held(function):
    compiled = warmed(function, leaf(64) + 1)
    computed = leaf(64) + 1
    memory = weakref.ref(computed.untyped_storage())
    result = compiled(computed)
    del computed
    assert memory() is None and result.requires_grad


def test_a_weight_that_eager_saves_is_not_copied():
    net, x = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(6, 64)), torch.randn(1, 4, 8)
    assert saved_bytes(warmed(net, x), x) == net[0](x).nbytes


def test_two_losses_that_each_ran_the_trunk():
    def use(run, x, w):
        return [complaint(loss.backward) for loss in run(x, w)]

    agree(lambda x, w: ((x @ w).tanh().sum(), (x @ w).tanh().square().sum()), two_matrices, use)
    agree(lambda x, w: ((hidden := (x @ w).tanh()).sum(), hidden.square().sum()), two_matrices, use)


def test_a_custom_op_that_saves_nothing_can_go_backward_twice():
    @torch.library.custom_op("sferic_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def use(run, x, w):
        return [[complaint(total.backward) for _ in range(2)] for total in run(x, w)]

    doubled.register_autograd(lambda ctx, grad: grad * 2)
    agree(lambda x, w: (doubled(x).sum(), gated(w, x).sum()), two_matrices, use)


def test_an_absent_gradient_is_none_however_far_back():
    compiled = agree(lambda x, w: gated(x.sin(), (w * 0).log().exp() + 1), two_matrices)
    x, w = two_matrices()
    compiled(x, w).sum().backward()
    assert w.grad is None


def test_backward_for_a_few_inputs_unpacks_and_frees_only_their_way():
    def use(run, x, w):
        total, errors = run(x, w), []
        stepped(x)
        for inputs in ([w], [w], [x]):
            errors.append(complaint(lambda inputs=inputs: total.backward(inputs=inputs)))
        other = run(x, w)
        return errors, [torch.autograd.grad(other, tensor) for tensor in (x, w)]

    agree(lambda x, w: x.sin().sum() + w.exp().sum(), two_matrices, use)


def test_backward_for_a_few_inputs_fires_only_their_hooks():
    def function(x, w, fired):
        hidden = x.sin()
        hidden.register_hook(fired.append)
        return (hidden * w).sum()

    def use(run, x, w):
        fired = []
        run(x, w, fired).backward(inputs=[w])
        return len(fired)

    agree(function, two_matrices, use)


@pytest.mark.parametrize("write", [lambda tensor: None, stepped, through_numpy])
@pytest.mark.parametrize("shares_counter", [False, True])
def test_later_writes_to_a_saved_input_that_overlaps_a_written_one(write, shares_counter):
    def function(written, saved, w):
        written.add_(1)
        return (saved * w).sin()

    def use(run, base, w):
        total = run(base[:4] if shares_counter else base[:4].data, base[2:], w).sum()
        write(base)
        return complaint(total.backward)

    agree(function, lambda: (torch.randn(6), leaf(4)), use)


def writes_over_a_saved_input(base, w):
    result = (base[1] * w).sin()
    base[0].add_(1)
    return result


def gives_a_custom_op_a_written_input(base, w):
    return gated(base[1].mul_(w), w)


@pytest.mark.parametrize(
    ("function", "first", "reason"),
    [
        (writes_over_a_saved_input, slice(4), "overlapping"),
        (gives_a_custom_op_a_written_input, None, "may then save"),
    ],
)
def test_a_saved_input_whose_writes_cannot_be_followed_runs_eagerly(function, first, reason):
    def use(run, base, w):
        total = run([first and base[first].data, base[2:]], w).sum()
        through_numpy(base)
        total.backward()

    compiled = without_kernels(function)
    with pytest.warns(sferic.SfericWarning, match=reason):
        for _ in range(3):
            assert not assert_call_matches(function, compiled, torch.randn(6), leaf(4), use=use)


def test_a_result_that_comes_only_from_a_view_without_grad_goes_backward():
    def function(x, w):
        with torch.no_grad():
            row = w[0]
        return row.sin(), x * 2

    agree(function, two_matrices)


def test_a_custom_op_is_given_zeros_for_an_absent_gradient():
    agree(lambda x, w: gated(x * 2, gated(w, x.detach())), two_matrices)


def test_a_returned_view_that_is_older_than_a_write_bypasses_the_input():
    def function(x):
        part = x[::2]
        x.neg_()
        return part

    def use(run, x):
        given = (x * 2)[1:]
        part = run(given)
        given.register_hook(lambda grad: grad * 3)
        (part.sum() + given.sum()).backward()

    agree(function, lambda: (leaf(5),), use)


@pytest.mark.parametrize("name", ["norm", "generic rule", "custom function"])
def test_vmap_over_backward(name):
    def use(run, x, w):
        result = run(x, w)
        return torch.vmap(lambda seed: torch.autograd.grad(result, (x, w), seed))(torch.randn(2, 3, 3))

    agree(FUNCTIONS[name], two_matrices, use, tolerance=1e-3)


def test_anomaly_mode_sees_a_nan_that_a_later_step_hides():
    def use(run, x):
        with torch.autograd.set_detect_anomaly(True), pytest.warns(UserWarning, match="Error detected"):
            return complaint(run(x).backward)

    agree(lambda x: (x.relu().sqrt() * 0).sum(), lambda: (leaf(32),), use)


@pytest.mark.parametrize("forward_too", [False, True])
def test_autocast_around_backward(forward_too):
    def use(run, x, w):
        with torch.autocast("cpu") if forward_too else contextlib.nullcontext():
            total = run(x, w).float().sin().sum()
        with torch.autocast("cpu"):
            total.backward()

    agree(lambda x, w: x @ w, lambda: (torch.randn(8, 8), leaf(8, 8)), use, tolerance=1e-6)


@pytest.mark.parametrize("explicit", [False, True])
def test_one_autocast_block_around_several_steps_keeps_the_first_casts(explicit):
    def use(run, x, w):
        results = []
        with torch.autocast("cpu"):
            for _ in range(3):
                results += run(x, w), x @ w
                results[-2].sum().backward()
                w.data -= w.grad
        return results

    function = (lambda x, w: x @ w.bfloat16()) if explicit else (lambda x, w: x @ w)
    agree(function, lambda: (torch.randn(3, 3), leaf(3, 3)), use, tolerance=2e-2)


def test_a_checkpoint_that_draws_again_runs_eagerly():
    def function(x):
        return checkpoint(F.dropout, x.sin(), use_reentrant=False, preserve_rng_state=False)

    compiled, x = sferic.compile(function), leaf(32)
    with pytest.warns(sferic.SfericWarning, match="preserve_rng_state"):
        for seed in range(3):
            grads = []
            for run in (compiled, function):
                torch.manual_seed(seed)
                grads.append(torch.autograd.grad(run(x).sum(), x))
            assert_close(*grads)


def test_a_reentrant_checkpoint_goes_backward_only_whole():
    def function(x, w):
        used, _ = checkpoint(lambda a, b: (a.sin(), b.cos()), x, w, use_reentrant=True)
        return used

    def use(run, x, w):
        return complaint(lambda: torch.autograd.grad(run(x, w).sum(), x)), backward_of_sum(run, x, w)

    agree(function, two_matrices, use)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("name", ["linear", "generic rule", "custom function"])
def test_a_reentrant_checkpoint_gives_gradients_without_a_history(name):
    def function(x, w):
        return checkpoint(lambda t: FUNCTIONS[name](t, w), x.sin(), use_reentrant=True).sin()

    def use(run, x, w):
        run(x, w).sum().backward(create_graph=True)
        slope, has_history = x.grad, w.grad.requires_grad
        x.grad = w.grad = None
        slope.square().sum().backward()
        return has_history

    agree(function, two_matrices, use, tolerance=1e-3)


def test_results_have_the_flags_of_the_mode_that_they_were_made_in():
    def function(x):
        hidden = x * 2
        with torch.no_grad():
            views = x[1:], hidden[::2], x.detach()[1:]
        with torch.inference_mode():
            twice = x * 2
            return *views, x[:2], twice, twice[1:], hidden

    def use(run, x):
        results = run(x)
        assert results[4].data_ptr() + 4 == results[5].data_ptr() and results[1].data_ptr() == results[6].data_ptr()
        return results, [(result.requires_grad, result.is_inference(), result.grad_fn is None) for result in results]

    agree(function, lambda: (leaf(4),), use)
