"""The private torch names that the IR uses, or that several layers share.

`frontends/_torch/` and `runtime/_torch.py` hold the rest. A name that is read at import goes through `private`, so
if a torch release removes it Sferic still imports, warns once, and runs every call eagerly.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from attrs import frozen
from torch import Tensor

from sferic.ir.errors import SfericError

_C: Any = torch._C  # some names are looked up only when called, since a build without CUDA lacks them

missing_names: list[str] = []


class _Gone(type):
    """Stands in for a missing name. It is a class with every attribute, so it fits any table built at import."""

    def __getattr__(cls, name: str) -> Any:
        return cls

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        raise SfericError(why_unusable())


def private(path: str) -> Any:
    """The object at `module:attribute.attribute`, or a stand-in if this version of torch lacks it."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        missing_names.append(path.replace(":", ".").rstrip("."))
        return _Gone("Gone", (), {})


def existing(owner: object, names: str) -> list[Any]:
    """Those of these attributes that this version of torch has."""
    return [getattr(owner, name) for name in names.split() if hasattr(owner, name)]


def why_unusable() -> str | None:
    return f"torch {torch.__version__} has no `{missing_names[0]}`, which Sferic relies on" if missing_names else None


# --- Operator schemas

REQUIRED: Any = object()

# Schemas give these defaults as the C++ enum's number.
_ENUMS: dict[str, dict[int, object]] = {
    "ScalarType": {0: torch.uint8, 1: torch.int8, 3: torch.int32, 4: torch.int64, 6: torch.float32, 7: torch.float64},
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format, 2: torch.channels_last},
    "Layout": {0: torch.strided},
}


@frozen
class Parameter:
    name: str
    type: str  # such as "Tensor", "number", "Optional[List[int]]" or "ScalarType"
    default: Any
    keyword_only: bool
    written: bool
    length: int | None  # of a list such as `int[2]`, which one number may stand for


@frozen
class Schema:
    parameters: tuple[Parameter, ...]
    returns: tuple[str, ...]
    aliases: tuple[int | None, ...]  # for each return, the parameter whose memory it may share
    random: bool
    is_out: bool


@functools.cache
def find_overload(name: str) -> Any | None:
    """The `OpOverload` called `namespace.op.overload`; raises AttributeError if torch knows none."""
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def overload_name(overload: Any) -> str:
    return f"{overload._schema.name.replace('::', '.')}.{overload._overloadname}"


def torch_name(op: object) -> str | None:
    """The name of an overload, a packet of overloads or a `torch.library.custom_op`."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, torch._ops.OpOverloadPacket):
        return str(op)
    return overload_name(op) if isinstance(op, torch._ops.OpOverload) else None


@functools.cache
def overloads_of(namespace: str, packet: str) -> tuple[str, ...]:
    """The overloads that the dispatcher runs, without those that only TorchScript has."""
    names = getattr(getattr(torch.ops, namespace), packet).overloads()
    qualified = {name: f"{namespace}::{packet}" + ("" if name == "default" else f".{name}") for name in names}
    return tuple(name for name in names if torch._C._dispatch_has_kernel(qualified[name]))


def takes_numbers_as_tensors(packet: str) -> bool:
    return bool(torch._C._should_allow_numbers_as_tensors(packet))  # type: ignore[attr-defined,unused-ignore]


@functools.cache
def schema_of(name: str) -> Schema:
    overload: Any = find_overload(name)
    arguments, returns = overload._schema.arguments, overload._schema.returns
    return Schema(
        parameters=tuple(map(_parameter, arguments)),
        returns=tuple(str(result.real_type) for result in returns),
        aliases=tuple(_aliased(result, arguments) for result in returns),
        random=torch.Tag.nondeterministic_seeded in overload.tags,
        is_out=any(argument.is_out for argument in arguments),
    )


def _parameter(argument: Any) -> Parameter:
    kind = str(argument.real_type)
    default = argument.default_value if argument.has_default_value() else REQUIRED
    if isinstance(default, list):
        default = tuple(default)
    elif type(default) is int:
        default = _ENUMS.get(kind.removeprefix("Optional[").removesuffix("]"), {}).get(default, default)
    written = argument.alias_info is not None and argument.alias_info.is_write
    return Parameter(argument.name, kind, default, argument.kwarg_only, written, argument.N)


def _aliased(result: Any, arguments: list[Any]) -> int | None:
    if result.alias_info is None:
        return None
    marked = [(position, argument.alias_info) for position, argument in enumerate(arguments) if argument.alias_info]
    # A returned list names no set of its own.
    named = [position for position, info in marked if info.before_set & result.alias_info.before_set]
    return next(iter(named or [position for position, _ in marked]), None)


# --- Intercepting ops in the dispatcher

Handler: TypeAlias = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]

count_dispatch_modes: Callable[[], int] = private("torch._C:_len_torch_dispatch_stack")
_push_mode = private("torch._C:_push_on_torch_dispatch_stack")
_pop_mode = private("torch._C:_pop_torch_dispatch_stack")
_mode_at = private("torch._C:_get_dispatch_stack_at")


def innermost_mode() -> Any:
    depth = count_dispatch_modes()
    return _mode_at(depth - 1) if depth else None


class DispatchMode:
    """Gives every op to `handle`. It isn't a `TorchDispatchMode`, which would import Dynamo."""

    def __init__(self, handle: Handler) -> None:
        self.handle = handle

    def __enter__(self) -> None:
        _push_mode(self)

    def __exit__(self, *_: object) -> None:
        if innermost_mode() is self:  # Ctrl-C may have cut entering or leaving short
            _pop_mode(None)

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(overload, args, kwargs or {})


