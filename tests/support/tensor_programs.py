"""Draw random tensor programs: views, writes, broadcasts and reductions, as Python source with its inputs."""

import warnings

import attrs
import torch

# In each template `a`, `b` and `c` are earlier tensors, `d` and `e` are axes of `a`, and `i` is a small index.
VIEWS = (
    "{a}[{i}]", "{a}[{i}:]", "{a}[:-1]", "{a}[::2]", "{a}[..., {i}]", "{a}[..., 1:]", "{a}[:, ::2]", "{a}[None]",
    "{a}.transpose({d}, {e})", "{a}.t()", "{a}.movedim({d}, {e})", "{a}.unsqueeze({d})", "{a}.squeeze({d})",
    "{a}.view(-1)", "{a}.view(2, -1)", "{a}.reshape(-1)", "{a}.flatten({d})", "{a}.view_as({b})", "{a}.contiguous()",
    "{a}.expand(2, *{a}.shape)", "{a}.expand_as({b})", "{a}.narrow({d}, {i}, 1)", "{a}.select({d}, -1)",
    "{a}.chunk(2, {d})[-1]", "{a}.split(2, {d})[0]", "{a}.unbind({d})[{i}]", "{a}.diagonal()", "{a}.unfold({d}, 2, 2)",
    "{a}.detach()", "{a}.to({b}.dtype)",
)  # fmt: skip
COMPUTATIONS = (
    "{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {k}", "{a} + {k}", "-{a}", "{a}.clone()", "{a} * 1", "{a} / 2",
    "{a}.sum({d})", "{a}.sum({d}, keepdim=True)", "{a}.sum()", "{a}.cumsum({d})", "{a}.flip({d})", "{a} @ {b}",
    "torch.cat([{a}, {b}], {d})", "torch.stack([{a}, {b}], {d})", "{a}.double()", "{a}.float()", "{a} * {a}.shape[{d}]",
    "torch.zeros_like({a})", "torch.ones({a}.shape)", "torch.arange({a}.shape[-1]) * 0.5", "torch.tensor([1.0, -2.0])",
    "{a}.index_select({d}, torch.tensor([1, 0, 1]))", "torch.nn.functional.pad({a}, (1, 0))",
)  # fmt: skip
WRITES = (
    "{a}.add_({b})", "{a}.sub_({b}, alpha=2)", "{a}.mul_({b})", "{a}.mul_({k})", "{a}.add_({k})", "{a}.neg_()",
    "{a}.copy_({b})", "{a}.zero_()", "{a}.fill_({k})", "{a}[{i}] = {b}", "{a}[..., {i}] = {k}", "{a}[{i}:] += {b}",
    "{a}[..., ::2] *= {k}", "{a}.addcmul_({b}, {c})", "torch.add({b}, {c}, out={a})", "torch.sum({b}, 0, out={a})",
    "{a}[torch.tensor([1, 0])] = {b}", "{a}.index_add_({d}, torch.tensor([0, 0]), {b})", "{a}.cumsum_({d})",
    "{a}.index_copy_({d}, torch.tensor([1]), {b})", "{a}.index_fill_({d}, torch.tensor([0]), {k})", "{a}.tril_()",
    "torch._foreach_add_([{a}, {b}], {k})", "torch._foreach_mul_([{a}], [{b}])", "{a}.random_(0, 3)",
    "{a}.bernoulli_(0.5)",
)  # fmt: skip
# Rounding may flip a comparison, so a program has either the jumps or the curves.
JUMPS = (
    "{a}.relu()", "{a}.abs()", "{a}.amax({d})", "{a}.amin({d}, keepdim=True)", "torch.maximum({a}, {b})",
    "torch.where({a} > {b}, {a}, {c})", "({a} > 0).float()", "{a}.long()", "{a}.clamp(-1, 1)",
    "{a} + 1 if {b}.sum() > 0 else {a} * 2", "torch.nn.functional.dropout({a}, 0.5)",
)  # fmt: skip
JUMPING_WRITES = ("{a}.relu_()", "{a}.clamp_(-1, 1)", "{a}.masked_fill_({b} > 0, {k})", "{a}[{a} > 1] = {k}")
CURVES = (
    "{a}.tanh()", "{a}.sin()", "{a}.sigmoid()", "{a}.softmax({d})", "{a}.mean({d}, keepdim=True)", "{a}.logsumexp({d})",
    "({a} * {a} + 1).rsqrt()", "torch.nn.functional.gelu({a})", "torch.rand_like({a})",
)  # fmt: skip
CURVED_WRITES = ("{a}.tanh_()", "{a}.lerp_({b}, 0.25)", "{a}.div_({b} * {b} + 1)", "{a}.normal_()")

SHAPES = ("nm", "nm", "nm", "nn", "mn", "m", "m", "n1", "2m", "1m", "knm", "")
LAYOUTS = ("plain", "plain", "plain", "reversed", "gapped")
# How an input that shares memory with the first one is cut from it.
SHARES = ("{a}", "{a}[1:]", "{a}[:-1]", "{a}[0]", "{a}.transpose(0, -1)", "{a}[..., ::2]", "{a}.detach()")


@attrs.frozen
class Input:
    shape: str
    dtype: torch.dtype
    layout: str
    gradient: str  # "none", "leaf", or "inner" for a tensor that needs gradients and may be written to

    def make(self, sizes, generator):
        """The leaf that owns the numbers, and the tensor to pass."""
        shape = [sizes[axis] if axis.isalpha() else int(axis) for axis in self.shape]
        layout = self.layout if shape else "plain"
        stored = {"plain": shape, "reversed": shape[::-1], "gapped": [*shape, 2]}[layout]
        leaf = (torch.randint(-8, 9, stored, generator=generator) / 4).to(self.dtype)
        leaf.requires_grad_(self.gradient != "none")
        tensor = leaf.clone() if self.gradient == "inner" else leaf
        if layout == "reversed":
            tensor = tensor.permute(*reversed(range(len(shape))))
        return leaf, tensor[..., 1] if layout == "gapped" else tensor


