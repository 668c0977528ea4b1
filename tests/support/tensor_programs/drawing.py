"""Draw a random program. Each statement is tried on real tensors before it is kept."""

import math
import warnings

import attrs
import torch

from tests.support.tensor_programs import statements as s
from tests.support.tensor_programs.program import DATA, Input, Program, caller_scope, new_scope

SHAPES = ("nm", "nm", "nm", "nn", "mn", "m", "m", "n1", "2m", "1m", "knm", "")
LAYOUTS = ("plain", "plain", "plain", "reversed", "gapped")
# How an input that shares memory with the first one is cut from it.
SHARES = ("{a}", "{a}[1:]", "{a}[:-1]", "{a}[0]", "{a}.transpose(0, -1)", "{a}[..., ::2]", "{a}.detach()")
SIZES = (2, 3, 4, 5, 6)
ALL_WRITES = s.WRITES + s.JUMPING_WRITES + s.CURVED_WRITES
ERRORS = (RuntimeError, IndexError, ValueError, TypeError, UserWarning)


def _writes(random, gradients=0.4):
    """Views, writes, broadcasts and reductions of inputs that may share memory."""
    program = _signature(random, gradients)
    return _with_body(random, program, random.randint(1, 12), _tables(program))


def _backwards(random):
    """Writes of every sort between forward and backward, several backwards, and second derivatives."""
    program = attrs.evolve(_signature(random, gradients=1), share=None)
    layers = s.LAYERS + s.CURVED_LAYERS * program.rounds
    program = _with_body(random, program, random.randint(2, 7), (*_tables(program), *[layers] * 4), repeats=0.2)
    for table in [s.DISTURBANCES] * random.randint(0, 2) + [s.BACKWARDS]:
        program = _with_sequel(random, program, table)
    for _ in range(random.randint(0, 3)):
        program = _with_sequel(random, program, random.choice((s.DISTURBANCES, s.BACKWARDS, s.BACKWARDS)))
    return program


def _steps(random):
    """Derivatives, backwards and updates inside the function, after which its caller may go backward too."""
    program = _signature(random, gradients=1)
    plain = [attrs.evolve(each, layout="plain", gradient="leaf") for each in program.inputs]
    inputs = tuple(
        old if old.gradient == "none" or random.random() < 0.05 else new
        for old, new in zip(program.inputs, plain, strict=True)
    )
    program = attrs.evolve(program, inputs=inputs, share=None)
    forward = (*_tables(program), *[s.LAYERS + s.CURVED_LAYERS * program.rounds] * 2)
    stages = []
    for _ in range(random.randint(1, 3)):
        stages += [random.choice(forward) for _ in range(random.randint(1, 4))]
        stages += random.choice(([s.DERIVATIVES], [s.DERIVATIVES] * 2, [s.INNER_BACKWARDS, s.UPDATES, s.UPDATES]))
    program = _with_stages(random, program, stages + [s.INNER_BACKWARDS, s.UPDATES] * random.randint(0, 1))
    for table in random.choice(((), (s.BACKWARDS,), (s.DISTURBANCES, s.BACKWARDS))):
        program = _with_sequel(random, program, table)
    return program


def _filters(random):
    """Ops whose sizes depend on the data, custom ones too, between writes."""
    program = attrs.evolve(_signature(random, gradients=0.3), rounds=False)
    return _with_body(random, program, random.randint(2, 6), (*_tables(program), s.WRITES, s.FILTERS, s.FILTERS))


