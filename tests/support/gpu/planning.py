"""Collecting the sources that a GPU executor would launch, at sizes too large to run here."""

import torch

import sferic
from sferic.options import Options
from sferic.pipeline import build
from tests.support.gpu import OnHost
from tests.support.recording import trace


def planner(kind, device_type="cpu"):
    """An executor of this kind that builds nothing, and only notes what it is asked to launch."""

    class Planner(OnHost, kind):
        def compile(self, source, capability):
            self.built.append(source)

        def load(self, source, binary, device):
            return lambda grid, values: self.launched.append(source)

    Planner.device_type, Planner.built = device_type, []
    return Planner()


def sources_of(executor, function, *inputs):
    """What runs forward and backward, given tensors on the meta device."""
    build(trace(function, *inputs), Options.parse({"executors": [executor], "strict": True}))
    return sorted(executor.built, key=lambda source: source.text)


def sources_of_model(executor, model, inputs):
    """What is built for a model's inference, and for the forward and backward of its training."""
    compiled = sferic.compile(model, executors=[executor], strict=True)
    for training in (False, True):
        with torch.set_grad_enabled(training):
            compiled.train(training)(**inputs)
    assert "finish.backward" in sferic.graphs(compiled)
    return executor.built


def blank(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)
