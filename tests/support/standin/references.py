"""The numbers of the ops that have no CPU kernel, or whose CUDA kernel means something else.

A reference takes the op's arguments, as CPU tensors over the device's memory. It gives a value for each tensor that
the op returns, or None to leave one as it is. operators.cpp finds it under the op's name in the namespace `standin`.
"""

import functools
import math
import warnings

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)
# Their host code reads what their own kernels write, so they run on the CPU altogether.
READING = (
    "equal",
    "mode",
    "nonzero",
    "_unique",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "unique_dim_consecutive",
)

_references = {}
_libraries = []


def register():
    ours, torchs = torch.library.Library("standin", "DEF"), torch.library.Library("aten", "IMPL")
    _libraries.extend([ours, torchs])
    for op, function in _references.items():
        name, parameters = str(op._schema).removeprefix("aten::").rpartition(") -> ")[0].split("(", 1)
        ours.define(f"{name}({parameters}{'' if '*' in parameters else ', *'}, Tensor?[] results) -> ()")
        ours.impl(name, functools.partial(_fill, op, function), "CompositeExplicitAutograd")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is overridden
        for name in READING:
            torchs.impl(name, functools.partial(_on_cpu, getattr(aten, name).default), "CUDA")
        torchs.impl("nonzero.out", lambda x, out: out.resize_((found := x.nonzero()).shape).copy_(found), "CUDA")


def _fill(op, function, *args, results, **kwargs):
    given = dict(zip((parameter.name for parameter in op._schema.arguments), args, strict=False)) | kwargs
    values = function(op, *(given.get(parameter.name, parameter.default_value) for parameter in op._schema.arguments))
    for result, value in zip(results, [values] if isinstance(values, torch.Tensor) else values, strict=False):
        if result is not None and value is not None and result.numel():
            result.copy_(value(result) if callable(value) else value.reshape(result.shape))


def _on_cpu(op, *args, **kwargs):
    results = op(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **kwargs)
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, results)


def reference(*names):
    def note(function):
        for name in names:
            packet, _, overload = name.partition(".")
            _references[getattr(getattr(aten, packet), overload or "default")] = function
        return function

    return note


def _wide(value):
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALVES else value


@reference(
    *("native_layer_norm", "native_layer_norm_backward", "native_group_norm", "native_group_norm_backward"),
    *("native_batch_norm_backward", "_fused_rms_norm", "_addmm_activation"),
)
def _in_float32(op, *args):
    """CUDA keeps these ops' statistics and sums in float32."""
    return op(**{parameter.name: _wide(value) for parameter, value in zip(op._schema.arguments, args, strict=True)})


@reference("_softmax", "_log_softmax")
def _softmax(op, x, dim, half_to_float):
    return op(_wide(x), dim, False)


@reference("_softmax_backward_data", "_log_softmax_backward_data")
def _softmax_backward(op, grad, out, dim, input_dtype):
    return op(_wide(grad), _wide(out), dim, _wide(grad).dtype)


@reference("add.Tensor", "add_.Tensor", "sub.Tensor", "sub_.Tensor")
def _add(op, a, b, alpha):
    """On the CPU a Python number is first rounded to the tensor's 16 bits."""
    dtype = torch.result_type(a, b)
    if dtype in HALVES:
        a, b = (x.to(dtype).float() if isinstance(x, torch.Tensor) else x for x in (a, b))
    return (torch.add if "add" in op.name() else torch.sub)(a, b, alpha=alpha)


@reference("log_sigmoid_backward")
def _log_sigmoid_backward(op, grad, x, buffer):
    """CUDA's forward fills no buffer."""
    return _wide(grad) * torch.sigmoid(-_wide(x))


@reference("_fused_rms_norm_backward")
def _rms_norm_backward(op, grad, x, shape, rstd, weight, wanted):
    grad, x = (_wide(each).reshape(-1, math.prod(shape)) for each in (grad, x))
    normed = x * rstd.reshape(-1, 1)
    scaled = grad if weight is None else grad * weight.flatten()
    return (scaled - normed * (scaled * normed).mean(1, keepdim=True)) * rstd.reshape(-1, 1), (grad * normed).sum(0)


@reference("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm")
def _batch_norm(op, x, weight, bias, mean, var, training, momentum, eps):
    running = _wide(mean), _wide(var)
    out, *statistics = aten.native_batch_norm(_wide(x), _wide(weight), _wide(bias), *running, training, momentum, eps)
    if not training:
        return out, running[0], (running[1] + eps).rsqrt()
    for target, value in zip((mean, var), running, strict=True):
        if target is not None:
            target.copy_(value)
    return out, *statistics


