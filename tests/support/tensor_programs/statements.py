"""The statements from which random programs are drawn.

In each template `a`, `b` and `c` are earlier tensors, `d` and `e` axes of `a`, `i` a small index, and `k` a number.
"""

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

# Ops that save their input, their output or nothing, and gradients that are absent or aren't derivatives.
LAYERS = (
    "{a}.clone()", "{a} * {b}", "{a} * {a}", "{a} * {k} * {b}", "({a} * {k}) @ {b}", "F.linear({a}, {b})",
    "{a}.clone() * {b}", "{a}.detach() * {b}", "gate({a}, {b} * 2)", "gate({a}, {b} * {b})",
    "Skewed.apply({a}, {b} * 2)", "hooked({a} * {k})", "hooked({a} * {b})",
    "checkpoint(lambda t: t * t * {k}, {a}, use_reentrant=False)", "{a}.prod({d})", "{a}.square().sum()",
)  # fmt: skip
CURVED_LAYERS = (
    "{a}.tanh()", "{a}.sin() * {b}", "({a} / 8).exp()", "{a}.log_softmax({d})", "F.silu({a})",
    "torch.atan2({a}, {b} * {b} + 1)", "F.layer_norm({a}, {a}.shape[-1:], eps=0.5)",
    "F.scaled_dot_product_attention(*[{a}[None, None]] * 3)[0, 0]",
)  # fmt: skip
# What a caller does after the call. `t` is any tensor that it holds, `x` a leaf, and `r` and `s` are results.
DISTURBANCES = (
    "with torch.no_grad(): {t}.mul_(2)", "{t}.detach().add_(1)", "{t}.data.mul_(2)", "{t}.data.add_(1)",
    "{t}.data = {t}.data * 2", "{t}.detach().numpy()[...] += 1", "fused_step({x})", "{x}.data = {x}.data + 1",
    "{x}.requires_grad_(not {x}.requires_grad)", "{r}.retain_grad()",
    "{r}.grad_fn, {r}.register_hook(double)",  # torch crashes on a hook for a view whose `grad_fn` is out of date
)  # fmt: skip
BACKWARDS = (
    "loss({r}).backward()", "loss({r}, {s}).backward(retain_graph=True)", "loss({r}).backward(inputs=[{x}])",
    "seen += grad(loss({r}), leaves)", "seen += grad(loss({r}, {s}), [{x}], retain_graph=True)",
    "seen += grad(loss({r}), [{s}], retain_graph=True)", "seen += batched_grad({r}, leaves)",
    "seen += second_grad(loss({r}, {s}), leaves, leaves)", "seen += second_grad(loss({r}), [{s}], leaves)",
    "seen += second_grad(loss({r}), [{x}], [{s}, {x}])",
)  # fmt: skip

# Differentiation inside the function. `x` is an earlier tensor that requires grad.
DERIVATIVES = (
    *["slope({a}, {x}, create_graph=True)"] * 3, "slope({a} * {a}, {x}, create_graph=True)",
    "slope({a}, {x}, retain_graph=True)", "slope({a}, {x})", "slope({a} * {b}, {x}, create_graph=True)",
    "torch.autograd.grad({a}, {x}, {b}.expand_as({a}), create_graph=True)[0].clone()",
    "slope(slope({a} * {a}, {x}, create_graph=True), {x}, create_graph=True)",
    "{a}.detach().requires_grad_()", "{a}.detach().clone().requires_grad_()", "{x}.grad * 1", "retained({a} * {x})",
)  # fmt: skip
INNER_BACKWARDS = (
    "total({a}).backward()", "total({a} * {x}).backward()", "total({a}).backward(retain_graph=True)",
    "total({a}).backward(inputs=[{x}], retain_graph=True)", "{a}.backward({b}.detach().expand_as({a}), True)",
    "torch.autograd.backward([total({a}), total({x} * {b})], retain_graph=True)",
)  # fmt: skip
UPDATES = (
    "with torch.no_grad(): {x}.sub_({x}.grad, alpha=0.5)", "{x}.data.sub_({x}.grad / 4)", "{x}.grad = None",
    "{x}.grad.zero_()", "{x}.grad.clamp_(-1, 1)", "{x}.grad = {x}.grad * 2",
)  # fmt: skip

