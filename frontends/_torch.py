"""The private torch names that capturing a call needs. See `ir/_torch.py` for how they are looked up."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from sferic.ir._torch import (
    ATTENTION,
    EVAL_FRAME,
    DispatchMode,
    F,
    Handler,
    any_autocast,
    count_dispatch_modes,
    existing,
    innermost_mode,
    missing_names,
    private,
    set_grad_enabled,
    skip_dynamo,
    skip_dynamo_recursively,
)

_C: Any = torch._C  # some names are looked up only when called, since a build without CUDA lacks them


# --- Tensors

T = TypeVar("T", bound=torch.Tensor)


TensorBase: Any = private("torch._C:TensorBase")
LEGACY_TENSOR_TYPE: type = type(torch.FloatTensor)
leaves_of: Callable[[Any], list[Any]] = private("torch.utils._pytree:tree_leaves")

_creation_meta = private("torch._C:_autograd._get_creation_meta")

# Sharing torch's own mark means that a library which marks its caches for `torch.compile` has marked them for us.
_MARK = "_dynamo_static_input_type"


def mark_static(tensor: T) -> T:
    """Say that the same tensor will be passed again and again, as a preallocated cache is. Returns the tensor.

    A CUDA graph then reads and writes it where it lies, and never copies it. Parameters and buffers need no mark.
    Mark a tensor before the first call that uses it. If it moves after all, the graph is captured again.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"mark_static takes a tensor, not {type(tensor).__name__}")
    vars(tensor).setdefault(_MARK, "unguarded")
    return tensor


