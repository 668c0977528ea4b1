"""Seeded random graphs of primitives, rich in what the fusion planner must get right, and their check.

Values are small whole numbers, so that every sum is exact and any difference from the reference is a fault.
"""

import math
import random

import torch

from sferic import pipeline
from sferic.ir.builder import Builder
from sferic.ir.operators import aten, prims
from sferic.ir.reference import evaluate
from sferic.ir.sizes import evaluate as size_at
from sferic.ir.sizes import symbol
from sferic.ir.types import TensorType
from sferic.options import Options

SIZES = (1, 2, 3, 4, 6, 6, 16, 20, 33)
DTYPES = (torch.float32,) * 5 + (torch.float64, torch.int64, torch.int32)
LARGEST = 40_000


class Program:
    def __init__(self, seed, length=14):
        self.random = random.Random(seed)
        self.dtype = self.random.choice(DTYPES)
        self.sizes = SIZES + (symbol("s0"), symbol("s1")) * 3 if seed % 3 == 0 else SIZES
        self.bounds = {}  # of the inputs that are indices
        with Builder(f"program_{seed}") as self.builder:
            for name in ("s0", "s1") * (seed % 3 == 0):
                self.builder.input(TensorType.dense(self.dtype, (symbol(name),)))
            self.values = [self.input([self.random.choice(self.sizes) for _ in range(self.random.randint(2, 3))])]
            moves = (self.combine, self.combine, self.centre, self.reduce, self.reshape, self.permute, self.costly)
            for _ in range(length):
                move = self.random.choice((*moves, self.slice, self.cat, self.take, self.select, self.opaque))
                value = move(self.random.choice(self.values[-3:] if self.random.random() < 0.7 else self.values))
                if size_at(value.tensor.numel, {"s0": 35, "s1": 35}) <= LARGEST:
                    self.values.append(value)
            outputs = [*self.values[-2:], *self.random.sample(self.values, min(2, len(self.values)))]
            self.graph = self.builder.finish([prims.copy(x, self.layout(x.shape).strides) for x in outputs])

    def layout(self, shape, dtype=None):
        order = self.random.sample(range(len(shape)), len(shape)) if self.random.random() < 0.25 else None
        return TensorType.dense(dtype or self.dtype, shape, order=order)

    def input(self, shape, dtype=None):
        return self.builder.input(self.layout(shape, dtype))

    def dim(self, x):
        return self.random.randrange(x.ndim)

    def partner(self, x):
        """An earlier value that broadcasts to `x`, or else a new input."""
        fits = [
            y
            for y in self.values
            if y.ndim <= x.ndim and all(b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
        ]
        if self.random.random() < 0.7:
            return self.random.choice(fits)
        return self.input([size if self.random.random() < 0.7 else 1 for size in x.shape])

    def combine(self, x):
        return self.random.choice((prims.add, prims.sub, prims.maximum))(x, self.partner(x))

    def costly(self, x):
        for _ in range(4):
            x = prims.minimum(prims.sub(3, x), 40)
        return x

    def select(self, x):
        dim = self.dim(x)
        shape = [size if axis == dim else 1 for axis, size in enumerate(x.shape)]
        positions = prims.reshape(prims.iota(x.shape[dim], torch.int64, x.device), shape)
        return prims.where(prims.lt(positions, prims.cast(self.partner(x), torch.int64)), x, 2)

    def reduce(self, x):
        dims = sorted(self.random.sample(range(x.ndim), self.random.randint(1, min(2, x.ndim))))
        reduction = self.random.choice((prims.sum, prims.sum, prims.amax, prims.amin))
        return reduction(prims.maximum(prims.minimum(x, 9), -9), dims)

    def centre(self, x):
        self.values.append(self.reduce(x))
        return prims.sub(x, self.values[-1])

    def reshape(self, x):
        factors = []
        for size in x.shape:
            splits = isinstance(size, int) and size % 2 == 0
            factors += [2, size // 2] if splits else [size]
        if self.random.random() < 0.3:
            self.random.shuffle(factors)
        cuts = sorted(self.random.choices(range(len(factors) + 1), k=self.random.randint(0, 3)))
        return prims.reshape(x, [math.prod(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)])

    def permute(self, x):
        if x.ndim < 4 and self.random.random() < 0.3:
            x = prims.broadcast(x, (self.random.choice((2, 3)), *x.shape))
        return prims.permute(x, self.random.sample(range(x.ndim), x.ndim))

    def slice(self, x):
        dim = self.dim(x)
        size = x.shape[dim]
        if not isinstance(size, int):
            return prims.slice(x, dim, size - 1, 1, 1)
        start, step = self.random.randrange(size), self.random.choice((1, 1, 2))
        return prims.slice(x, dim, start, self.random.randint(1, (size - start + step - 1) // step), step)

    def cat(self, x):
        dim = self.dim(x)
        other = self.input([self.random.choice(self.sizes) if at == dim else n for at, n in enumerate(x.shape)])
        return prims.cat(self.random.sample([x, prims.neg(x), other], self.random.randint(2, 3)), dim)

    def take(self, x):
        dim = self.dim(x)
        shape = [size if self.random.random() < 0.6 else 1 for size in x.shape]
        shape[dim] = self.random.choice((1, 1, 5, 17))
        index = self.input(shape, torch.int64)
        self.bounds[index] = x.shape[dim]
        return prims.take(x, dim, index)

    def opaque(self, x):
        """An op that no fuser takes."""
        return aten.sort(x, self.dim(x))[0] if x.tensor.is_contiguous and not x.tensor.symbols else x

    def draw(self):
        symbols = {name: self.random.choice((2, 5, 16, 35)) for name in ("s0", "s1")}
        tensors = []
        for value in self.graph.inputs:
            shape, strides = ([size_at(dim, symbols) for dim in dims] for dims in (value.shape, value.strides))
            low, high = (0, size_at(self.bounds[value], symbols)) if value in self.bounds else (-5, 6)
            tensors.append(
                torch.empty_strided(shape, strides, dtype=value.dtype).copy_(torch.randint(low, high, shape))
            )
        return tensors


def check_program(seed, executor="cpu"):
    program = Program(seed)
    built = pipeline.build(program.graph, Options.parse({"executors": [executor], "strict": True}))
    for _ in range(2):
        inputs = program.draw()
        want = evaluate(program.graph, *inputs)
        torch.testing.assert_close(built.run(*inputs), want, rtol=0, atol=0, msg=lambda text: f"seed {seed}: {text}")
    return built