@reference("cudnn_batch_norm_backward")
def _batch_norm_backward(op, x, grad, weight, running_mean, running_var, mean, rstd, eps, reserve):
    return aten.native_batch_norm_backward(
        grad, x, weight, running_mean, running_var, mean, rstd, True, eps, [True] * 3
    )


class Attention:
    """What the three fused kernels compute. Like them, backward trusts the given output and logsumexp."""

    def __init__(self, q, k, v, bias, dropout, is_causal, scale, seed, diagonal=0):
        self.groups = q.shape[1] // k.shape[1]
        self.q, self.k, self.v = q.float(), *(x.float().repeat_interleave(self.groups, 1) for x in (k, v))
        self.scale = q.shape[-1] ** -0.5 if scale is None else scale
        self.scores = self.q @ self.k.mT * self.scale + (0 if bias is None else bias)
        if is_causal:
            self.scores.masked_fill_(~torch.ones_like(self.scores, dtype=torch.bool).tril(diagonal), -math.inf)
        self.kept = 1
        if dropout:
            draws = torch.rand(self.scores.shape, generator=torch.Generator().manual_seed(seed))
            self.kept = (draws >= dropout) / (1 - dropout)

    def forward(self):
        """The output, and a function that gives the logsumexp in the shape of its place, which may be padded."""
        total = self.scores.logsumexp(-1)
        is_empty = total.isneginf()
        weights = self.scores.softmax(-1).masked_fill(is_empty[..., None], 0)

        def padded(place):
            return torch.nn.functional.pad(total.masked_fill(is_empty, 0), (0, place.shape[2] - total.shape[2]))

        return (weights * self.kept) @ self.v, lambda place: padded(place).reshape(place.shape)

    def backward(self, grad, out, logsumexp):
        grad = grad.float()
        weights = (self.scores - logsumexp.flatten(2)[..., : self.q.shape[2], None]).exp()
        of_scores = weights * (grad @ self.v.mT * self.kept - (grad * out).sum(-1, keepdim=True))
        of_k, of_v = of_scores.mT @ self.q * self.scale, (weights * self.kept).mT @ grad
        return (
            of_scores @ self.k * self.scale,
            *(x.unflatten(1, (-1, self.groups)).sum(2) for x in (of_k, of_v)),
            lambda place: of_scores.sum_to_size(place.shape),
        )


def _seed_now():
    """What operators.cpp made of the generator's seed and offset, as a state that `_seed_of` reads back."""
    return torch.initial_seed() % 2**32


def _seed_of(dropout, seed, offset):
    return dropout and (int(seed) + int(offset) * 0x9E3779B9) % 2**32


@reference("_scaled_dot_product_flash_attention")
def _flash(op, q, k, v, dropout, is_causal, debug, scale):
    attention = Attention(q, k, v, None, dropout, is_causal, scale, _seed_now(), k.shape[2] - q.shape[2])
    return *attention.forward(), None, None, torch.tensor([_seed_now(), 0])


@reference("_scaled_dot_product_flash_attention_backward")
def _flash_backward(op, grad, q, k, v, out, logsumexp, _0, _1, _2, _3, dropout, is_causal, state, unused, scale):
    seed = _seed_of(dropout, *state.tolist())
    attention = Attention(q, k, v, None, dropout, is_causal, scale, seed, k.shape[2] - q.shape[2])
    return attention.backward(grad, out, logsumexp)


@reference("_scaled_dot_product_efficient_attention")
def _efficient(op, q, k, v, bias, wants_logsumexp, dropout, is_causal, scale):
    attention = Attention(q, k, v, bias, dropout, is_causal, scale, _seed_now())
    return *attention.forward(), torch.tensor(_seed_now()), torch.tensor(0)


@reference("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(op, grad, q, k, v, bias, out, logsumexp, seed, offset, dropout, wanted, is_causal, scale):
    attention = Attention(q, k, v, bias, dropout, is_causal, scale, _seed_of(dropout, seed, offset))
    return attention.backward(grad, out, logsumexp)


@reference("_scaled_dot_product_cudnn_attention")
def _cudnn(op, q, k, v, bias, wants_logsumexp, dropout, is_causal, debug, scale):
    attention = Attention(q, k, v, bias, dropout, is_causal, scale, _seed_now())
    return *attention.forward(), None, None, torch.tensor(_seed_now()), torch.tensor(0)


@reference("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(op, grad, q, k, v, out, logsumexp, seed, offset, bias, _0, _1, _2, _3, dropout, is_causal, scale):
    attention = Attention(q, k, v, bias, dropout, is_causal, scale, _seed_of(dropout, seed, offset))
    return attention.backward(grad, out, logsumexp)
