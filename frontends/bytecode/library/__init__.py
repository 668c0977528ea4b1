"""Rules for the callables that can't be interpreted, or shouldn't be. Importing a module registers its rules."""

from sferic.frontends.bytecode.library import (
    builtin,
    classes,
    environment,
    iterators,
    mappings,
    modules,
    objects,
    output,
    pure,
    randomness,
    sequences,
    sets,
)

__all__ = [
    "builtin", "classes", "environment", "iterators", "mappings", "modules", "objects", "output", "pure", "randomness",
    "sequences", "sets",
]  # fmt: skip
