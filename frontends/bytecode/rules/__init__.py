"""Rules for the callables that can't be interpreted, or shouldn't be. Importing a module registers its rules."""

from sferic.frontends.bytecode.rules import (
    builtins,
    environment,
    iterators,
    mappings,
    objects,
    pure,
    randomness,
    sequences,
    text,
    torch_autograd,
    torch_bindings,
    torch_indexing,
    torch_modules,
    torch_state,
    torch_streams,
    torch_tensors,
)

__all__ = [
    "builtins", "environment", "iterators", "mappings", "objects", "pure", "randomness", "sequences", "text",
    "torch_autograd", "torch_bindings", "torch_indexing", "torch_modules", "torch_state", "torch_streams",
    "torch_tensors",
]  # fmt: skip
