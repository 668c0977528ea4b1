"""How soon a new process is ready: cold, with a warm cache, and from a saved file. `make bench-starting`"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import sferic
from benchmarks.measure import seconds
from benchmarks.workloads import WORKLOADS, Workload

NAMES = ["smollm_generate_bf16", "minilm_embed", "unet_infer"]


def ready(workload: Workload, file: str | None) -> float:
    """What compiling and the first two steps take beyond an eager step, which a trace includes, and a later one."""
    eager = min(seconds(lambda: workload.step(workload.target)) for _ in range(2))
    fast = sferic.compile(workload.target)
    first, second, later = (seconds(lambda: workload.step(fast)) for _ in range(3))
    stats = sferic.stats(fast)
    if file:
        sferic.save(fast, file)
    traced = min(stats.traces / (stats.calls / 3), 1)  # the share of a step that ran eagerly
    return first + second - traced * eager - (2 - traced) * later


def loaded(workload: Workload, file: str) -> float:
    """From `load` to the end of the first step, less a later step."""
    workload.step(workload.target)  # this pages the weights in
    compiled = []
    first = seconds(lambda: compiled.append(sferic.load(file, workload.target)) or workload.step(compiled[0]))
    later = min(seconds(lambda: workload.step(compiled[0])) for _ in range(2))
    assert sferic.stats(compiled[0]).hits == sferic.stats(compiled[0]).calls, sferic.explain(compiled[0])
    return first - later


def in_new_process(*arguments: object, **environment: str) -> float:
    command = [sys.executable, "-m", "benchmarks.starting", "--measure", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def main(names: list[str]) -> None:
    print("| Workload | Cold | Warm cache | Saved file | File size |\n|---|--:|--:|--:|--:|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            file, cache = Path(folder, "saved"), f"{folder}/cache"
            cold = in_new_process("ready", name, file, SFERIC_CACHE_DIR=cache)
            warm = in_new_process("ready", name, "", SFERIC_CACHE_DIR=cache)
            saved = in_new_process("loaded", name, file, SFERIC_CACHE_DIR=f"{folder}/empty", PATH="", CC="")
            size = file.stat().st_size / 2**20
            print(f"| `{name}` | {cold:.2f} s | {warm:.2f} s | {saved:.2f} s | {size:.1f} MiB |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        torch.manual_seed(0)
        print({"ready": ready, "loaded": loaded}[sys.argv[2]](WORKLOADS[sys.argv[3]](), sys.argv[4]))
    else:
        main(sys.argv[1:] or NAMES)