# The sizes of these results depend on the data.
FILTERS = (
    "positives({a})", "positives({a}) * 2 + 1", "positives_with_fake({a}) * {k}", "take_positives({a}) * 2 + 1",
    "tracked_positives({a}) * 2 + 1", "{a}[{a} > 0] * {k}", "{a}.nonzero() * {k}", "{a}.detach().unique() + {k}",
    "{a}.flatten()[positive_places({a})]", "{a}.masked_select({b} > 0).sum()",
)  # fmt: skip

# `count`, `bound` and `scale` are arguments that change between calls.
SYMBOLIC = (
    "{a}[..., :count]", "{a}[..., :count].reshape(-1)", "{a}[..., :count].contiguous()", "{a}[count:] * {k}",
    "{a}[..., :count].flatten()", "{a}[..., ::count]", "{a}[count]", "{a}.narrow({d}, 0, count)",
    "{a}.roll(count, {d})", "F.pad({a}, (count, 1))", "F.pad({a}[None], (count, 0), 'replicate')[0]", "{a}.tril(count)",
    "{a}.repeat(count, 1)", "{a}[None].expand(count, *{a}.shape).reshape(-1)", "{a}.split(count, {d})[0]",
    "{a}.topk(count, {d})[0]", "{a} * count", "{a}.long() // count", "{a}.long() % count", "{a}.long() ** count",
    "torch.arange(count) * {k}",
    "F.conv2d({a}.float().expand(1, 4, -1, -1), torch.ones(4, 4, 1, 1), padding=count)[0, 0]",
    "F.max_pool2d({a}[None], 2, count)[0]", "{a}.int().clamp(max=bound)", "{a}.to(torch.int8) + bound",
    "{a}.to(torch.int8) < bound", "torch.full_like({a}, bound, dtype=torch.int16)",
    "{a}.int().masked_fill({a} > 0, bound)", "torch.where({a} > 0, {a}.to(torch.int8), bound)",
    "{a}.half().clamp(min=bound)", "{a} * scale", "{a} + scale", "{a}.copysign(torch.full_like({a}, scale))",
    "{a}.copysign(({a}.abs() + 1) * scale)", "{a}.add({b}, alpha=scale)", "{a}.copysign(torch.tensor(scale))",
    "{a}.half().masked_fill({a} > 0, scale)",
)  # fmt: skip

# `labels` is a tensor of indices, which some calls push out of range.
FALLIBLE = (
    "{a}[labels]", "{a}.index_select({d}, labels)", "F.embedding(labels, {a})", "{a}.flatten().gather(0, labels)",
    "torch.ones(3)[labels]", "torch.zeros_like({a})[labels]", "{a}[:1].expand(3, *{a}.shape[1:])[labels]",
    "{a}[labels][:1]", "{a}[labels][:0]", "{a}[labels] * 0", "torch.zeros_like({a}[labels])", "F.one_hot(labels, 3)",
    "torch.zeros_like({a}).index_fill({d}, labels, 1)", "F.nll_loss({a}[:2], labels, reduction='sum')",
    "labels // (labels < 5)", "labels % (labels < 5)", "torch.linalg.cholesky(torch.eye(2) * (labels < 5))",
)  # fmt: skip

# These read flat, offset or extreme data. Nothing reads their results, whose errors a next step could magnify.
STATISTICS = (
    "{a}.std({d})", "{a}.var({d})", "{a}.std()", "{a}.var({d}, correction=0, keepdim=True)",
    "torch.std_mean({a}, {d})[0]", "{a}.mean({d})", "{a}.norm(dim={d})", "{a}.softmax({d})", "{a}.log_softmax({d})",
    "{a}.logsumexp({d})", "{a}.amax({d})", "F.layer_norm({a}, {a}.shape[-1:])", "F.rms_norm({a}, {a}.shape[-1:])",
    "F.group_norm({a}[None], 1)", "F.instance_norm({a}[None])", "F.batch_norm({a}, None, None, training=True)",
    "F.normalize({a}, dim={d})",
    "F.conv2d({a}.expand(1, 32, -1, -1).contiguous(), {a}.new_ones(32, 32, 3, 3), padding=1)[0, 0]",
    "F.leaky_relu({a})", "F.softplus({a})", "F.silu({a})", "{a}.relu()", "{a}.sigmoid()", "{a}.tanh()", "{a}.abs()",
    # Eager's gradient at NaN is another in the scalar loop that follows its last vector, so padding fills that.
    *(f"F.{name}(F.pad({{a}}.flatten(), (0, 64)))" for name in ("elu", "selu", "hardtanh", "hardswish")),
)  # fmt: skip
