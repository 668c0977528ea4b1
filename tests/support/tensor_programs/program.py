"""A random program, and the arguments of its calls."""

import math

import attrs
import torch

from tests.support.tensor_programs import library


def _quarters(shape, generator):
    """Sums and products of a few of these are exact in any order."""
    return torch.randint(-8, 9, shape, generator=generator) / 4


def _noise(shape, generator):
    return torch.randn(shape, generator=generator)


def _choice(values, shape, generator):
    return torch.tensor(values)[torch.randint(len(values), shape, generator=generator)]


def _sprinkled(values, share):
    def make(shape, generator):
        chosen = torch.rand(shape, generator=generator) < share
        return torch.where(chosen, _choice(values, shape, generator), _quarters(shape, generator))

    return make


DATA = {
    "quarters": _quarters,
    "flat": lambda shape, generator: _choice([0.1, -9999.9, 1.7e9, 1e-3], (), generator).expand(shape).clone(),
    "offset": lambda shape, generator: _noise(shape, generator) * 30 + 1.7e7,
    "huge": lambda shape, generator: _noise(shape, generator) * 1e20,
    "tiny": lambda shape, generator: _noise(shape, generator) * 1e-25,
    "outliers": _sprinkled([-1e9], 0.02),
    "special": _sprinkled([math.nan, math.inf, -math.inf, -0.0], 0.03),
}


@attrs.frozen
class Input:
    shape: str
    dtype: torch.dtype
    layout: str
    gradient: str  # "none", "leaf", or "inner" for a tensor that needs gradients and may be written to
    data: str = "quarters"

    def make(self, setting, generator, nudge=0):
        """The leaf that owns the numbers, and the tensor to pass. A nudge scales them by so many float32 roundings."""
        shape = [setting[axis] if axis.isalpha() else int(axis) for axis in self.shape]
        layout = self.layout if shape else "plain"
        stored = {"plain": shape, "reversed": shape[::-1], "gapped": [*shape, 2]}[layout]
        leaf = DATA[self.data](stored, generator).to(self.dtype) * (1 + nudge * 2**-23)
        leaf.requires_grad_(self.gradient != "none")
        tensor = leaf.clone() if self.gradient == "inner" else leaf
        if layout == "reversed":
            tensor = tensor.permute(*reversed(range(len(shape))))
        return leaf, tensor[..., 1] if layout == "gapped" else tensor


@attrs.frozen(repr=False)
class Program:
    inputs: tuple[Input, ...]
    share: str | None  # if set, one more input, which shares memory with the first
    settings: tuple[dict, ...]  # for successive calls: the size of each axis, and the value of each parameter
    parameters: tuple[str, ...] = ()  # the arguments that follow the tensors
    lines: tuple[str, ...] = ()
    sequel: tuple[str, ...] = ()  # what the caller does with the results
    rounds: bool = False  # whether it has a function that is inexact on any data

    @property
    def names(self):
        return [f"x{number}" for number in range(len(self.inputs) + bool(self.share))]

    @property
    def is_extreme(self):
        return any(entry.data != "quarters" for entry in self.inputs)

    @property
    def source(self):
        return "\n    ".join((f"def program({', '.join((*self.names, *self.parameters))}):", *self.lines))

    def in_float64(self):
        return attrs.evolve(self, inputs=tuple(attrs.evolve(entry, dtype=torch.float64) for entry in self.inputs))

    def function(self):
        scope = new_scope()
        exec(compile(self.source, "<random program>", "exec"), scope)
        return scope["program"]

    def arguments(self, setting, seed, shared=True, nudge=0):
        """Fresh leaves and tensor arguments. With `shared` off, the last input is cut from a twin of the first."""
        generator = torch.Generator().manual_seed(seed)
        made = [entry.make(setting, generator, nudge) for entry in self.inputs]
        if self.share:
            leaf, whole = made[0] if shared else self.inputs[0].make(setting, generator, nudge)
            made.append((leaf, eval(self.share.format(a="whole"), {"whole": whole})))
        return [leaf for leaf, _ in made], [tensor for _, tensor in made]

    def parameter_values(self, setting):
        return [
            torch.tensor(value) if isinstance(value, list) else value for value in map(setting.get, self.parameters)
        ]

    def __repr__(self):
        inputs = "".join(f"# {name}: {entry}\n" for name, entry in zip(self.names, self.inputs, strict=False))
        return "\n".join(
            (f"\n{inputs}# shared: {self.share}; settings: {self.settings}", self.source, *self.sequel, "")
        )


def new_scope(**names):
    return {name: getattr(library, name) for name in library.__all__} | names


def caller_scope(leaves, arguments, results):
    """What a program's sequel can name. It adds the gradients that it takes to `seen`."""
    return new_scope(leaves=list(dict.fromkeys(leaves)), arguments=arguments, results=results, seen=[])