def _symbols(random):
    """Sizes and numbers that become symbols, and then cross 0, 1, a full width or a dtype's range."""
    program = attrs.evolve(_signature(random, gradients=0.2), share=None, rounds=False)
    sizes = {axis: random.choice((4, 5, 6)) for axis in "knm"}
    settings = [sizes | {"count": 2, "bound": 3, "scale": 0.5}, sizes | {"count": 3, "bound": 5, "scale": 1.5}]
    if random.random() < 0.3:
        settings[1] |= {axis: size + 1 for axis, size in sizes.items()}
    for _ in range(3):
        edge = {
            "count": random.choice((0, 1, -1, settings[1]["m"], settings[1]["m"], settings[1]["n"], 9)),
            "bound": random.choice((0, -1, 200, 70_000, 2**31 + 5, -(2**31) - 5)),
            "scale": random.choice((0.0, -0.0, -0.0, 1.0, 131072.0, math.inf)),
        }
        if random.random() < 0.15:
            edge[random.choice("nm")] = random.choice((0, 1))
        settings.append(settings[1] | edge)
    program = attrs.evolve(program, settings=tuple(settings), parameters=("count", "bound", "scale"))
    return _with_body(random, program, random.randint(1, 4), (s.VIEWS, s.SYMBOLIC, s.SYMBOLIC, s.WRITES))


def _errors(random):
    """Ops that raise on a later call's data, whether or not their results are used."""
    program = attrs.evolve(_signature(random, gradients=0.2), rounds=False)
    labels = [0, 1], [1, 0], [1, random.choice((50, 1000))], [1, 1]
    settings = tuple(program.settings[0] | {"labels": each} for each in labels)
    program = attrs.evolve(program, settings=settings, parameters=("labels",))
    return _with_body(random, program, random.randint(1, 5), (*_tables(program), s.FALLIBLE, s.FALLIBLE))


def _extremes(random):
    """Statistics, norms, convolution and activations of flat, offset, huge, tiny and non-finite data."""
    data = random.choice([name for name in DATA if name != "quarters"])
    entry = Input("nm", torch.float32, random.choice(LAYOUTS), random.choice(("none", "leaf")), data)
    setting = {"n": random.choice((3, 8, 16)), "m": random.choice((7, 16, 37, 100))}
    program = Program((entry,), None, (setting,), rounds=True)
    return _with_body(random, program, 1, (s.STATISTICS,))


FAMILIES = {draw.__name__[1:]: draw for draw in (_writes, _backwards, _steps, _filters, _symbols, _errors, _extremes)}


def draw_program(random, family="writes", **options):
    """A program that runs in eager on its first call."""
    with warnings.catch_warnings(action="error"):
        return FAMILIES[family](random, **options)


def _signature(random, gradients):
    """A program with no statement yet. `gradients` is the chance that some inputs need them."""
    modes = ("none", "leaf", "leaf", "inner") if random.random() < gradients else ("none",)
    inputs = tuple(
        Input(
            random.choice(SHAPES[:-1] if number == 0 else SHAPES),
            random.choice((torch.float32, torch.float32, torch.float32, torch.float64)),
            random.choice(LAYOUTS),
            random.choice(modes[-3:] if number == 0 else modes),
        )
        for number in range(random.randint(1, 3))
    )
    share = random.choice(SHARES) if random.random() < 0.2 else None
    settings = [{axis: random.choice(SIZES) for axis in "knm"}]
    if random.random() < 0.2:
        settings[0][random.choice("nm")] = random.choice((16, 19, 37))  # one vector register or more
    if random.random() < 0.3:
        settings += [{axis: random.choice((1, *SIZES, 19)) for axis in "knm"} for _ in range(2)]
    return Program(inputs, share, tuple(settings), rounds=random.random() < 0.5)


def _tables(program):
    pure, writing = (s.CURVES, s.CURVED_WRITES) if program.rounds else (s.JUMPS, s.JUMPING_WRITES)
    return s.VIEWS, s.COMPUTATIONS + pure, s.WRITES + writing


def _with_body(random, program, length, tables, repeats=0.0):
    return _with_stages(random, program, (random.choice(tables) for _ in range(length)), repeats)


