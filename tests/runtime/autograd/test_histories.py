"""A compiled call leaves autograd's graph as eager does: the same edges, errors and saved objects."""

import functools

import pytest
import torch
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import sferic
from tests.support.eager import falls_back, follow_eager, serves, splits
from tests.support.tensor_programs.library import double, gate, take_positives
from tests.support.training import leaf


def raises(action, words):
    with pytest.raises(RuntimeError, match=words):
        action()
    return True


def matches(function, make_inputs, use=lambda run, *inputs: run(*inputs), **options):
    """Every call after the first is served, and `use` raises nothing."""
    use(function, *make_inputs())
    return serves(function, [make_inputs() for _ in range(3)], traces=1, use=use, **options)


# What is saved.


@pytest.mark.parametrize("op", [torch.mul, torch.atan2, lambda a, b: a.cumprod(0) * b], ids=["rule", "two", "tape"])
@pytest.mark.parametrize("view", [lambda x: x[1], lambda x: (x * 2).t(), lambda x: x.detach()[1]])
def test_new_data_for_a_returned_view_is_seen(op, view):
    def function(x, w):
        held = view(x)
        return held, op(held, w)

    def use(run, x, w):
        held, result = run(x, w)
        held.data = held.data * 3
        result.sum().backward()

    matches(function, lambda: (leaf(3, 3), leaf(3)), use)


def test_new_data_is_seen_if_a_view_of_the_tensor_is_returned_too():
    def function(x):
        held = x * 2
        return held.sin(), held, held[0]

    def use(run, x):
        result, held, _ = run(x)
        held.data = held.data * 3
        result.sum().backward()

    matches(function, lambda: (leaf(3),), use)


@pytest.mark.parametrize("written", ["source", "copy"])
def test_an_op_with_no_rule_saves_the_returned_copy_and_not_its_source(written):
    def function(x):
        copy = x.clone()
        return copy.prod(0), copy

    def use(run, x):
        result, copy = run(x)
        (x if written == "source" else copy).data.add_(1)
        result.backward()

    matches(function, lambda: (leaf(3),), use)


def test_new_data_is_seen_by_the_second_derivative_of_an_op_with_no_rule():
    def use(run, x):
        (slope,) = grad(run(x), x, create_graph=True)
        x.data = x.data * 2
        slope.sum().backward()

    matches(lambda x: x.prod(0), lambda: (leaf(3),), use)


def test_an_op_with_no_rule_keeps_a_copy_private_when_the_function_has_gone_backward_through_it():
    def function(x):
        result = x.clone().prod(0)
        result.backward(retain_graph=True)
        return result

    def use(run, x):
        result = run(x)
        x.data.add_(1)
        return grad(result, x)

    matches(function, lambda: (leaf(3),), use)


def test_a_second_derivative_meets_a_saved_result_that_the_function_has_gone_backward_through():
    def function(x):
        result = x.prod(0)
        result.backward(retain_graph=True)
        return result

    def use(run, x):
        result = run(x)
        return grad(grad(result, x, create_graph=True)[0].sum(), result)

    matches(function, lambda: (leaf(3),), use)


def test_the_maximum_of_one_element_has_eagers_gradient_at_nan():
    matches(
        lambda x: x.amax(0),
        lambda: (torch.tensor([[1.0, torch.nan]], requires_grad=True),),
        lambda run, x: run(x).sum().backward(),
    )


def test_a_write_saves_no_operand_for_a_target_that_had_no_history():
    def function(w):
        result = torch.full_like(w, 2).mul_(w)
        with torch.no_grad():
            w.add_(1)
        return result

    matches(function, lambda: (leaf(3),), lambda run, w: run(w).sum().backward())


def test_a_returned_view_may_be_saved_by_a_gradient_that_has_a_history():
    def function(x):
        row = x[1]
        return row, grad((x @ row).square().sum(), x, create_graph=True)[0]

    matches(function, lambda: (leaf(3, 3),), lambda run, x: run(x)[1].sum().backward())


def test_a_foreach_op_gives_its_target_a_history_at_any_size():
    def use(run, x, w):
        run(x, w)
        return grad(x.sum(), w)

    calls = [(torch.randn(m, 2).t(), leaf(2, m)) for m in (3, 6, 5)]
    serves(lambda x, w: torch._foreach_mul_([x], [w]) and None, calls, traces=2, use=use)


def test_a_random_op_draws_in_eagers_order_behind_a_view_that_is_dropped():
    matches(lambda x: x.t().clone().tril_()[0:].random_(0, 100) * x, lambda: (leaf(4, 4),))


# Errors.


def test_ops_behind_an_absent_gradient_still_check_what_they_saved():
    def use(run, x, score):
        result = run(x, score)
        with torch.no_grad():
            score.add_(1)
        return raises(result.sum().backward, "inplace")

    matches(lambda x, score: gate(x, score * score), lambda: (leaf(3), leaf(3)), use)


@pytest.mark.parametrize("part", [slice(1, None), slice(None)])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_backward_frees_a_write_to_a_view(part, is_inside):
    def function(x):
        y = x.clone()
        y[part] += x[part]
        total = y.sum()
        if is_inside:
            total.backward()
        return total

    def use(run, x):
        total = run(x)
        if not is_inside:
            total.backward()
        return raises(total.backward, "second time")

    matches(function, lambda: (leaf(3),), use)


@pytest.mark.parametrize("last", [torch.neg, torch.sin])
def test_a_backward_that_ends_at_a_freed_result_runs_only_its_last_op(last):
    def use(run, x):
        result = run(x)
        result.sum().backward()
        again = functools.partial(result.sum().backward, inputs=[result])
        return raises(again, "second time") if last is torch.sin else (again(), result.grad)

    matches(lambda x: last(x * x), lambda: (leaf(3),), use)


