"""The tables that say how a recording performs each callable of torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from sferic.frontends.recording import Recorder, concrete

Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)


class Table(dict[int, tuple[Rule, object]]):
    """`@table(function, ...)` registers `rule(recorder, function, *args, **kwargs)`. Methods are given unbound."""

    def __call__(self, *functions: object) -> Callable[[R], R]:
        def register(rule: R) -> R:
            self.update({id(function): (rule, function) for function in functions})
            return rule

        return register


performs = Table()
# Python's own functions: when the first argument is a tensor, and when any is a tensor or a symbolic number.
performs_on_tensors = Table()
performs_on_numbers = Table()


def natively(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function whose every dealing with tensors goes through the dispatcher."""
    return function(*args, **kwargs)


def pinned(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that also looks at sizes or numbers itself."""
    return function(
        *recorder.specialize(args), **dict(zip(kwargs, recorder.specialize(list(kwargs.values())), strict=True))
    )


def unrecorded(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that later calls needn't repeat."""
    with recorder.paused():
        return function(*concrete(args), **concrete(kwargs))


def give_up(recorder: Recorder, reason: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """End the recording, and run the function as eager would."""
    recorder.fail(reason)
    recorder.stop()
    return function(*concrete(args), **concrete(kwargs))


def refused(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner = getattr(function, "__objclass__", None)
    home = owner.__name__.removesuffix("Base") if owner else getattr(function, "__module__", "torch")
    name = f"{home}.{getattr(function, '__name__', function)}".replace("torch._tensor.", "Tensor.")
    return give_up(recorder, f"`{name}` can't be recorded", function, *args, **kwargs)
