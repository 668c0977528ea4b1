"""How compile time, the compiler's memory and the number of kernel builds grow with a Llama's depth."""

import os
import subprocess
import sys
import tempfile

import torch

import sferic
from benchmarks.measure import make_ready, resident_bytes
from benchmarks.workloads import Workload, llama
from sferic.runtime import cache


def measure(layers: int) -> str:
    workload = Workload(llama(layers, 4096), (torch.randint(4096, (1, 32)),))
    workload.step(workload.target)
    before = resident_bytes("VmRSS")
    compiled, ready = make_ready(workload, "sferic")
    grown = resident_bytes("VmRSS") - before
    ops = len(sferic.graphs(compiled)["captured"].nodes)
    return f"| {layers} | {ops} | {ready:.1f} | {grown / 1e6:.0f} | {len(cache.entries())} |"


if __name__ == "__main__":
    if sys.argv[1:]:
        print(measure(int(sys.argv[1])))
    else:
        print("| Layers | Captured ops | Ready, s | Memory kept, MB | C builds |\n|--:|--:|--:|--:|--:|", flush=True)
        for depth in ("4", "10", "20", "40"):
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, "-m", "benchmarks.scaling", depth]
                subprocess.run(command, env=os.environ | {"SFERIC_CACHE_DIR": folder}, check=True)