@attrs.frozen(repr=False)
class Program:
    inputs: tuple[Input, ...]
    share: str | None  # if set, one more input, which shares memory with the first
    lines: tuple[str, ...]
    sizes: tuple[dict[str, int], ...]  # the sizes of successive calls

    @property
    def names(self):
        return [f"x{number}" for number in range(len(self.inputs) + bool(self.share))]

    @property
    def source(self):
        return "\n    ".join((f"def program({', '.join(self.names)}):", *self.lines))

    def function(self):
        scope = {"torch": torch}
        exec(compile(self.source, "<random program>", "exec"), scope)
        return scope["program"]

    def arguments(self, sizes, seed, shared=True):
        """Fresh leaves and arguments. With `shared` off, the last input is cut from a twin of the first."""
        generator = torch.Generator().manual_seed(seed)
        made = [entry.make(sizes, generator) for entry in self.inputs]
        if self.share:
            leaf, whole = made[0] if shared else self.inputs[0].make(sizes, generator)
            made.append((leaf, eval(self.share.format(a="whole"), {"whole": whole})))
        return [leaf for leaf, _ in made], [tensor for _, tensor in made]

    def __repr__(self):
        inputs = "".join(f"# {name}: {entry}\n" for name, entry in zip(self.names, self.inputs, strict=False))
        return f"\n{inputs}# shared: {self.share}; sizes: {self.sizes}\n{self.source}\n"


def draw_program(random, *, gradients=True, longest=12):
    """A program that runs in eager at its first sizes. Each statement is tried on real tensors before it is kept."""
    modes = ("none", "leaf", "inner") if gradients and random.random() < 0.4 else ("none",)
    inputs = tuple(
        Input(
            random.choice(SHAPES[:-1] if number == 0 else SHAPES),
            random.choice((torch.float32, torch.float32, torch.float32, torch.float64)),
            random.choice(LAYOUTS),
            random.choice(modes),
        )
        for number in range(random.randint(1, 3))
    )
    share = random.choice(SHARES) if random.random() < 0.2 else None
    choices = (2, 3, 4, 5, 6)
    sizes = [{axis: random.choice(choices) for axis in "knm"}]
    if random.random() < 0.2:
        sizes[0][random.choice("nm")] = random.choice((16, 19, 37))  # one vector register or more
    if random.random() < 0.3:
        sizes += [{axis: random.choice((1, *choices, 19)) for axis in "knm"} for _ in range(2)]
    program = Program(inputs, share, (), tuple(sizes))

    pure, writing = (JUMPS, JUMPING_WRITES) if random.random() < 0.5 else (CURVES, CURVED_WRITES)
    tables = (VIEWS, COMPUTATIONS + pure, WRITES + writing)
    names, lines = program.names, []
    scope = _run(program, lines)
    for _ in range(random.randint(1, longest)):
        table, name = random.choice(tables), f"t{len(names)}"
        for _ in range(4):
            line = _fill(random, random.choice(table), names, scope)
            if table is not tables[2]:
                line = f"{name} = {line}"
            if len(modes) > 1 and table is not VIEWS and random.random() < 0.15:
                line = f"with torch.no_grad(): {line}"
            if _is_sound(line, scope, names):
                lines.append(line)
                names += [name] * (name in scope)
                break
            scope = _run(program, lines)
    results = [names[-1], *(random.choice(names) for _ in range(random.randint(0, 3)))]
    return attrs.evolve(program, lines=(*lines, f"return {', '.join(results)},"))


def _run(program, lines):
    scope = {"torch": torch, **dict(zip(program.names, program.arguments(program.sizes[0], 0)[1], strict=True))}
    for line in lines:
        _is_sound(line, scope, ())  # looking at a view changes which writes autograd allows, so look as before
    return scope


def _fill(random, template, names, scope):
    a = random.choice(names[-3:] if random.random() < 0.5 else names)
    target, axes = scope[a], max(scope[a].ndim, 1)
    fitting = [name for name in names if _broadcasts_to(scope[name].shape, target.shape)]
    b, c = (random.choice(fitting if random.random() < 0.7 else names) for _ in range(2))
    if template in WRITES + JUMPING_WRITES + CURVED_WRITES:
        # Eager leaves the result open when an operand partly overlaps what is written, so such operands are copied.
        b, c = (
            f"{name}.clone()" if _shares_memory(scope[name], target) and "{a}, {b}]" not in template else name
            for name in (b, c)
        )
    d, e = random.randrange(axes), random.randrange(axes)
    return template.format(a=a, b=b, c=c, d=d, e=e, i=random.randint(0, 1), k=random.choice((2, -1, 0.5, 3)))


def _broadcasts_to(shape, target):
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1], strict=False))


def _shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _is_sound(line, scope, names):
    """Run the line. It must not raise, warn, resize a tensor, or make numbers so large that rounding hides faults."""
    shapes = [scope[name].shape for name in names]
    try:
        with warnings.catch_warnings(action="error"):
            exec(line, scope)
        tensors = [value for value in scope.values() if isinstance(value, torch.Tensor)]
        # Using a view is what makes torch refuse one whose base was written to in a way it can't track.
        is_tame = all(t.numel() == 0 or (t.numel() < 2000 and (t * 1).abs().max() < 200) for t in tensors)
    except (RuntimeError, IndexError, ValueError, TypeError, UserWarning):
        return False
    return is_tame and shapes == [scope[name].shape for name in names]