# --- Tensors and autograd

set_grad_enabled: Callable[[bool], None] = private("torch._C:_set_grad_enabled")
any_autocast: Callable[[], bool] = private("torch._C:_is_any_autocast_enabled")
without_autocast: Callable[[], Any] = private("torch._C:_DisableAutocast")
storage_of: Callable[[Tensor], int] = private("torch._C:_storage_address")
# Whether the running backward pass has `retain_graph` set.
retains_graph: Callable[[], bool] = private("torch._C:_autograd._get_current_graph_task_keep_graph")
# Whether it has no `inputs`, so that it runs every node.
runs_every_node: Callable[[], bool] = private("torch.autograd:_is_checkpoint_valid")
_will_execute = private("torch._C:_will_engine_execute_node")
_unsafe_view = private("torch:ops.aten._unsafe_view.default")


def version_of(tensor: Tensor) -> int:
    """A number that grows with each write. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


_set_versions = private("torch._C:_autograd._unsafe_set_version_counter")
# Given True: the innermost (pack, unpack) hooks on saved tensors, or None.
saved_tensor_hooks = private("torch._C:_autograd._top_saved_tensors_default_hooks")


def has_saved_tensor_hooks() -> bool:
    return saved_tensor_hooks(True) is not None


def saved_by_function(node: Any) -> tuple[object, ...]:
    """What the node of a `Function` has saved, still packed."""
    return tuple(node._raw_saved_tensors)


def is_lazy(tensor: Tensor) -> bool:
    return tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj()


def set_version(tensor: Tensor, version: int) -> None:
    if not tensor.is_inference():
        _set_versions((tensor,), (version,))


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def history_of(tensor: Tensor) -> Tensor:
    """A tensor whose gradient flows to this one, but which doesn't keep this one's memory alive."""
    if tensor.is_leaf:
        return tensor
    handle: Tensor = _unsafe_view(tensor, tensor.shape)  # not a view to autograd, so it holds no base
    handle.data = torch.empty_strided(tensor.shape, (0,) * tensor.ndim, dtype=tensor.dtype, device=tensor.device)
    return handle


def will_run(node: Any) -> bool:
    """Whether the backward pass that is running needs a gradient for this node."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # torch raises for a leaf that `autograd.grad` asks for
        return True


def statistics_saved_for(result: Tensor) -> list[Tensor]:
    """The mean and the reciprocal deviation that a norm has saved. Instance norm's result is a view of the norm's."""
    node: Any = result.grad_fn
    if not hasattr(type(node), "_saved_result1"):
        node = node.next_functions[0][0]
    return [node._saved_result1, node._saved_result2]


