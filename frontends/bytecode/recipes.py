"""Describe how to make again the fresh objects that outlive a call."""

import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, MethodWrapperType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sferic.frontends._torch.subclasses import without_subclass_overrides
from sferic.frontends._torch.tensors import is_untracked_view, view_origin, with_view_origin
from sferic.frontends.bytecode import deferred
from sferic.frontends.bytecode.containers import raw_items
from sferic.frontends.bytecode.deferred import DeferredCall, OutsideString, PrintedObject
from sferic.frontends.bytecode.kinds import C_METHODS, Kind, from_parts, is_array, is_immutable_class, kind_of, parts
from sferic.frontends.bytecode.outside import Outside
from sferic.frontends.guards import boundary
from sferic.frontends.guards.boundary import EpilogueCall, EpilogueResult, GraphOutput, Operand
from sferic.frontends.guards.paths import MISSING, Constant
from sferic.frontends.recording import Unrecordable, is_symbolic
from sferic.frontends.recording.wrappers import as_class, is_plain_subclass, is_wrapper_subclass, make_wrapper, shell_of
from sferic.ir._torch import base_of

_ANNOTATIONS = "__annotate__" if "__annotate__" in vars(FunctionType) else "__annotations__"  # which isn't evaluated
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__doc__", "__module__", _ANNOTATIONS)
_BASES = (object, list, dict, OrderedDict, defaultdict, deque, set, SimpleNamespace)


class CannotRebuild(Exception):
    """An object that the call made, and that lives on, has state that can't be read."""


def _give_namespace(owner: Any, namespace: dict[str, Any]) -> None:
    object.__setattr__(owner, "__dict__", namespace)


def _make_array(array: Any) -> Any:
    return array.copy(order="K")


class Recipes:
    """Objects are made in the state in which the call left them, each once, so that identity and cycles survive."""

    def __init__(self, outside: Outside) -> None:
        self.outside = outside
        self.steps: list[EpilogueCall] = []
        self.made: dict[int, tuple[Operand, Any]] = {}
        self.unfinished: dict[int, EpilogueResult | None] = {}  # the lists and dicts whose items are being described

    def step(self, function: Callable[..., Any], *args: Any) -> EpilogueResult:
        return self._add(function, *map(self.operand, args))

    def _add(self, function: Callable[..., Any], *operands: Operand) -> EpilogueResult:
        self.steps.append(EpilogueCall(function, operands))
        return EpilogueResult(len(self.steps) - 1)

    def operand(self, value: Any) -> Operand:
        if known := self.outside.operand(value):
            return known
        if id(value) in self.unfinished:
            self.unfinished[id(value)] = early = self.unfinished[id(value)] or self._add(type(value))
            return early
        if id(value) not in self.made:
            self._note(value, self._describe(value))
        return self.made[id(value)][0]

    def _note(self, value: Any, operand: Operand) -> Operand:
        return self.made.setdefault(id(value), (operand, value))[0]

    def _describe(self, value: Any) -> Operand:
        cls = type(value)
        if is_symbolic(value):
            return GraphOutput(self.outside.recorder.output(value))
        if cls in deferred.DEFERRED:
            return value.recipe.path if isinstance(value.recipe, OutsideString) else self.operand(value.recipe)
        if cls is DeferredCall:
            return self.step(value.function, *value.args)
        if cls in (list, dict):
            return self._describe_container(value)
        if cls is tuple:
            return self.step(boundary.make_tuple, *value)
        if cls is PrintedObject:
            return Constant(value)
        if cls is MethodType:
            return self.step(MethodType, value.__func__, value.__self__)
        if issubclass(cls, BuiltinFunctionType | MethodWrapperType):
            owner = value.__self__
            for method in (vars(base).get(value.__name__, MISSING) for base in type(owner).__mro__):
                if type(method) in C_METHODS and method.__get__(owner) == value:  # a subclass may hide it
                    return self.step(method.__get__, owner)
            return self.step(getattr, owner, value.__name__)
        if is_array(value) and value.base is None and id(value) not in self.outside.shared_arrays:
            return self._add(_make_array, Constant(_make_array(value)))
        operand = self._note(value, self._allocate(value))
        self._fill(value)
        return operand

    def _describe_container(self, value: Any) -> Operand:
        flat = value if type(value) is list else [part for pair in value.items() for part in pair]
        self.unfinished[id(value)] = None
        operands = [self.operand(item) for item in flat]
        early = self.unfinished.pop(id(value))
        whole = self._add(boundary.make_list if type(value) is list else boundary.make_dict, *operands)
        if early:  # it holds itself
            self._add(list.extend if type(value) is list else dict.update, early, whole)
        return early or whole

    def _allocate(self, value: Any) -> Operand:
        cls = type(value)
        if is_wrapper_subclass(value):
            recorder = self.outside.recorder
            with without_subclass_overrides():
                shell = shell_of(value, recorder.shape(value))
                handle = [GraphOutput(recorder.output(value))] if value.requires_grad else []
            return self._add(make_wrapper, self.operand(shell), self._add(boundary.make_dict), *handle)
        if cls is Tensor and self.outside.recorder.is_unused_leaf(value):
            plain = self._allocate(value.requires_grad_(False))
            value.requires_grad_()
            return self._add(Tensor.requires_grad_, plain)
        if isinstance(value, torch.Tensor) or self.outside.recorder.knows(value):
            output = GraphOutput(self.outside.recorder.output(value))
            flags = _flag_restorer(self.outside, value) if isinstance(value, torch.Tensor) else None
            made = output if flags is None else self._add(flags[0], output, *map(self.operand, flags[1]))
            return self._add(as_class, made, Constant(cls)) if is_plain_subclass(value) else made
        if kind_of(cls) is Kind.TUPLE:
            return self.step(from_parts, cls, *parts(value))
        if cls is CellType:
            return self._add(CellType)
        if cls is FunctionType:
            return self.step(FunctionType, value.__code__, value.__globals__, None, None, value.__closure__)
        if cls is functools.partial:
            return self.step(_make_partial, value.func, value.args, value.keywords)
        base = next(base for base in cls.__mro__ if is_immutable_class(base))
        if isinstance(value, Exception) and value.__traceback__ is None and not isinstance(value, OSError):
            return self.step(base.__new__, cls, *value.args)
        # A class made by C code that isn't marked immutable still has a `__new__` of its own.
        has_hidden_state = type(cls.__new__) is BuiltinFunctionType and cls.__new__.__self__ not in _BASES
        if base not in _BASES or has_hidden_state or not self.outside.operand(cls):
            name = "class" if isinstance(value, type) else cls.__qualname__
            raise CannotRebuild(f"it makes a {name} that outlives the call, and that can't be made again")
        return self.step(base.__new__, cls)

    def _fill(self, value: Any) -> None:
        cls = type(value)
        if isinstance(value, dict):
            for key in raw_items(value):
                setter = OrderedDict.__setitem__ if isinstance(value, OrderedDict) else dict.__setitem__
                self.step(setter, value, key, dict.__getitem__(value, key))
        elif isinstance(value, deque):
            self.step(deque.__init__, value, raw_items(value), value.maxlen)
        elif isinstance(value, list | set):
            self.step(list.extend if isinstance(value, list) else set.update, value, raw_items(value))
        fields = deferred.slots_of(cls)
        if cls is FunctionType:
            fields = [vars(FunctionType)[name] for name in _FUNCTION_FIELDS]
        elif cls is CellType or isinstance(value, defaultdict):
            fields.append(deferred.CELL_CONTENTS if cls is CellType else vars(defaultdict)["default_factory"])
        for field in fields:
            if (item := deferred.read_field(field, value)) is not MISSING:
                self.step(field.__set__, value, item)
        if namespace := deferred.instance_dict(value):
            if isinstance(value, SimpleNamespace):
                self._add(dict.update, self.step(vars, value), self.operand(namespace))
            else:
                self.step(_give_namespace, value, namespace)