def is_static(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or getattr(tensor, _MARK, None) is not None


_PACKED_WEIGHTS = ("__torch__.torch.classes.quantized.", "__torch__.torch.classes.rnn.")


def is_graph_object(thing: Any) -> bool:
    """Whether it is a generator, or a quantised layer's packed weight. An op may change any other `ScriptObject`."""
    if type(thing) is torch.ScriptObject:
        return bool(thing._type().qualified_name().startswith(_PACKED_WEIGHTS))  # type: ignore[attr-defined,unused-ignore]
    return type(thing) is torch.Generator


def identity_of(thing: object) -> int:
    """As `id`, but the same for all wrappers of one such object: the dispatcher makes a new one for each op."""
    if type(thing) is torch.ScriptObject and is_graph_object(thing):
        return hash(thing)
    return int(thing._cdata) if type(thing) is torch.Generator else id(thing)  # type: ignore[attr-defined]


def is_own_leaf(tensor: torch.Tensor) -> bool:
    """`is_leaf`, but false for a view that was taken with grad mode off from a tensor that requires grad."""
    return not (tensor._base is not None and tensor._base.requires_grad) and tensor.is_leaf


def is_untracked_view(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a view that was taken with grad mode off."""
    return tensor._base is not None and _creation_meta(tensor).name in ("NO_GRAD_MODE", "INFERENCE_MODE")


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def nodes_since(mark: torch.Tensor, results: list[torch.Tensor]) -> set[Any]:
    """The autograd nodes in the results' history that are newer than that of `mark`."""
    start, found = mark.grad_fn._sequence_nr(), set()  # type: ignore[union-attr]
    pending: list[Any] = [result.grad_fn for result in results]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and node.next_functions and node._sequence_nr() > start:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return found


def saves_number(result: torch.Tensor) -> bool:
    """Whether the result's op has saved a Python number as a tensor, which saved-tensor hooks never see."""
    saved = getattr(result.grad_fn, "_raw_saved_other", None)
    return saved is not None and saved.data is not None


TENSOR_HOOKS, ACCUMULATION_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
_Accumulator = private("torch._C:_functions.AccumulateGrad")
_unhooked: dict[int, set[int]] = {}  # the ids of the leaves that had no such hook, by the number of hooks ever hung


def leaf_of(node: Any) -> torch.Tensor | None:
    """The leaf whose gradient an autograd node accumulates, if it is such a node."""
    return node.variable if type(node) is _Accumulator else None


def has_accumulator_hooks(*leaves: torch.Tensor) -> bool:
    """Whether Python code has hung a hook on the node of any of these leaves. Only hanging another tells."""
    known = _unhooked.get(RemovableHandle.next_id, set())
    if known.issuperset(map(id, leaves)):
        return False
    with torch.enable_grad():
        nodes = [get_gradient_edge(leaf).node for leaf in leaves if leaf.requires_grad and id(leaf) not in known]
    for register in (register for node in nodes for register in (node.register_hook, node.register_prehook)):
        with register(len) as handle:
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    _unhooked.clear()
    _unhooked[RemovableHandle.next_id] = known.union(map(id, leaves))
    return False


def why_node_raises(node: Any) -> str | None:
    """The error of an autograd node whose saved tensors are freed or overwritten."""
    try:
        for name in (name for name in dir(type(node)) if name.startswith("_raw_saved_")):
            saved = getattr(node, name)
            if type(saved) is not tuple and (saved.data is None or saved.unpack_hook is None):
                getattr(node, name.removeprefix("_raw"))
    except RuntimeError as error:
        return str(error)
    return None


SELECTIVE_CONTEXTS = [private(f"torch.utils.checkpoint:_{name}TorchDispatchMode") for name in ("Caching", "Cached")]
EARLY_STOP = "_enable_checkpoint_early_stop"  # in `torch.utils.checkpoint`: None, or what overrides each `early_stop`


def checkpoint_decorators() -> list[Any]:
    """What `checkpoint` calls as `(function, args, kwargs, **options)` when it is a decorator, if it can be one."""
    from torch.utils import checkpoint

    return [checkpoint._checkpoint_impl] if hasattr(checkpoint, "_checkpoint_impl") else []


# --- Modules

MODULE_CALL = private("torch.nn:Module._wrapped_call_impl")
MODULE_INNER_CALL = private("torch.nn:Module._call_impl")  # `Module.compile` only puts an equivalent in its place
HOOK_TENSORS = private("torch.utils.hooks:BackwardHook._apply_on_tensors")
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_MODULE_HOOKS = tuple(private(f"torch.nn.modules.module:_global{name}") for name in MODULE_HOOKS)
CALL_OVERRIDE = "_compiled_call_impl"  # the attribute in which `Module.compile` puts what takes a module's calls


def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Run a module's hooks and its forward, whatever is in its CALL_OVERRIDE."""
    return module._call_impl(*args, **kwargs)


# --- Torch's callables, grouped by how a recording treats them

_functorch = private("torch._C:_functorch")

OPERATOR_TYPES = (private("torch._ops:OpOverload"), private("torch._ops:OpOverloadPacket"))
OPERATOR_MODULES = [private(f"torch._C:_{name}") for name in ("VariableFunctions", "nn", "linalg", "special", "fft")]


def has_python_kernel(operator: Any) -> bool:
    """Whether a custom op has a body that `torch.library` has registered, for a device or for all."""
    namespace, _, name = str(operator).partition(".")
    prefix = f"{namespace}/{name.partition('.')[0]}"
    if namespace in ("aten", "prims", "_c10d_functional"):
        return False
    kernels = (key for key in list(private("torch.library:_impls")) if key.startswith((f"{prefix}/", f"{prefix}.")))
    return any(not key.endswith(("/Meta", "/Autograd")) for key in kernels)


HAS_TORCH_FUNCTION = existing(_C, "_has_torch_function _has_torch_function_unary _has_torch_function_variadic")
MESHGRID = private("torch._C:_VariableFunctions.meshgrid")
INFER_SIZE = private("torch._C:_infer_size")
GROUP_BY_TYPE = private("torch._C:_group_tensors_by_device_and_dtype")
SET_EVAL_FRAME = existing(private("torch._C:_dynamo.eval_frame"), "set_eval_frame")

# Their result follows from the arguments' guarded types, or never changes in a process.
CONSTANT = [
    private("torch._ops:_Ops.__getattr__"),
    private("torch._ops:_OpNamespace.__getattr__"),
    private("torch._ops:OpOverloadPacket.__getattr__"),
    private("torch._C:_nn._parse_to"),
    *existing(_C, "_is_autocast_available _get_privateuse1_backend_name _get_accelerator"),
    *existing(_functorch, "is_batchedtensor is_legacy_batchedtensor is_functorch_wrapped_tensor"),
    *existing(_functorch, "is_gradtrackingtensor peek_interpreter_stack maybe_current_level unwrap_if_dead"),
    *existing(torch, "_is_functional_tensor _is_zerotensor _use_cudnn_rnn_flatten_weight"),
]

# These affect no result, so later calls skip them.
UNOBSERVABLE = [
    *existing(_C, "_log_api_usage_once"),
    # An exported graph's assertions, whose arguments are guarded or checked already.
    *(op.default for op in existing(torch.ops.aten, "_assert_tensor_metadata _assert_scalar")),
    *(op.default for op in existing(torch.ops.aten, "sym_constrain_range sym_constrain_range_for_size")),
    *existing(torch.optim.Optimizer, "_cuda_graph_capture_health_check _accelerator_graph_capture_health_check"),
]

UNRECORDABLE = [
    *existing(TensorBase, "_is_view _make_subclass _make_wrapper_subclass _use_count _view_func _view_func_unsafe"),
    *existing(torch, "_from_blob"),
]


# --- Torch's global state

_DeviceContext = private("torch.utils._device:DeviceContext")
function_modes = private("torch.overrides:_get_current_function_mode_stack")
_in_transform = private("torch._C:_are_functorch_transforms_active")
_in_jit_trace = private("torch._C:_is_tracing")

# Each setter, with the getter that takes all its arguments but the last.
GRAD_SWITCH = (set_grad_enabled, torch.is_grad_enabled)

ATTENTION_ORDER_SETTER = private("torch._C:_set_sdp_priority_order")
# The current GPU. A build without CUDA lacks the first names; with it, the accelerator is CUDA.
DEVICE_GETTERS = existing(_C, "_cuda_getDevice") and existing(_C, "_cuda_getDevice _accelerator_getDeviceIndex")
DEVICE_SETTERS = DEVICE_GETTERS and existing(
    _C,
    """
    _cuda_setDevice _cuda_exchangeDevice _cuda_maybeExchangeDevice
    _accelerator_setDeviceIndex _accelerator_exchangeDevice _accelerator_maybeExchangeDevice
    """,
)
DEVICE_PROPERTIES = [
    member.fget
    for owner in existing(_C, "_CudaDeviceProperties")
    for member in vars(owner).values()
    if isinstance(member, property)
]

# The passes read these, so a program is valid only while they have the values that it was built with.
READ_BY_PASSES: list[Callable[[], Any]] = [*ATTENTION, torch.get_default_dtype]

# Getters, with their arguments, of the state that every graph depends on even if the function never reads it.
AMBIENT: list[tuple[Callable[..., Any], tuple[Any, ...]]] = [
    (torch.is_grad_enabled, ()),
    (torch.is_inference_mode_enabled, ()),
    (torch.get_default_dtype, ()),
    (any_autocast, ()),
    (count_dispatch_modes, ()),
    (private("torch._C:_len_torch_function_stack"), ()),
    (_in_transform, ()),
    (_in_jit_trace, ()),
    (getattr, (forward_ad, "_current_level")),
]


def default_devices() -> tuple[torch.device | None, ...]:
    """For each active function mode, the default device that it sets, or None if it is of another kind."""
    modes = function_modes()
    return tuple(mode.device if type(mode) is _DeviceContext else None for mode in modes)


def active_transform() -> str | None:
    """The name of the torch feature that is already tracing or transforming ops, if any."""
    if _C._are_functorch_transforms_active():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd"
    return "torch.jit.trace" if _C._is_tracing() else None


# --- Guards on tensors

_TensorGuards = private("torch._C:_dynamo.guards.TensorGuards")
_dispatch_keys = private("torch._C:_dispatch_keys")

# These show in the thread's dispatch keys, which a `tensor_checker` compares.
IMPLIED_BY_TENSOR_CHECKER = (torch.is_inference_mode_enabled, count_dispatch_modes, _in_transform, _in_jit_trace)


def tensor_checker(
    examples: Sequence[torch.Tensor], shapes: list[list[int | None]], strides: list[list[int | None]]
) -> Callable[..., bool]:
    """A C function that tells whether its arguments are distinct tensors like the examples. None stands for any size.

    It compares the class, dtype, device, `requires_grad` and dispatch keys too, and never imports Dynamo.
    """
    checker = _TensorGuards(*examples, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
    check: Callable[..., bool] = checker.check
    return check


def kinds_of(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    """What a `tensor_checker` compares besides sizes and strides, as plain data."""
    included, excluded = _included_keys(), _excluded_keys()
    keys = [((_dispatch_keys(tensor) | included) - excluded).raw_repr() for tensor in tensors]
    return tuple((type(t), t.dtype, t.device, t.requires_grad, t.ndim, k) for t, k in zip(tensors, keys, strict=True))


# --- Seeing ops before autograd does

_is_excluded = private("torch._C:_dispatch_tls_is_dispatch_key_excluded")
_set_excluded = private("torch._C:_dispatch_tls_set_dispatch_key_excluded")
_excluded_keys = private("torch._C:_dispatch_tls_local_exclude_set")
_included_keys = private("torch._C:_dispatch_tls_local_include_set")
_callers_keys = private("torch._C:_RestorePythonTLSSnapshot")
_forced_keys = private("torch._C:_ForceDispatchKeyGuard")
_has_any_kernel = private("torch._C:_dispatch_has_kernel")
_has_kernel_for = private("torch._C:_dispatch_has_kernel_for_dispatch_key")
_key_for_device = private("torch._C:_dispatch_key_for_device")
_Key = private("torch._C:DispatchKey")
_KeySet = private("torch._C:DispatchKeySet")

COMPOSITE = "CompositeImplicitAutograd"


def _keys(names: str) -> list[Any]:
    return [private(f"torch._C:DispatchKey.{name}") for name in names.split()]


def _key_set(names: str) -> Any:
    keys = _keys(names)
    return None if missing_names else functools.reduce(operator.or_, map(_KeySet, keys))


_AUTOGRAD_KEYS = _keys("AutogradFunctionality AutogradOther AutogradNestedTensor ADInplaceOrView")
_MODE_KEYS = _key_set("Python PythonTLSSnapshot")
_VIEW_KEY = _key_set("ADInplaceOrView")


class Interceptor(DispatchMode):
    """A mode that turns autograd off for its caller, so that composite ops arrive whole.

    `handle` then runs each op in the state that eager would have had, autograd included.
    """

    def __init__(self, handle: Handler) -> None:
        super().__init__(handle)
        self._hidden: list[Any] = []
        self._hidden_set = _VIEW_KEY

    def __enter__(self) -> None:
        self._hidden = [key for key in _AUTOGRAD_KEYS if not _is_excluded(key)]
        before = _excluded_keys()
        for key in self._hidden:
            _set_excluded(key, True)
        self._hidden_set = _excluded_keys() - before
        super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        for key in self._hidden:
            _set_excluded(key, False)

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _callers_keys():
            included = _included_keys() if count_dispatch_modes() else _included_keys() - _MODE_KEYS
            hidden = _VIEW_KEY if torch.is_inference_mode_enabled() else self._hidden_set
            with _forced_keys(included, _excluded_keys() - hidden):
                return self.handle(overload, args, kwargs or {})


def dispatch_restorer() -> Callable[[], None]:
    """A function that undoes what interceptors have left since now, as they do if a signal cuts their work short."""
    depth, inference = count_dispatch_modes(), torch.is_inference_mode_enabled()
    active_keys = [key for key in _AUTOGRAD_KEYS if not _is_excluded(key)]

    def restore() -> None:
        while count_dispatch_modes() > depth and type(mode := innermost_mode()) is Interceptor:
            mode.__exit__()
        for key in active_keys if torch.is_inference_mode_enabled() == inference else ():
            _set_excluded(key, False)

    return restore


def has_kernel(overload: Any, key: str) -> bool:
    name = overload.name()
    return bool(_has_any_kernel(name) and _has_kernel_for(name, key))


def positions_of(overload: Any, kind: str) -> tuple[int, ...]:
    """The parameters of this type, or lists of it. Unlike our schemas, this tells `int` from `SymInt`."""
    arguments = overload._schema.arguments
    return tuple(at for at, argument in enumerate(arguments) if argument.real_type.str().strip("[]?") == kind)


def run_kernel(overload: Any, key: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run the C++ kernel that is registered under `key`, whatever the arguments' own keys."""
    return overload._op_dk(getattr(_Key, key), *args, **kwargs)


def backend_key(device: torch.device) -> str:
    return str(_key_for_device(device.type))


# --- Symbolic numbers inside C++


class NumberNode:
    """What C++ sees inside a `torch.SymInt` or `torch.SymFloat`. Whatever it asks about the number specializes it."""

    def __init__(self, number: Any, hint: Any, specialize: Callable[[], Any]) -> None:
        self.number = number
        self.hint = hint
        self.specialize = specialize

    @staticmethod
    def wrap_int(value: Any) -> NumberNode:
        return NumberNode(value, value, lambda: value)

    wrap_float = wrap_bool = wrap_int

    def is_int(self) -> bool:
        return type(self.hint) is int

    def is_float(self) -> bool:
        return type(self.hint) is float

    def is_bool(self) -> bool:
        return type(self.hint) is bool

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> None:
        return None

    def clone(self) -> NumberNode:
        return self

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _QUESTIONS:
            return lambda *_: self.specialize()
        if name in ("str", "_graph_repr"):
            return lambda: str(self.hint)
        if name not in _ARITHMETIC:
            raise AttributeError(name)
        return lambda *others: self.wrap_int(_ARITHMETIC[name](*(node.specialize() for node in (self, *others))))


_QUESTIONS = frozenset([
    "int_", "bool_", "guard_int", "guard_float", "guard_bool", "guard_or_false", "guard_or_true",
    "guard_size_oblivious", "expect_true", "statically_known_true",
])  # fmt: skip
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    "int_floordiv": operator.floordiv,
    "int_truediv": operator.truediv,
    "float_truediv": operator.truediv,
    "sym_min": min,
    "sym_max": max,
    "sym_and": operator.and_,
    "sym_or": operator.or_,
    "sym_not": operator.not_,
    "sym_float": float,
}


# --- FX graphs and export

_HigherOrderOperator = private("torch._ops:HigherOrderOperator")
_flatten_by_spec = private("torch.fx._pytree:tree_flatten_spec")

INPUT_CHECKER = "_guards_fn"  # the submodule with which an exported program checks its inputs


def is_generated_forward(function: Any) -> bool:
    """Whether FX wrote this function, as the `forward` of a GraphModule."""
    return getattr(function, "__name__", "") == "forward" and "fx_pytree" in getattr(function, "__globals__", ())


def higher_order_name(target: object) -> str | None:
    return target.name() if isinstance(target, _HigherOrderOperator) else None


def flatten_arguments(module: torch.fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
    """The placeholders' values, from those of `forward`'s parameters."""
    info = getattr(module.graph._codegen, "pytree_info", None)
    if info is None:
        return list(arguments)
    spec = info.in_spec
    parts = spec.children() if spec.type is tuple else []
    if [part.type for part in parts] != [tuple, dict]:
        return list(_flatten_by_spec(list(arguments), spec))
    count = parts[0].num_children
    keywords = dict(zip(parts[1].context, arguments[count:], strict=True))
    return list(_flatten_by_spec((list(arguments[:count]), keywords), spec))


def example_of(node: torch.fx.Node) -> Any:
    """The fake tensor or symbolic number that Dynamo or export has noted for a node."""
    return node.meta.get("example_value", node.meta.get("val"))


def graph_break(module: torch.fx.GraphModule) -> tuple[str, Sequence[Any]] | None:
    """Why Dynamo ended this graph before the function's end, and the user's frames at that point."""
    cause: Any = getattr(module, "compile_subgraph_reason", None)
    return (str(cause.reason), cause.user_stack) if cause is not None and cause.graph_break else None


# --- Living beside Dynamo. Only `dynamo_errors` imports it.

# True while Dynamo is offered each new frame of this thread.
dynamo_frame_callback: Callable[[], object] = private(f"{EVAL_FRAME}.get_eval_frame_callback")
_set_frame_callback = private(f"{EVAL_FRAME}.set_eval_frame")
_count_frames = getattr(private(EVAL_FRAME), "set_fullgraph_compiled_frame_count", None)

# Two wrappers hide a function from Dynamo. Torch's keeps it in `__wrapped__`, and Dynamo's own in DYNAMO_ORIGINAL.
_hide = private("torch:_disable_dynamo")
HIDDEN_FROM_DYNAMO: CodeType = (_hide if missing_names else _hide(len)).__code__

DYNAMO_ORIGINAL = "_torchdynamo_orig_callable"
_DYNAMO_WRAPPING = ("torch._dynamo.eval_frame", "torch._dynamo.external_utils")


DYNAMO_FRAMES = "torch._dynamo.eval_frame"  # the module that has its wrappers, and the stance


def is_eager_forced() -> bool:
    """Whether `torch.compiler.set_stance("force_eager")` is in effect."""
    try:
        return bool(sys.modules[DYNAMO_FRAMES]._stance.stance == "force_eager")
    except (KeyError, AttributeError):  # setting a stance would have imported it whole
        return False


def is_dynamo_wrapper(function: Any) -> bool:
    return DYNAMO_ORIGINAL in function.__dict__ and function.__globals__.get("__name__") in _DYNAMO_WRAPPING


def is_disabled_by_user(wrapper: Any) -> bool:
    """Whether `torch.compiler.disable` has made this of a function that isn't torch's own."""
    original = wrapper.__dict__.get(DYNAMO_ORIGINAL)
    is_torchs = type(original) is FunctionType and str(original.__module__).startswith("torch.")
    return bool(wrapper.__dict__.get("_torchdynamo_disable")) and not is_torchs


def set_dynamo_original(wrapper: Any, function: Callable[..., Any]) -> None:
    """Have `torch.compile(wrapper)` take the function in its place."""
    setattr(wrapper, DYNAMO_ORIGINAL, function)
    wrapper._torchdynamo_wrapper_id = id(wrapper)


def dynamo_bookkeeping() -> list[Any]:
    """The function with which Dynamo, once it has run, has `Module.__init__` note each new module in its tables."""
    tracker = getattr(sys.modules.get("torch._dynamo.mutation_guard"), "GenerationTracker", None)
    return [method.__func__ for method in existing(tracker, "tag")]


def run_at_trace_time(function: F) -> F:
    """Dynamo calls this function, and takes its result for a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return skip_dynamo_recursively(function)


def wants_whole_graph() -> bool:
    """Whether Dynamo is tracing in this thread, and would raise an error at a graph break."""
    local = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    translator = getattr(local, "current_tx", None)
    return bool(getattr(translator, "one_graph", False) or getattr(translator, "error_on_graph_break", False))


@skip_dynamo
def call_without_dynamo(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the function with Dynamo off. Dynamo breaks its graph here."""
    callback = _set_frame_callback(None)
    try:
        # `fullgraph=True` raises if no frame was compiled. A negative count means that nobody is counting.
        if _count_frames and (count := _count_frames(-1)) >= 0:
            _count_frames(count + 1)
        return function(*args, **kwargs)
    finally:
        _set_frame_callback(callback)


vars(call_without_dynamo).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="Sferic has compiled it")


@skip_dynamo
def bind_method(function: Callable[..., Any], instance: object) -> Any:
    """A bound method. While Dynamo traces it is a partial, since some versions can't trace `MethodType`."""
    return functools.partial(function, instance) if is_dynamo_compiling() else MethodType(function, instance)


def dynamo_errors() -> tuple[type[Exception], type[Exception]]:
    """What Dynamo raises for code that it can't trace, and around an error of its backend."""
    from torch._dynamo import exc

    return exc.Unsupported, exc.BackendCompilerFailed


def with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper with a code object of its own, since Dynamo keeps and limits its variants by code object."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    entry.__code__ = entry.__code__.replace()
    return entry
