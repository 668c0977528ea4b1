"""Which value of the graph each real tensor and number stands for."""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.frontends._torch.dispatcher import NumberNode
from sferic.frontends._torch.functorch import is_wrapper, unwrap
from sferic.frontends._torch.tensors import identity_of, is_graph_object, is_own_leaf
from sferic.frontends.recording import numbers
from sferic.frontends.recording.building import RecordingBuilder, Unrecordable
from sferic.frontends.recording.numbers import SymbolicFloat, SymbolicInt
from sferic.frontends.recording.symbols import Symbols
from sferic.frontends.recording.types import fit, input_type, require_plain, require_resolved, specialize_symbols
from sferic.frontends.recording.wrappers import is_wrapper_subclass
from sferic.ir.builder import Builder, as_computed
from sferic.ir.facts import Condition
from sferic.ir.graph import Effect, Graph, Node, Source
from sferic.ir.operators import Op, aten
from sferic.ir.ops.autograd import frozen_alias, leaf, placeholder, with_data
from sferic.ir.rewriting import check_assumptions
from sferic.ir.sizes import Size
from sferic.ir.types import ObjectType, ScalarType, TensorType, Type
from sferic.ir.values import Argument, Literal, Value

_CONSTANTS = frozenset(
    [int, float, bool, complex, str, type(None), Literal, torch.dtype, torch.device, torch.layout, torch.memory_format]
)


