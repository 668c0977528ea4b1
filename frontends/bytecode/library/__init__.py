"""Rules for the callables that can't be interpreted, or shouldn't be. Importing a module registers its rules."""

from sferic.frontends.bytecode.library import (
    arrays,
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
    signatures,
    streams,
    strings,
)

__all__ = [
    "arrays", "builtin", "classes", "environment", "iterators", "mappings", "modules", "objects", "output", "pure",
    "randomness", "sequences", "sets", "signatures", "streams", "strings",
]  # fmt: skip
