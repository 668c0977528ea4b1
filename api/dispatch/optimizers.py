"""Stepping an optimizer whose gradients come and go, as those of a mixture's experts do.

Each set of parameters with a gradient would need a variant. So after a few such sets the step becomes an opaque call,
which runs one compiled update on each parameter in turn. Torch's optimizers, but for L-BFGS, treat each one apart.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from attrs import Factory, define, evolve

from sferic.dispatch import dispatching, retraces
from sferic.dispatch.splitting import SegmentReport
from sferic.frontends.bytecode import Opacity, Plan, calls
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.report import Report

MAX_PATTERNS = 2  # of missing gradients, which each get a variant of the whole step
_UPDATE_TRACES = 128  # each rank and dtype needs a few

_NAMES = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
_CLASSES = [getattr(torch.optim, name) for name in _NAMES.split()]


@define
class _History:
    """What one compiled function has seen of optimizers."""

    report: Report  # of the updates
    update: Callable[..., Any]
    patterns: dict[int, set[tuple[bool, ...]]] = Factory(dict)  # by the optimizer's id
    stand_ins: dict[tuple[int, type], Any] = Factory(dict)  # for each optimizer, kept since guards know it by identity

    def is_irregular(self, optimizer: Any) -> bool:
        return len(self.patterns.get(id(optimizer), ())) > MAX_PATTERNS


_histories: weakref.WeakKeyDictionary[Plan, _History] = weakref.WeakKeyDictionary()


def _update(step: Callable[..., Any], optimizer: Any) -> None:
    step(optimizer)


def _new_history(owner: Report) -> _History:
    whole = owner.whole if isinstance(owner, SegmentReport) else owner
    options = evolve(whole.options, max_traces=_UPDATE_TRACES, dynamic=None)
    report = SegmentReport(whole.name, options, events=whole.events, warned={retraces.warn_if_wasteful}, whole=whole)
    return _History(report, dispatching(_update, report))


@calls.rule(inspect.unwrap(torch.optim.Optimizer.zero_grad))
def _split_if_irregular(vm: Interpreter, method: Any, optimizer: Any, /, *_: Any, **__: Any) -> Any:
    plan = vm.plan
    if type(optimizer) not in _CLASSES or plan is None or plan.accepted > Opacity.REQUIRED:
        return calls.DECLINE
    pattern = tuple(each.grad is None for group in optimizer.param_groups for each in group["params"])
    if len(pattern) > 1 and isinstance(vm.owner, Report):
        history = _histories.get(plan) or _histories.setdefault(plan, _new_history(vm.owner))
        history.patterns.setdefault(id(optimizer), set()).add(pattern)
        if history.is_irregular(optimizer):
            plan.busy.update(id(frame.code.native) for frame in vm.frames)  # the updates will run under these
            reason = "the optimizer's gradients come and go, so it takes one parameter at a time"
            vm.refuse(reason, opacity=Opacity.REQUIRED)
    return calls.DECLINE


@calls.rule(*{inspect.unwrap(cls.step) for cls in _CLASSES}, at_barriers=True)
def _step(vm: Interpreter, step: Any, optimizer: Any, /, closure: Any = None) -> Any:
    if closure is not None:
        return calls.DECLINE
    if vm.recording:
        return _split_if_irregular(vm, step, optimizer)
    driver = vm.driver
    history = _histories.get(driver.plan) if driver else None
    if not (driver and history and history.is_irregular(optimizer)) or type(optimizer) not in _CLASSES:
        return calls.DECLINE
    active = [(group, each) for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
    if torch.is_grad_enabled() or any(each.grad.layout is not torch.strided for _, each in active):
        return calls.DECLINE
    report = history.report
    traces, fallbacks = report.traces, report.fallbacks
    stand_in = history.stand_ins.setdefault((id(optimizer), type(optimizer)), object.__new__(type(optimizer)))
    try:
        vars(stand_in).update(vars(optimizer))
        for group, parameter in active:
            stand_in.param_groups = [group | {"params": [parameter]}]
            history.update(step, stand_in)
    finally:
        vars(stand_in).clear()
    driver.traced |= report.traces > traces
    driver.fell_back |= report.fallbacks > fallbacks
    driver.program = report.last or driver.program
    return None