class _TensorMap:
    """Maps real tensors, by identity and without keeping them alive, to values."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}

    def get(self, tensor: torch.Tensor) -> Value | None:
        entry = self._entries.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def set(self, tensor: torch.Tensor, value: Value) -> None:
        self._entries[id(tensor)] = (weakref.ref(tensor), value)


class ValueTracker:
    """The inputs, values and outputs of a recording. A failure is noted, and only `finish` raises it.

    `discover` is called with each tensor or generator of unknown origin, and may declare it as an input.
    """

    def __init__(self, discover: Callable[[Any], None], locate: Callable[[], Source | None]) -> None:
        self.discover = discover
        self.builder = RecordingBuilder(locate)
        self.symbols = Symbols(self.builder)
        self.conditions: tuple[Condition, ...] = ()  # for the caller to guard, once finished
        self._inputs = _TensorMap()
        self._tensors = _TensorMap()
        self._frozen = _TensorMap()  # what each tensor stood for until it stopped requiring grad
        self._thawed: dict[int, Node] = {}  # by the position of an input: the node that gives it as it came, frozen
        self._detached: dict[str, Value] = {}
        self._objects: dict[int, tuple[object, Value]] = {}
        self._outputs: dict[Value, int] = {}
        self._size_outputs: dict[Argument, Value] = {}
        self._names: dict[str, str] = {}

    @property
    def failure(self) -> Unrecordable | None:
        return self.builder.failure

    @property
    def written(self) -> set[int]:
        """The positions of the inputs whose memory has been written to."""
        return set(self.builder.input_writes)

    @property
    def input_writes(self) -> int:
        """How many writes to inputs there have been."""
        return len(self.builder.input_writes)

    @property
    def thawed(self) -> tuple[int, ...]:
        """The positions of the inputs that require grad in the graph, but not yet when the call begins."""
        return tuple(sorted(self._thawed))

    def fail(self, reason: str, transient: bool = False) -> None:
        self.builder.fail(reason, transient)

    def add_input(
        self,
        tensor: torch.Tensor,
        name: str,
        static: bool = False,
        sizes: Mapping[int, Hashable] | None = None,
        strides: Collection[int] = (),
    ) -> None:
        """Declare an outside tensor. `sizes` has its symbolic axes: equal sizes with equal keys share a symbol."""
        try:
            if not is_wrapper_subclass(tensor):
                require_plain(tensor)
            require_resolved(tensor)
        except Unrecordable as error:
            return self.fail(str(error))
        kind = TensorType.of(tensor, static)
        if sizes or strides:
            kind = input_type(self.symbols, kind, sizes or {}, strides)
        value = self._input(kind, name)
        self._inputs.set(tensor, value)
        self.bind(tensor, value)

    def add_alias(self, tensor: torch.Tensor, given: torch.Tensor) -> None:
        """Have a second tensor stand for an input."""
        if value := self._inputs.get(given):
            self._inputs.set(tensor, value)
            self.bind(tensor, value)

    def add_handle(self, wrapper: torch.Tensor, shape: Argument) -> None:
        """Give a fresh wrapper subclass its value in the graph."""
        if self.builder.is_open:
            kind = TensorType(wrapper.dtype, shape, (0,) * len(shape), wrapper.device)
            (handle,) = self.builder.add(placeholder, (shape, kind.dtype, kind.device), [kind])
            self.builder.handles.add(handle.name)
            self.bind(wrapper, handle)

    def add_number(self, number: int | float, name: str) -> Any:
        """Declare an outside number, and give the symbolic one to use in its place."""
        if type(number) is float:
            return SymbolicFloat(self.symbols, self._input(ScalarType(float), name), number)
        size = self.symbols.for_input("n", int(number))
        self._input(ScalarType(int, size), name)
        return SymbolicInt(self.symbols, size, number)

    def add_object(self, thing: object, name: str) -> None:
        self._objects[identity_of(thing)] = (thing, self._input(ObjectType(), name))

    def _input(self, kind: Type, name: str) -> Value:
        value = self.builder.input(kind, name)
        self._names[value.name] = value.name
        self.builder.origins[value.name] = len(self.builder.inputs) - 1
        return value

    def knows(self, thing: Any) -> bool:
        return self._tensors.get(thing) is not None or identity_of(thing) in self._objects

    def is_input(self, tensor: torch.Tensor) -> bool:
        return self._inputs.get(tensor) is not None

    def is_unused_leaf(self, tensor: torch.Tensor) -> bool:
        """Whether the call has made this tensor require grad, and has done nothing with it since."""
        value = self._tensors.get(tensor)
        is_new = value is not None and not value.requires_grad and not self.is_input(tensor)
        return is_new and tensor.requires_grad and is_own_leaf(tensor)

    def bind(self, tensor: torch.Tensor, value: Value) -> None:
        self._tensors.set(tensor, value)
        if is_wrapper_subclass(tensor):
            self.builder.handles.add(value.name)

    def note_requires_grad(self, tensor: torch.Tensor, before: Value) -> None:
        """The flag of a tensor that stood for `before` has just changed."""
        if not tensor.requires_grad:
            self._frozen.set(tensor, before)
            self.append(frozen_alias, (before,), [tensor], aliases=(0,), like=[before])
        elif tracked := self._frozen.get(tensor) or self._thaw(tensor):
            if self.root_of(before) == self.root_of(tracked):
                self.bind(tensor, tracked)
            else:
                self.append(with_data, (before, tracked), [tensor], aliases=(0,), like=[before])

    def root_of(self, value: Value) -> Value:
        """The value that owns the memory of this one."""
        while made := self.builder.views.get(value.name):
            node, position = made
            value = node.args[node.aliases[position] or 0]
        return value

    def _thaw(self, tensor: torch.Tensor) -> Value | None:
        """Have the graph take this input with its flag set. None if it is no input: its next use makes it a leaf."""
        if (given := self._inputs.get(tensor)) is None:
            return None
        builder, position = self.builder, self.builder.origins[given.name]
        tracked = builder.inputs[position] = builder.value(evolve(given.tensor, requires_grad=True), given.name)
        frozen = Value(given.name, as_computed(given.type))
        self._thawed[position] = Node(frozen_alias, (tracked,), (frozen,), aliases=(0,))
        builder.origins[tracked.name], builder.views[given.name] = position, (self._thawed[position], 0)
        self._names[tracked.name] = self._names.pop(given.name)
        return tracked

    def name(self, thing: object, name: str) -> None:
        """Name a tensor's value after the user's variable. The first name stays."""
        if isinstance(thing, torch.Tensor) and (value := self._tensors.get(thing)):
            self._names.setdefault(value.name, name)

    def value(self, thing: Any) -> Argument:
        """What stands in the graph for a tensor, a number or a list of them. None if the recording fails on it."""
        try:
            return self.argument(thing) if self.builder.is_open else None
        except Unrecordable as error:
            return self.fail(str(error))

    def argument(self, thing: Any, detach: bool = False) -> Argument:
        """Like `value`, but it raises. With `detach`, a tensor that requires grad goes through `aten.detach`."""
        kind = type(thing)
        if kind in _CONSTANTS:
            return thing
        if kind is list or kind is tuple or kind is torch.Size:
            return tuple([self.argument(item, detach) for item in thing])
        if kind in numbers.SYMBOLIC:
            return numbers.as_argument(thing) if thing.symbols is self.symbols else thing.specialize()
        if kind in numbers.WRAPPED and type(thing.node) is NumberNode:
            return self.argument(thing.node.number)
        if isinstance(thing, torch.Tensor):
            value = self._tensor(thing)
            return self._detach(value) if detach and thing.requires_grad else value
        if identity_of(thing) not in self._objects and is_graph_object(thing):
            self.discover(thing)
        if identity_of(thing) not in self._objects:
            raise Unrecordable(f"an op takes a {kind.__name__} of unknown origin")
        return self._objects[identity_of(thing)][1]

    def _tensor(self, tensor: torch.Tensor) -> Value:
        value = self._tensors.get(tensor)
        if value is None and is_wrapper(tensor):
            self.discover(tensor)  # which fails the recording, unless the call has made this wrapper
            return self._tensor(unwrap(tensor)[0])
        if value is None:
            self.discover(tensor)
            if is_wrapper_subclass(tensor) and not self.knows(tensor):  # native code has made it
                self.add_handle(tensor, tuple(tensor.shape))
            elif not self.knows(tensor):
                require_plain(tensor)
            value = self._tensors.get(tensor)
        if value is None:
            raise Unrecordable("a tensor of unknown origin is used")
        if tensor.requires_grad and not value.requires_grad and is_own_leaf(tensor):
            # `requires_grad_()` never reaches the dispatcher, so it is noticed at the tensor's next use.
            if self.is_input(tensor):
                raise Unrecordable("an input is made to require grad")
            (value,) = self.append(leaf, (value,), [tensor], aliases=(0,), like=[value])
        return value

    def _detach(self, value: Value) -> Value:
        if value.name not in self._detached:
            kind = value.tensor
            kind = TensorType(kind.dtype, kind.shape, kind.strides, kind.device)
            (self._detached[value.name],) = self.builder.add(aten.detach.default, (value,), [kind], aliases=(0,))
        return self._detached[value.name]

    def shape(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """The tensor's sizes, symbolic where the graph's are."""
        value = self.value(tensor)
        if value is None:
            return tuple(tensor.shape)
        return tuple([numbers.from_size(self.symbols, value.shape[axis]) for axis in unwrap(tensor)[1]])

    def strides(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        value = self.value(tensor)
        if value is None:
            return tensor.stride()
        if is_wrapper_subclass(tensor) and not self.is_input(tensor):
            self.specialize(tensor)
            return tensor.stride()
        pairs = zip([value.strides[axis] for axis in unwrap(tensor)[1]], tensor.stride(), strict=True)
        return tuple(
            numbers.from_size(self.symbols, dim) if self.symbols.hint(dim) == real else real for dim, real in pairs
        )

    def specialize(self, thing: Any) -> Any:
        """Serve only the present values of these numbers, or sizes of these tensors. Returns the plain values."""
        if isinstance(thing, torch.Tensor):
            specialize_symbols(self.symbols, (self.value(thing),))
        elif type(thing) in (tuple, list):
            for item in thing:
                self.specialize(item)
        return numbers.map_numbers(thing, lambda number: number.specialize())

    def output(self, thing: Any) -> int:
        """Make a tensor or symbolic number an output, and give its position."""
        self._refuse_wrappers([thing], "outlives the call")
        value = self.value(thing)
        if value is None:
            return 0
        if type(value) is not Value:
            if value not in self._size_outputs:
                self._size_outputs[value] = self.builder.compute("int", (value,), int, value)
            value = self._size_outputs[value]
        return self._outputs.setdefault(value, len(self._outputs))

    def append(
        self,
        op: Op,
        args: Sequence[Argument],
        results: Sequence[Any],
        effect: Effect = Effect.NONE,
        writes: tuple[int, ...] = (),
        aliases: tuple[int | None, ...] = (),
        like: Sequence[Value | None] = (),
    ) -> tuple[Value, ...]:
        """Add a node whose results were these real tensors or objects. The tensors' shapes are those of `like`."""
        self._refuse_wrappers(results, f"goes through {op}")
        types = [self._type_like(result, like[at] if like else None) for at, result in enumerate(results)]
        outputs = self.builder.add(op, tuple(args), types, effect, writes, aliases)
        for result, output in zip(results, outputs, strict=True):
            if output.is_tensor:
                self.bind(result, output)
            else:
                self._objects[identity_of(result)] = (result, output)
        return outputs

    def _refuse_wrappers(self, things: Sequence[Any], what: str) -> None:
        """A wrapper's value is that of the plain tensor inside it."""
        if any(isinstance(thing, torch.Tensor) and is_wrapper(thing) for thing in things):
            self.fail(f"a tensor from inside a torch.func transform {what}")

    def _type_like(self, tensor: Any, model: Value | None) -> Type:
        if not isinstance(tensor, torch.Tensor):
            return ObjectType()
        if model is not None and model.name in self.builder.handles:
            return evolve(model.tensor, requires_grad=tensor.requires_grad)
        real = TensorType.of(tensor)
        fitted = None if model is None else fit(self.symbols, real, model.shape, model.strides)
        if fitted is None:
            specialize_symbols(self.symbols, (model,))
        return fitted or real

    def finish(self, name: str = "graph") -> Graph:
        if self.failure is not None:
            raise Unrecordable(str(self.failure), self.failure.source, self.failure.transient)
        self.builder.is_open = False
        nodes = (*self._thawed.values(), *self.builder.nodes)
        graph = Graph(name, tuple(self.builder.inputs), nodes, tuple(self._outputs))
        graph = _with_final_types(graph, self.symbols, self._names)
        self.conditions = tuple(fact for fact in graph.assumptions if self.symbols.is_known(fact.size))
        return check_assumptions(graph)