def test_an_op_that_saves_nothing_can_go_backward_twice():
    def use(run, x):
        result = run(x)
        return [grad(result.sum(), x) for _ in range(2)]

    matches(lambda x: x.clone().tril_(), lambda: (leaf(3, 3),), use)


def test_a_step_that_retains_its_graph_and_updates_leaves_results_that_raise():
    def step(w):
        hidden = w.prod(0)
        loss = hidden + 1
        loss.backward(retain_graph=True)
        with torch.no_grad():
            w.sub_(w.grad)
        return loss, hidden

    def use(run, w):
        loss, hidden = run(w)
        return grad(loss, hidden, retain_graph=True), raises(loss.backward, "inplace")

    matches(step, lambda: (leaf(3),), use)


def test_a_custom_op_that_writes_to_a_saved_tensor_falls_back():
    def function(x):
        result = x.sin()
        with torch.no_grad():
            take_positives(x)
        return result

    falls_back(function, "to a tensor that is saved", leaf(3))


def test_a_write_to_the_argument_of_a_checkpoint_falls_back():
    def function(x):
        y = x * 2
        result = checkpoint(torch.sin, y, use_reentrant=False)
        y.add_(1)
        return result

    falls_back(function, "an argument of an earlier checkpoint", leaf(3))


@pytest.mark.parametrize("executor", ["torch", "cpu"])
@pytest.mark.parametrize(
    "function",
    [lambda x, w: (x * w.detach()).view(-1), lambda x, w: x.view_as(w), torch.no_grad()(lambda x, w: (x * w).sum(0))],
)
def test_a_result_with_no_history_can_be_given_one(function, executor):
    matches(
        function,
        lambda: (torch.randn(3, 3), leaf(3, 3)),
        lambda run, x, w: run(x, w).add_(w[0, 0]),
        executors=[executor],
    )


def test_a_view_that_was_taken_with_grad_mode_off_refuses_a_history():
    def use(run, x):
        return raises(lambda: run(x).add_(leaf(1)), "no_grad mode")

    matches(torch.no_grad()(lambda x: (x * 2).view(-1)), lambda: (torch.randn(3, 3),), use)


# Where gradients pass.


def test_a_leaf_whose_gradient_nobody_takes_gives_no_result_a_history():
    matches(lambda x: x.detach().requires_grad_().relu().detach() * 2, lambda: (torch.randn(3),))


@pytest.mark.parametrize("activation", [torch.tanh, torch.rsqrt, lambda x: x.logsumexp(0)])
def test_a_second_derivative_meets_the_hook_on_a_saved_result(activation):
    def step(x):
        hidden = activation(x * x + 1)
        hidden.register_hook(double)
        (slope,) = grad(hidden.sum(), x, create_graph=True)
        slope.sum().backward()

    matches(step, lambda: (leaf(3),))


@pytest.mark.parametrize("activation", [torch.tanh, torch.exp])
def test_the_caller_can_differentiate_a_gradient_by_a_saved_result(activation):
    def function(x):
        hidden = activation(x)
        return hidden, grad(hidden.sum(), x, create_graph=True)[0]

    def use(run, x):
        hidden, slope = run(x)
        return grad(slope.sum(), hidden)

    matches(function, lambda: (leaf(3),), use)


def test_a_second_derivative_past_a_custom_op_gives_zeros_where_eagers_does():
    def function(x, score):
        return grad(gate(x.abs(), score).sum(), x, create_graph=True)[0] * 2

    matches(function, lambda: (leaf(3), leaf(3)), lambda run, *inputs: run(*inputs).sum().backward())


def test_a_hook_stays_on_a_result_whose_history_is_spent():
    def step(x):
        hidden = x * x
        hidden.register_hook(double)
        hidden.sum().backward()
        return hidden

    matches(step, lambda: (leaf(3),), lambda run, x: grad((hidden := run(x)).sum(), hidden))


def test_a_gradient_whose_history_depends_on_the_data_is_opaque():
    splits(lambda x: grad(x.prod(1).sum(), x, create_graph=True)[0].requires_grad and x * 2, "foreseen", leaf(3, 1))


def test_backward_from_a_view_that_is_older_than_a_write():
    def step(x):
        y = x * 1
        first = y[0]
        y.mul_(3)
        first.backward()

    matches(step, lambda: (leaf(3),))


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_view_keeps_its_history_through_a_write_to_data(is_inside):
    def function(x):
        view = x[1:]
        total = view.sum()
        x.data.add_(1)
        return grad(total, view)[0] * 1 if is_inside else (total, view)

    matches(function, lambda: (leaf(3),), lambda run, x: run(x) if is_inside else grad(*run(x)))


def test_an_input_that_is_read_after_a_write_to_its_base_falls_back():
    def function(x, view):
        with torch.no_grad():
            x.mul_(2)
        return view * 3

    def use(run, x):
        view = x[1:]
        return grad(run(x, view).sum(), view)

    with pytest.warns(sferic.SfericWarning, match="overlaps a later operand"):
        follow_eager(function, [leaf(3), leaf(3)], hits=0, use=use, executors=["torch"])


def test_a_returned_view_of_an_input_sees_a_write_to_an_input_that_overlaps_it():
    def function(x, other):
        view = x[1:]
        other.zero_()
        return view, view * 2

    matches(function, lambda: (leaf(3),), lambda run, x: run(x, x.detach()[2:]))