def _with_stages(random, program, tables, repeats=0.0):
    """A statement from each table. `repeats` is the chance that one computes what an earlier one did."""
    names, lines, expressions = program.names, [], []
    has_gradients = any(entry.gradient != "none" for entry in program.inputs)
    scope = _run(program, lines)
    for table in tables:
        name = f"t{len(names)}"
        for _ in range(4):
            template = random.choice(table)
            line = expression = _fill(random, template, names, scope)
            if template not in ALL_WRITES + s.INNER_BACKWARDS + s.UPDATES:
                if expressions and random.random() < repeats:
                    expression = random.choice(expressions)
                line = f"{name} = {expression}"
            if has_gradients and table not in (s.VIEWS, s.UPDATES) and not program.is_extreme and random.random() < 0.1:
                line = f"with torch.no_grad(): {line}"
            if _is_sound(line, scope, names, program.is_extreme):
                lines.append(line)
                if name in scope:
                    names.append(name)
                    expressions.append(expression)
                break
            scope = _run(program, lines)
    results = [names[-1], *(random.choice(names) for _ in range(random.randint(0, 3)))]
    if "labels" in program.parameters and random.random() < 0.5:
        results = [f"{names[0]} + 1"]
    return attrs.evolve(program, lines=(*lines, f"return {', '.join(results)},"))


def _with_sequel(random, program, table):
    """The program with one more step for its caller, if eager allows one."""
    for _ in range(4):
        leaves, arguments = program.arguments(program.settings[0], 0)
        try:
            scope = caller_scope(leaves, arguments, program.function()(*arguments))
        except ERRORS:
            break
        held = {
            kind: [f"{kind}[{at}]" for at in range(len(scope[kind]))] for kind in ("leaves", "arguments", "results")
        }
        t, x = random.choice(random.choice(list(held.values()))), random.choice(held["leaves"])
        r, other = random.choices(held["results"], k=2)
        sequel = (*program.sequel, random.choice(table).format(t=t, x=x, r=r, s=other))
        try:
            exec("\n".join(sequel), scope)
        except (*ERRORS, AttributeError):
            continue
        return attrs.evolve(program, sequel=sequel)
    return program


def _run(program, lines):
    setting = program.settings[0]
    values = (*program.arguments(setting, 0)[1], *program.parameter_values(setting))
    scope = new_scope(**dict(zip((*program.names, *program.parameters), values, strict=True)))
    for line in lines:
        _is_sound(line, scope, ())  # looking at a view changes which writes autograd allows, so look as before
    return scope


def _fill(random, template, names, scope):
    a = random.choice(names[-3:] if random.random() < 0.5 else names)
    target, axes = scope[a], max(scope[a].ndim, 1)
    fitting = [name for name in names if _broadcasts_to(scope[name].shape, target.shape)]
    b, c = (random.choice(fitting if random.random() < 0.7 else names) for _ in range(2))
    if template in ALL_WRITES:
        # Eager leaves the result open when an operand partly overlaps what is written, so such operands are copied.
        b, c = (
            f"{name}.clone()" if _shares_memory(scope[name], target) and "{a}, {b}]" not in template else name
            for name in (b, c)
        )
    d, e = random.randrange(axes), random.randrange(axes)
    tracked = [name for name in names if scope[name].requires_grad] or names
    x = "{x}" in template and random.choice(tracked[:3] if random.random() < 0.5 else tracked)
    return template.format(a=a, b=b, c=c, d=d, e=e, x=x, i=random.randint(0, 1), k=random.choice((2, -1, 0.5, 3)))


def _broadcasts_to(shape, target):
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1], strict=False))


def _shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _is_sound(line, scope, names, is_extreme=False):
    """Run the line. It must not raise, warn, resize a tensor, or make numbers so large that rounding hides faults."""
    shapes = [scope[name].shape for name in names]
    try:
        exec(line, scope)
        tensors = [value for value in scope.values() if isinstance(value, torch.Tensor)]
        # Using a view is what makes torch refuse one whose base was written to in a way it can't track.
        is_tame = all(t.numel() == 0 or (t.numel() < 2000 and (t * 1).abs().max() < 200) for t in tensors)
    except (*ERRORS, AttributeError):
        return False
    return (is_tame or is_extreme) and shapes == [scope[name].shape for name in names]