def _with_final_types(graph: Graph, symbols: Symbols, names: Mapping[str, str]) -> Graph:
    """Rebuild the graph with the user's names, and without the symbols that were eliminated after a value was typed."""
    builder = Builder(graph.name)
    final: dict[str, Value] = {}

    def define(values: Iterable[Value]) -> tuple[Value, ...]:
        for value in values:
            new = builder.value(symbols.current_type(value.type), names.get(value.name, value.name))
            final[value.name] = value if new == value else new  # what is unchanged takes no more memory
        return tuple([final[value.name] for value in values])

    inputs = define(graph.inputs)
    for node in graph.nodes:
        args = _final(node.args, final, symbols)
        effects = node.effect, node.writes, node.aliases
        new = Node(node.op, args, define(node.outputs), node.source, *effects, saves=node.saves)
        builder.append(node if (new.args, new.outputs) == (node.args, node.outputs) else new)
    return Graph(builder.name, inputs, tuple(builder.nodes), _final(graph.outputs, final, symbols), symbols.facts)


def _final(argument: Argument, values: Mapping[str, Value], symbols: Symbols) -> Argument:
    kind = type(argument)
    if kind is Value:
        return values[argument.name]
    if kind is tuple:
        return tuple([_final(part, values, symbols) for part in argument])
    return symbols.current(argument) if kind is Size else argument