def _make_partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


def _flag_restorer(outside: Outside, tensor: Tensor) -> tuple[Callable[..., Tensor], tuple[Any, ...]] | None:
    """A function, with its further arguments, that gives the graph's output this tensor's autograd flags, if needed.

    The tensor has them from the mode in which it was made, and no graph shows that.
    """
    recorder = outside.recorder
    value = recorder.value(tensor)
    if value is None:
        return None
    origin = recorder.builder.origins.get(value.name)
    if tensor.requires_grad and is_untracked_view(tensor):
        base = base_of(tensor) if origin is None else outside.inputs[origin][1]
        if base is None or not recorder.knows(base) or base.dtype != tensor.dtype:
            raise Unrecordable("a view that was taken with grad mode off outlives the call, and can't be taken again")
        return _as_untracked_view, (base,)
    if not (tensor.requires_grad or tensor.is_inference()) and (how := view_origin(tensor)):
        # A program that has no gradient to track turns grad mode off, if any of its inputs requires grad.
        may_be_off = torch.is_grad_enabled() and any(each.requires_grad for each in recorder.builder.inputs)
        if may_be_off or is_untracked_view(tensor) == torch.is_grad_enabled():
            return with_view_origin, (how,)
    if origin is not None or tensor.is_inference() == torch.is_inference_mode_enabled():
        return None
    if not tensor.is_inference():
        raise Unrecordable("the function leaves its caller's inference mode to make a tensor that outlives the call")
    return _as_inference_tensor, ()


def _as_untracked_view(output: Tensor, base: Tensor) -> Tensor:
    """Such a view requires grad as its base does, but has no history."""
    with torch.no_grad():
        return base.as_strided(output.shape, output.stride(), output.storage_offset())


def _as_inference_tensor(output: Tensor) -> Tensor:
    with torch.inference_mode():
        layout = output.storage_offset(), output.shape, output.stride()
        return output.new_empty(0).set_(output.untyped_storage(), *layout)
