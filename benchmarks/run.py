"""Race Sferic against eager and `torch.compile`, each workload in fresh processes with empty caches: `make bench`."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.chart import draw
from benchmarks.workloads import KERNELS, MODELS, WORKLOADS

PEER = "torch.compile"
HEADER = """\
| Workload | Eager, ms | Sferic / eager | `torch.compile` / eager | Sferic / `torch.compile` | Time / floor \
| Ready, s | `torch.compile` ready, s | Ready, warm cache, s | Peak MB, Sferic / eager |
|---|--:|--:|--:|--:|---|--:|--:|--:|--:|"""


def measure(name: str, contenders: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"SFERIC_CACHE_DIR": f"{folder}/sferic", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}

        def child(*arguments: str, **more: str) -> dict[str, Any]:
            command = [sys.executable, "-m", "benchmarks.measure", *arguments]
            done = subprocess.run(command, env=os.environ | caches | more, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{name} failed:\n{done.stderr[-2000:]}")
            return json.loads(done.stdout.splitlines()[-1])

        result = child("race", name, *contenders)
        built = set(Path(caches["SFERIC_CACHE_DIR"]).rglob("*"))
        result["warm"] = child("warm", name)
        result["warm"]["builds"] = len(set(Path(caches["SFERIC_CACHE_DIR"]).rglob("*")) - built)
    return result


def speedup(result: dict[str, Any], contender: str, over: str = "eager") -> float:
    return result["step"].get(over, float("nan")) / result["step"].get(contender, float("nan"))


def row(name: str, result: dict[str, Any]) -> str:
    bound, floor = max(result["floor"].items(), key=lambda item: item[1])
    warm = result["warm"]
    cells = [
        f"`{name}`",
        f"{1e3 * result['step']['eager']:.3g}",
        *(f"{speedup(result, *pair):.2f}×" for pair in (("sferic",), (PEER,), ("sferic", PEER))),
        f"{result['step']['sferic'] / floor:.1f}× {bound}" if floor > 1e-6 else "overhead",
        f"{result['ready']['sferic']:.1f}",
        f"{result['ready'].get(PEER, float('nan')):.0f}",
        f"{warm['ready']:.1f}" + (f" ({warm['builds']} builds)" if warm["builds"] else ""),
        f"{warm['peak']['sferic'] / 1e6:.0f} / {warm['peak']['eager'] / 1e6:.0f}",
    ]
    return f"| {' | '.join('none' if cell.startswith('nan') else cell for cell in cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument(
        "--alone", action="store_true", help="leave out torch.compile, whose builds take most of the time"
    )
    parser.add_argument("--chart", type=Path, help="write a chart to this SVG file")
    options = parser.parse_args()
    if unknown := set(options.names) - WORKLOADS.keys():
        parser.error(f"no workload is called {min(unknown)}. They are: {', '.join(WORKLOADS)}")
    contenders = ["sferic"] if options.alone else ["sferic", PEER]
    results, failures = {}, []
    print(HEADER, flush=True)
    for name in options.names or WORKLOADS:
        try:
            results[name] = measure(name, contenders)
            print(row(name, results[name]), flush=True)
        except RuntimeError as error:
            failures.append(str(error))
    for title, group in (("kernels", KERNELS), ("models", MODELS)):
        if group.keys() <= results.keys():
            for over in ("eager", *contenders[1:]):
                ratios = [ratio for name in group if not math.isnan(ratio := speedup(results[name], "sferic", over))]
                mean = statistics.geometric_mean(ratios)
                print(f"\n{len(ratios)} {title} run {mean:.2f}× as fast as {over} (geometric mean).", end="")
    print()
    if options.chart:
        options.chart.write_text(draw({n: {c: speedup(r, c) for c in r["ready"]} for n, r in results.items()}))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
