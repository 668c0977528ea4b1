"""Race `freeze=True` against ONNX Runtime and OpenVINO, which take weights as constants too: `make bench-runtimes`."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import openvino
import torch

import sferic
from benchmarks.measure import check, seconds
from benchmarks.workloads import WORKLOADS, Workload

NAMES = ["minilm_embed", "whisper_encode", "regnet_infer", "vit_infer", "resnet18_infer", "clip_text_infer"]
RUNTIMES = ["ONNX Runtime", "OpenVINO"]
ROUNDS = 5
REST_SECONDS = 0.3  # each contender's threads spin for a while after a call, and would slow the next


class Exportable(torch.nn.Module):
    """The workload's model, with tensors in and one tensor out."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model, self.keywords = workload.target, list(workload.kwargs)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        split = len(inputs) - len(self.keywords)
        keywords = dict(zip(self.keywords, inputs[split:], strict=True))
        return Workload(self.model, inputs[:split], keywords).forward(self.model)


def contenders(workload: Workload, file: Path) -> dict[str, Callable[[], torch.Tensor]]:
    torch.onnx.export(Exportable(workload).eval(), tuple(workload.inputs), file, verbose=False)
    threads, options = torch.get_num_threads(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    network = openvino.compile_model(file, "CPU", settings)
    arrays = {port.name: x.numpy() for port, x in zip(session.get_inputs(), workload.inputs, strict=True)}
    frozen = sferic.compile(workload.target, freeze=True, strict=True)
    return {
        "eager": lambda: workload.step(workload.target)[0],
        "Sferic": lambda: workload.step(frozen)[0],
        "ONNX Runtime": lambda: torch.from_numpy(session.run(None, arrays)[0]),
        "OpenVINO": lambda: torch.from_numpy(network(arrays)[0]),
    }


def race(workload: Workload) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        runners = contenders(workload, Path(folder, "model.onnx"))
    want = runners["eager"]()
    for name, run in runners.items():
        run()
        check([run()], [want], workload.tolerance, name)
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(ROUNDS):
        for name, run in runners.items():
            time.sleep(REST_SECONDS)
            times[name].append(min(seconds(run) for _ in range(3)))
    return {name: statistics.median(found) for name, found in times.items()}


def main() -> None:
    torch.manual_seed(0)
    print(f"| Workload | Eager, ms | Sferic, ms | {', ms | '.join(RUNTIMES)}, ms | Sferic / the faster runtime |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = []
    for name in sys.argv[1:] or NAMES:
        times = race(WORKLOADS[name]())
        ratios.append(min(map(times.get, RUNTIMES)) / times["Sferic"])
        print(f"| `{name}` | {' | '.join(f'{1e3 * t:.0f}' for t in times.values())} | {ratios[-1]:.2f}× |", flush=True)
    print(f"\nSferic runs {statistics.geometric_mean(ratios):.2f}× as fast as the faster runtime (geometric mean).")


if __name__ == "__main__":
    main()
