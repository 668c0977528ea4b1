"""Warm a model up, save what was compiled, and serve it from workers that never trace and need no compiler.

python examples/serve.py              # both steps, in two processes
python examples/serve.py build FILE   # when you build the image
python examples/serve.py serve FILE   # when a server starts
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn

import sferic

WORKERS = 2
VOCABULARY = 1000


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 128)
        self.mix = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
        self.head = nn.Linear(128, 5)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head((x + self.mix(x)).mean(0)).softmax(-1)


def build(path):
    fast = sferic.compile(Classifier().eval())
    with torch.inference_mode():
        for length in (1, 20, 30):  # a second length makes it symbolic, and 1 is a case of its own
            fast(torch.randint(VOCABULARY, (length,)))
    sferic.save(fast, path)
    print(f"saved {sferic.stats(fast).traces} variants in {os.path.getsize(path) >> 10} KiB", flush=True)


def work(fast, requests, replies):
    torch.set_num_threads(max(1, os.cpu_count() // WORKERS))
    with torch.inference_mode():
        labels = [int(fast(torch.tensor(tokens)).argmax()) for tokens in iter(requests.get, None)]
    replies.put((os.getpid(), len(labels), sferic.stats(fast)))


def serve(path):
    model = Classifier().eval()  # a real server loads its weights here
    start = time.perf_counter()
    fast = sferic.seal(sferic.load(path, model))
    context = multiprocessing.get_context("fork")  # so that the workers share the weights
    requests, replies = context.SimpleQueue(), context.SimpleQueue()
    workers = [context.Process(target=work, args=(fast, requests, replies)) for _ in range(WORKERS)]
    for worker in workers:
        worker.start()
    for length in range(1, 101):
        requests.put(torch.randint(VOCABULARY, (length,)).tolist())
    for _ in workers:
        requests.put(None)
    for worker in workers:
        worker.join()
        if worker.exitcode:
            sys.exit("a worker has failed")
        pid, count, stats = replies.get()
        print(f"worker {pid}: {count} requests, {stats.hits} hits, {stats.traces} traces, {stats.fallbacks} fallbacks")
    print(f"loaded and served in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        {"build": build, "serve": serve}[sys.argv[1]](sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as folder:
            build(path := os.path.join(folder, "classifier.sferic"))
            bare = os.environ | {"PATH": "", "SFERIC_CACHE_DIR": os.path.join(folder, "cache")}
            subprocess.run([sys.executable, __file__, "serve", path], env=bare, check=True)
