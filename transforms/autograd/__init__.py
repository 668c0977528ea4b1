"""Autograd as a pass: one joint graph, cut into a forward graph and the pieces of a backward one."""

from sferic.transforms.autograd.region import differentiate, generic_ops
from sferic.transforms.autograd.sharing import locate_saves, without_stale_saves
from sferic.transforms.autograd.watching import watch_outputs

__all__ = ["differentiate", "generic_ops", "locate_saves", "watch_outputs", "without_stale_saves"]
