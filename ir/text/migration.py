"""Reading text of format 1, which carries no version mark: each node is brought up to date as it is parsed."""

from typing import Any

from sferic.ir.operators import Op
from sferic.ir.regions import Overwrite
from sferic.ir.values import Argument

_RENAMED_OPS = {"autograd.watch": "autograd.grad_via", "autograd.pull": "autograd.vjp"}


def migrate_region(kind: str, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The kind and the fields of a region, from the kind and the options that format 1 gave it."""
    if kind == "autograd":
        # Its pieces follow a protocol that no runtime speaks. They are kept as they are, and its first graph runs.
        return "autograd_v1", options
    if kind == "cuda_graph":
        return kind, {"uncopied_outputs" if name == "lent" else name: value for name, value in options.items()}
    if kind == "fusion" and type(pairs := options.get("may_overwrite")) is tuple:
        records = (Overwrite(*pair) if type(pair) is tuple and len(pair) == 2 else pair for pair in pairs)
        return kind, options | {"may_overwrite": tuple(records)}
    return kind, options


def migrate_op(name: str, args: tuple[Argument, ...]) -> tuple[str, tuple[Argument, ...]]:
    """The name and the arguments of one of Sferic's own ops. Arguments that are up to date pass through unchanged."""
    if name in ("memory.apply", "memory.apply_") and args and type(args[0]) is str:
        args = (Op(args[0]), *args[1:])
    elif name == "autograd.tape" and len(args) >= 2 and type(args[0]) is str:
        inner, inner_args = migrate_op(args[0], args[2:])
        args = (Op(inner), args[1], *inner_args)
    elif name in ("memory.update", "memory.update_", "memory.view") and args and type(args[-1]) is tuple:
        args = (*args[:-1], tuple(map(_migrate_step, args[-1])))
    return _RENAMED_OPS.get(name, name), args


def _migrate_step(step: Argument) -> Argument:
    """Format 1 gave the op of a view path's step as a string."""
    return (Op(step[0]), *step[1:]) if type(step) is tuple and step and type(step[0]) is str else step
