"""The bytes that a forward keeps for its backward: `python -m benchmarks.saved_bytes [--with A,B] [NAME ...]`.

Each storage that reaches a saved-tensor hook counts once. Weights and inputs are left out: they live in any case.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.measure import COMPILERS
from benchmarks.workloads import WORKLOADS, Workload


def saved_bytes(workload: Workload, run: Callable[..., Any]) -> int:
    sizes: dict[int, int] = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        workload.forward(run)
    given = {tensor.untyped_storage().data_ptr() for tensor in workload.weights + workload.inputs}
    return sum(size for address, size in sizes.items() if address not in given)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[name for name in WORKLOADS if name.endswith("_train")])
    parser.add_argument("--with", dest="contenders", default=list(COMPILERS), type=lambda text: text.split(","))
    arguments = parser.parse_args()
    print(f"| Workload | eager | {' | '.join(arguments.contenders)} |\n|---|---|{'---|' * len(arguments.contenders)}")
    for name in arguments.names:
        torch.manual_seed(0)
        workload = WORKLOADS[name]()
        eager = saved_bytes(workload, workload.target)
        cells = []
        for contender in arguments.contenders:
            compiled = COMPILERS[contender](workload.target)
            for _ in range(2):
                workload.forward(compiled)
            size = saved_bytes(workload, compiled)
            cells.append(f"{size / 2**20:.2f} MiB ({size / eager:.2f})")
        print(f"| `{name}` | {eager / 2**20:.2f} MiB | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