def process_group(name: str) -> Any:
    return _C._distributed_c10d._resolve_process_group(name)


# --- Switches that choose among torch's kernels

# Each setter, with its getter.
ATTENTION_SWITCHES = [
    (getattr(_C, f"_set_sdp_use_{name}"), private(f"torch._C:_get_{name}_sdp_enabled"))
    for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    if hasattr(_C, f"_set_sdp_use_{name}")
]
ATTENTION_ORDER_GETTER = private("torch._C:_get_sdp_priority_order")

is_deterministic: Callable[[], bool] = private("torch._C:_get_deterministic_algorithms")
has_narrow_attention: Callable[[], bool] = private("torch._C:_get_math_sdp_allow_fp16_bf16_reduction")


def attention_order() -> tuple[int, ...]:
    return tuple(ATTENTION_ORDER_GETTER())


def restricts_attention() -> bool:
    """Whether any of attention's kernels is turned off."""
    return not all(getter() for _, getter in ATTENTION_SWITCHES)


# The getters of all that decides which attention kernel runs.
ATTENTION: list[Callable[[], Any]] = [
    *(getter for _, getter in ATTENTION_SWITCHES),
    attention_order,
    has_narrow_attention,
    is_deterministic,
    private("torch._C:_get_deterministic_algorithms_warn_only"),
]


def lowers_precision(device: torch.device, op: str) -> bool:
    """Whether torch may do a float32 "matmul", "conv" or "rnn" in a narrower type."""
    return _C._get_fp32_precision_getter("cuda" if device.type == "cuda" else "mkldnn", op) not in ("ieee", "none")


_masked_scores: dict[torch.dtype, float] = {}


def chosen_kernel(*args: Any, scale: float | None, enable_gqa: bool) -> str:
    """For the arguments of `scaled_dot_product_attention`: "flash", "efficient", "cudnn" or "math"."""
    choice = torch._fused_sdp_choice(*args, scale=scale, enable_gqa=enable_gqa)
    return {0: "math", 1: "flash", 2: "efficient", 3: "cudnn"}.get(choice, "other")


def cudnn_masked_score(query: Any, key: Any, value: Any, mask: Any, *args: Any, **kwargs: Any) -> float:
    """The score that torch gives cuDNN for False in a mask. The arguments must make torch choose that kernel.

    It differs between versions and decides the result of a fully masked row, so a trial run reads it at the kernel.
    """

    def handle(overload: Any, args: Any, kwargs: Any) -> Any:
        if overload is not torch.ops.aten._scaled_dot_product_cudnn_attention.default:
            return overload(*args, **kwargs)
        _masked_scores[query.dtype] = args[3][(0,) * args[3].ndim].item()
        raise StopIteration

    if query.dtype not in _masked_scores:
        mask.fill_(False)
        with contextlib.suppress(StopIteration), torch.autocast("cuda", enabled=False), DispatchMode(handle):
            torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)
    return _masked_scores[query.dtype]


# --- Keeping Dynamo out of Sferic's frames when a caller has switched it on. Nothing here imports it.

F = TypeVar("F", bound=Callable[..., Any])

EVAL_FRAME = "torch._C:_dynamo.eval_frame"
_set_strategy, _Strategy = private(f"{EVAL_FRAME}.set_code_exec_strategy"), private(f"{EVAL_FRAME}._FrameExecStrategy")
_SKIP, _DEFAULT = private(f"{EVAL_FRAME}._FrameAction.SKIP"), private(f"{EVAL_FRAME}._FrameAction.DEFAULT")


def _skip(function: F, callees: object) -> F:
    if not missing_names:
        _set_strategy(function.__code__, _Strategy(_SKIP, callees))
    return function


def skip_dynamo(function: F) -> F:
    """Dynamo starts no trace at this function. The mark is on its code, and costs a call nothing."""
    return _skip(function, _DEFAULT)


def skip_dynamo_recursively(function: F) -> F:
    """Dynamo starts no trace at this function, or at any that it calls."""
    return _skip(function, _SKIP)
