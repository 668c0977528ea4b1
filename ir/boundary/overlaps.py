"""Find the inputs that share memory with one that is written to."""

from collections.abc import Collection, Sequence

import torch


def overlap_groups(
    inputs: Sequence[object], written: Collection[int], whole_storages: bool = False
) -> tuple[tuple[int, ...], ...]:
    """The groups of positions whose ranges of bytes meet, for each group that holds a written input.

    With `whole_storages`, disjoint views of one tensor meet too: backward checks the version counter that they share.
    """
    spans = sorted(
        (*_span(tensor, whole_storages), position)
        for position, tensor in enumerate(inputs)
        if isinstance(tensor, torch.Tensor) and (whole_storages or tensor.numel()) and not tensor.is_meta
    )
    groups: list[list[int]] = []
    end = 0
    for start, extent, position in spans:
        if start >= end:
            groups.append([])
        groups[-1].append(position)
        end = max(end, start + extent)
    return tuple(sorted(tuple(sorted(group)) for group in groups if group[1:] and any(p in written for p in group)))


def _span(tensor: torch.Tensor, whole_storage: bool) -> tuple[int, int]:
    if whole_storage:
        return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
    return tensor.data_ptr(), _extent(tensor)


def _extent(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
