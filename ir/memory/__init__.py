"""The ops and analyses that let a pure graph speak of memory: who owns it, how it is laid out, what is written."""

from sferic.ir.definitions import defining_built_ins

with defining_built_ins():
    from sferic.ir.memory.layout import conform, depends_on_layout, graft, own
    from sferic.ir.memory.mutation import apply, apply_, overlay, unversioned, written
    from sferic.ir.memory.paths import Path, follow, is_plain, paths_of, update, update_, view
    from sferic.ir.memory.storage import shared_arguments, storages, written_inputs

__all__ = [
    "Path",
    "apply",
    "apply_",
    "conform",
    "depends_on_layout",
    "follow",
    "graft",
    "is_plain",
    "overlay",
    "own",
    "paths_of",
    "shared_arguments",
    "storages",
    "unversioned",
    "update",
    "update_",
    "view",
    "written",
    "written_inputs",
]
