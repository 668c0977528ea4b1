"""What the interpreter does where a program speaks to autograd. Importing this package registers the rules."""

from sferic.frontends.bytecode.gradients import checkpoints, functions, hooks

__all__ = ["checkpoints", "functions", "hooks"]
