"""torch's fused optimizer steps on a GPU, as formulas for one parameter at a time.

Whole, such an op would work on copies of all that it updates, and a CUDA graph would fix its learning rate. As formulas
it fuses with the clipping before it, and the executor updates many parameters in a launch again.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from sferic.ir.graph import Node
from sferic.ir.operators import Op, aten
from sferic.ir.ops.memory import conform
from sferic.ir.ops.promotion import is_tensor, widened
from sferic.ir.ops.terms import Operand, Term, operand, reshape, term, where
from sferic.ir.values import Value, values_in

Updates = dict[str, Term]  # by the name of the op's list


def is_fused_step(node: Node) -> bool:
    """Whether `updates` has the formulas of the node."""
    if node.op.packet not in _FORMULAS:
        return False
    tensors = values_in(argument for argument in node.args if type(argument) is tuple)
    is_plain = all(x.device.type == "cuda" and x.dtype.is_floating_point and not x.requires_grad for x in tensors)
    return is_plain and len({x.device for x in tensors}) == 1


def updates(node: Node, read: Callable[[Value], Value]) -> Iterator[tuple[Value, Value]]:
    """Each tensor that the step changes, with its new contents. `read` gives a tensor's present contents."""
    assert isinstance(node.op, Op)
    named: dict[str, Any] = {each.name: arg for each, arg in zip(node.op.schema.parameters, node.args, strict=True)}
    lists = {name: tensors for name, tensors in named.items() if type(tensors) is tuple and tensors}
    device = lists["self"][0].device

    def setting(argument: Any) -> Any:
        if not is_tensor(argument):
            return argument
        return reshape(read(argument), ()) if argument.device == device else aten.item(read(argument))

    settings = SimpleNamespace(**{name: setting(arg) for name, arg in named.items() if type(arg) is not tuple})
    for at, parameter in enumerate(lists["self"]):
        old = {name: term(read(tensors[at])) for name, tensors in lists.items()}
        new: Updates = {}
        step = _ParameterStep(settings, old, new, widened(parameter.dtype), device)
        _FORMULAS[node.op.packet](step)
        for name, value in new.items():
            if settings.found_inf is not None:
                value = where(Term(settings.found_inf).eq(1.0), old[name].to(value.dtype), value)
            yield lists[name][at], value.into(lists[name][at].dtype)


class _ParameterStep:
    """The step of one parameter. A formula reads `old`, and puts what it changes in `new`."""

    def __init__(self, settings: Any, old: Updates, new: Updates, dtype: torch.dtype, device: torch.device) -> None:
        self.settings, self.old, self.new, self.dtype, self.device = settings, old, new, dtype, device

    def number(self, argument: Any, dtype: torch.dtype | None = None) -> Operand:
        return operand(argument, dtype or self.dtype, self.device)

    def gradient(self, decays: bool) -> Term:
        settings, grad = self.settings, self.old["grads"]
        if settings.grad_scale is not None:
            grad = self.new["grads"] = grad / self.number(settings.grad_scale)
        grad = -grad if settings.maximize else grad
        decays = decays and settings.weight_decay != 0
        return grad + self.old["self"] * self.number(settings.weight_decay) if decays else grad

    def correction(self, beta: Any) -> Term:
        """`1 - beta ** step`, in float64 since it cancels."""
        count = self.old["state_steps"].to(torch.float64).reshape(())
        return 1.0 - count.constant(beta) ** count

    def once(self, value: Term) -> Term:
        """A number that a kernel of its own computes, so that the threads of the update needn't."""
        return Term(conform(value.into(self.dtype), ()))


def _adam(step: _ParameterStep, is_decoupled: bool) -> None:
    settings, old, new, number = step.settings, step.old, step.new, step.number
    grad, parameter = step.gradient(decays=not is_decoupled), old["self"]
    if is_decoupled and settings.weight_decay != 0:
        parameter = parameter - parameter * number(settings.lr) * number(settings.weight_decay)
    mean = new["exp_avgs"] = old["exp_avgs"] * number(settings.beta1) + grad * number(1 - settings.beta1)
    square = old["exp_avg_sqs"] * number(settings.beta2) + grad * number(1 - settings.beta2) * grad
    new["exp_avg_sqs"] = square
    if settings.amsgrad:
        square = new["max_exp_avg_sqs"] = old["max_exp_avg_sqs"].maximum(square)
    rate = step.once(number(settings.lr, torch.float64) / step.correction(settings.beta1))
    spread = square.sqrt() / step.once(step.correction(settings.beta2).sqrt()) + number(settings.eps)
    new["self"] = parameter - mean * rate / spread


def _sgd(step: _ParameterStep) -> None:
    settings, old, number = step.settings, step.old, step.number
    grad = step.gradient(decays=True)
    if (name := "momentum_buffer_list") in old:
        momentum, velocity = number(settings.momentum), grad
        if not settings.is_first_step:
            velocity = old[name] * momentum + grad * number(1 - settings.dampening)
        step.new[name] = velocity
        grad = grad + velocity * momentum if settings.nesterov else velocity
    step.new["self"] = old["self"] - grad * number(settings.lr)


_FORMULAS: dict[str, Callable[[_ParameterStep], None]] = {
    "aten._fused_adam_": lambda step: _adam(step, is_decoupled=False),
    "aten._fused_adamw_": lambda step: _adam(step, is_decoupled=True),
    "aten._fused_sgd_": _sgd,
}
