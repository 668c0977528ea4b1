"""Read and write the dicts, lists, deques and sets that a call shares with the outside world.

Guards describe a container as it was at entry, and only as far as the call looked: appending to a list guards nothing.
"""

import gc
from collections import OrderedDict, deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from sferic.frontends.bytecode.deferred import current_value
from sferic.frontends.bytecode.outside import Outside, SideEffect, increment
from sferic.frontends.guards.boundary import GuardKind
from sferic.frontends.guards.paths import MISSING, AccessPath, Attribute, CallResult, Constant, Item

_BASES = (OrderedDict, dict, list, deque, set)
_UNREAD = object()


def builtin_base(container: Any) -> Any:
    """The builtin class whose methods really hold the container's items."""
    return next(base for base in (*_BASES, tuple, frozenset) if issubclass(type(container), base))


def proxied_mapping(proxy: Any) -> Any:
    """The mapping that a `mappingproxy` shows."""
    return gc.get_referents(proxy)[0]


def raw_items(container: Any) -> tuple[Any, ...]:
    """A container's items or keys, read without any method of a subclass."""
    return tuple(builtin_base(container).__iter__(container))


def _add_to_item(setter: Callable[..., None], owner: Any, mapping: Any, key: Any, amount: int) -> None:
    if owner is mapping and type(mapping) is dict:
        mapping[key] += amount  # with no call between the read and the write, where another thread could come in
    else:
        setter(owner, key, dict.__getitem__(mapping, key) + amount)


class SharedContainer:
    """What the call has read from one outside container, and written to it."""

    def __init__(self, real: Any, path: AccessPath) -> None:
        self.real = real
        self.path = path
        self.base = builtin_base(real)
        self.is_exact = type(real) is self.base
        self.known: dict[Any, Any] = {}  # the items read or written one by one
        self.before: tuple[Any, ...] | None = None  # the items or keys at entry, once there is a write
        self.written: set[Any] = set()
        self.displaced: dict[Any, Any] = {}  # what each written key had held, if the call had read that
        self.appended: list[Any] = []
        self.popped = 0  # how many of the items at entry are gone, all from one end
        self.pops_front = False
        self.free_key: Any = None  # a changing key that was written, and that nothing has depended on since
        # Once it is read whole: the container, or if it should hold symbolic values, a `shadow` that does.
        self.view: Any = None
        self.is_iterated = False
        self.is_changed_natively = False  # by a method, so that `written` may lack some keys
        self.was_empty: bool | None = None
        self.is_probed = False  # the call depends on more of it than the items in `known`

    def shadow(self, items: Any) -> Any:
        """A copy that stands in for the container, to hold symbolic values, which the real one must never hold."""
        return deque(items, self.real.maxlen) if self.base is deque else self.base(items)


class Containers:
    """Operations on containers, with their guards and effects. On a fresh container each just does the operation."""

    def __init__(self, outside: Outside) -> None:
        self.outside = outside
        self.shared: dict[int, SharedContainer] = {}

    def find(self, container: Any) -> SharedContainer | None:
        shared = self.shared.get(id(container))
        if shared is None and (path := self.outside.paths.get(id(container))) and isinstance(container, _BASES):
            shared = self.shared[id(container)] = SharedContainer(container, path)
        if shared is not None and shared.free_key is not None:
            key, shared.free_key = shared.free_key, None
            self.outside.specialize(key)
        return shared

    def get(self, mapping: Any, key: Any) -> Any:
        """A dict's value for a key, or MISSING."""
        shared = self.find(mapping)
        if shared is None:
            return dict.get(mapping, key, MISSING)
        if shared.view is None:
            value = shared.known.get(key, _UNREAD)
            if value is not _UNREAD:
                return value
            if type(key) is str or self.outside.operand(key):
                return self._read_value(shared, key)
        return dict.get(self.read_all(mapping), key, MISSING)

    def has(self, container: Any, key: Any) -> bool:
        """Whether a dict or a set holds a key. The value isn't read."""
        shared = self.find(container)
        if shared is not None and shared.view is None and key not in shared.known:
            if shared.is_exact and self.outside.operand(key):
                self.outside.guard(GuardKind.HAS if key in container else GuardKind.LACKS, shared.path, self._key(key))
                shared.is_probed = True
            elif shared.base is set:
                self.read_all(container)
            else:
                self.get(container, key)
        return bool(builtin_base(container).__contains__(container, key))

    def _key(self, key: Any) -> Any:
        return key if type(key) in (str, int) else self.outside.operand(key)

    def _read_value(self, shared: SharedContainer, key: Any) -> Any:
        value = dict.get(shared.real, key, MISSING)
        # A defaultdict or another subclass could answer a missing key by changing itself.
        if not shared.is_exact:
            operands: Any = (shared.path, self.outside.operand(key), Constant(MISSING))
            value = self.outside.read(CallResult(dict.get, operands), value)
        elif value is MISSING:
            self.outside.guard(GuardKind.LACKS, shared.path, self._key(key))
        else:
            value = self.outside.read(Item(shared.path, self._key(key)), value)
        shared.known[key] = value
        return value

    def put(self, mapping: Any, key: Any, value: Any, through: tuple[Any, Any] | None = None) -> None:
        """Set a dict's value, or with MISSING, delete it. `through` is a method and an owner that must do the write."""
        base = OrderedDict if isinstance(mapping, OrderedDict) else dict
        method, owner = through or (base.__delitem__ if value is MISSING else base.__setitem__, mapping)
        args = () if value is MISSING else (value,)
        shared = self.find(mapping)
        if shared is None:
            method(owner, key, *args)
            return
        if value is MISSING:
            self.has(mapping, key)
        if shared.view is None and self.outside.operand(key) is None:
            self.read_all(mapping)
        self._note_write(shared, of_class=owner if through else None)
        self._prepare_to_store(shared, value)
        if key not in shared.written:
            shared.displaced[key] = shared.known.get(key)
        if value is MISSING:  # storing it again would move it to the end
            shared.displaced.pop(key, None)
        method(owner, key, *map(current_value, args))
        if amount := increment(shared.known.get(key) if shared.view is None else None, value):
            self.outside.add_effect(_add_to_item, method, owner, mapping, key, amount)
        else:
            self.outside.add_effect(method, owner, key, *args)
        shared.written.add(key)
        shared.known[key] = value
        if shared.view is not None and shared.view is not mapping:
            (base.__delitem__ if value is MISSING else base.__setitem__)(shared.view, key, *args)

    def put_with_free_key(self, shared: SharedContainer, key: Any, value: Any) -> None:
        """`put`, for a key that changes. It is specialized only if the call comes back to this dict."""
        method, args = (shared.base.__delitem__, ()) if value is MISSING else (shared.base.__setitem__, (value,))
        plain = current_value(key)
        self._note_write(shared)
        method(shared.real, plain, *map(current_value, args))
        self.outside.add_effect(method, shared.real, key, *args)
        shared.written.add(plain)
        shared.known[plain], shared.free_key = value, key

    def _note_write(self, shared: SharedContainer, of_class: type | None = None) -> None:
        if shared.before is None:
            shared.before = raw_items(shared.real)
            if self.outside.rehearsal:
                self.outside.rehearsal.before_change(shared.real, shared.base, of_class)

    def _prepare_to_store(self, shared: SharedContainer, value: Any) -> None:
        """Get ready to store a value that may be symbolic, which the real container must never hold."""
        if shared.view is shared.real and current_value(value) is not value:
            if shared.is_iterated:
                self.outside.specialize(value)  # a live iterator would find it in the real container
            else:
                is_dict = isinstance(shared.real, dict)
                shared.view = shared.shadow(shared.base.items(shared.real) if is_dict else raw_items(shared.real))

    def read_all(self, container: Any, to_iterate: bool = False) -> Any:
        """The container, or its shadow, with every item guarded: native code may take items out of it."""
        shared = self.find(container)
        if shared is None:
            return container
        if shared.view is None:
            shared.view = self._read_whole(shared)
        shared.is_iterated |= to_iterate
        return shared.view

    def _read_whole(self, shared: SharedContainer) -> Any:
        outside, real = self.outside, shared.real
        shared.is_probed = True
        before = raw_items(real) if shared.before is None else shared.before
        if shared.base in (list, deque):
            path = shared.path if type(real) is list else CallResult(raw_items, (shared.path,))
            outside.guard(GuardKind.LENGTH, path, len(before))
            if shared.base is deque:
                outside.attribute(real, "maxlen")
            first = shared.popped * shared.pops_front
            kept = range(first, first + len(before) - shared.popped)
            items = [self._read_item(shared, path, index, before[index]) for index in kept]
            items += shared.appended
            return real if all(current_value(item) is item for item in items) else shared.shadow(items)
        if before:
            outside.read(CallResult(tuple if shared.is_exact else raw_items, (shared.path,)), before, may_vary=False)
            outside.note_identity(before)
        else:
            outside.guard(GuardKind.TRUTH, self._length(shared, bare=True), False)
        if shared.base is set:
            return real
        pairs = [(key, self.get(real, key)) for key in raw_items(real)]
        return real if all(current_value(value) is value for _, value in pairs) else shared.shadow(pairs)

    def _read_item(self, shared: SharedContainer, path: AccessPath, index: int, item: Any) -> Any:
        if index not in shared.known:
            shared.known[index] = self.outside.read(Item(path, index), item)
        return shared.known[index]

    def _length(self, shared: SharedContainer, bare: bool = False) -> AccessPath:
        shared.is_probed = True
        if shared.is_exact:
            return shared.path if bare else CallResult(len, (shared.path,))
        return CallResult(shared.base.__len__, (shared.path,))

    def item(self, sequence: Any, index: int) -> Any:
        """An item of a list, or MISSING if the list must be read whole."""
        shared = self.find(sequence)
        if shared is None or shared.view is not None or shared.popped or type(sequence) is not list:
            return MISSING
        added = len(shared.appended)
        if -added <= index < 0:
            return shared.appended[index]
        if -len(sequence) <= index < len(sequence) - added:
            return self._read_item(shared, shared.path, index + added * (index < 0), sequence[index])
        return MISSING

    def length(self, container: Any) -> Any:
        """A container's length, which turns symbolic for a list that grows from call to call."""
        shared = self.find(container)
        if shared is None or shared.view is not None:
            return builtin_base(container).__len__(container)
        if shared.written or (shared.appended and shared.base is deque):
            return shared.base.__len__(self.read_all(container))
        path, values = self._length(shared), self.outside.values
        growth = len(shared.appended) - shared.popped
        if path not in values:
            values[path] = self.outside.read(path, shared.base.__len__(container) - growth)
        return values[path] + growth

    def is_empty(self, container: Any) -> bool:
        shared = self.find(container)
        if shared is None or shared.view is not None or shared.before is not None:
            return not self.length(container)
        if shared.was_empty is None:
            shared.was_empty = not shared.base.__len__(container)
            self.outside.guard(GuardKind.TRUTH, self._length(shared, bare=True), not shared.was_empty)
        return shared.was_empty

    def holds_empty(self, mapping: Any, key: str) -> bool:
        """Whether a dict's value is an empty dict. One guard says so, where reading the value would take two."""
        shared, value = self.find(mapping), dict.get(mapping, key)
        if not isinstance(value, dict):
            return False
        if shared is None or value or key in shared.known or id(value) in self.outside.paths:
            return self.is_empty(self.get(mapping, key))
        self.outside.guard(GuardKind.TRUTH, Item(shared.path, key), False)
        return True

    def append(self, sequence: Any, value: Any) -> None:
        shared = self.find(sequence)
        method = builtin_base(sequence).append
        if shared is None or shared.view is not None:
            self.change(method, sequence, value)
            return
        self._note_write(shared)
        shared.appended.append(value)
        method(sequence, current_value(value))
        self.outside.add_effect(method, sequence, value)

    def pop(self, method: Any, sequence: Any, *index: Any) -> Any:
        """`pop` or `popleft`. Taking from one end guards only the item that is taken, and not the length."""
        shared = self.find(sequence)
        is_front = method is deque.popleft or index == (0,)
        is_at_end = not index or (method is list.pop and index in ((0,), (-1,)))
        if shared is None or shared.view is not None or shared.appended or not (is_at_end and shared.is_exact):
            return self.change(method, sequence, *index)
        if not sequence or (shared.popped and shared.pops_front != is_front):
            return self.change(method, sequence, *index)
        self._note_write(shared)
        position = shared.popped if is_front else -1 - shared.popped
        item = self._read_item(shared, shared.path, position, method(sequence, *index))
        shared.popped, shared.pops_front = shared.popped + 1, is_front
        self.outside.add_effect(method, sequence, *index)
        return item

    def change(self, method: Callable[..., Any], container: Any, *args: Any) -> Any:
        """Call a C method that changes a container, and that neither calls back nor keeps a list that it is given."""
        shared = self.find(container)
        if shared is None:
            return method(container, *args)
        self.read_all(container)
        self._note_write(shared)
        shared.is_changed_natively = True
        self._prepare_to_store(shared, args)
        result = method(container, *map(current_value, args))
        self.outside.add_effect(method, container, *args)
        if shared.view is not container:
            shadow_result = method(shared.view, *args)
            result = container if result is container else shadow_result
        return result

    def of_class(self, cls: type) -> Any:
        """A class's own namespace."""
        namespace = proxied_mapping(type.__dict__["__dict__"].__get__(cls))
        if id(cls) not in self.outside.fresh_identities and id(namespace) not in self.outside.paths:
            self.outside.register(Constant(namespace, cls.__name__), namespace)
        return namespace

    def of_instance(self, owner: Any, namespace: Any, plainly: bool) -> Any:
        """Note an object's `__dict__`, which guards can read `plainly` unless the class hooks attribute access."""
        if (base := self.outside.path_of(owner)) is not None:
            path: AccessPath
            if type(base) is Constant and isinstance(owner, ModuleType):
                path = Constant(namespace, str(namespace.get("__name__")))
            elif plainly:
                path = Attribute(base, "__dict__")
            else:
                path = CallResult(object.__getattribute__, (base, Constant("__dict__")))
            self.outside.register(path, namespace)
        return namespace

    def lasting_effects(self) -> list[SideEffect]:
        """The effects, but for those that replace a dict's tensor and then put it back, as `functional_call` does."""
        restored = {
            (id(shared.real), key)
            for shared in self.shared.values()
            for key, old in shared.displaced.items()
            if isinstance(old, Tensor) and shared.known[key] is old and not shared.is_changed_natively
        }
        setters = (dict.__setitem__, OrderedDict.__setitem__)
        return [
            effect
            for effect in self.outside.effects
            if not (restored and effect.function in setters and (id(effect.args[0]), effect.args[1]) in restored)
        ]

    def guard_aliases(self) -> None:
        """A container that is written to must stay distinct from those in which the call would have seen the write."""
        written = [shared for shared in self.shared.values() if shared.before is not None]
        for family in (dict, list, deque, set):
            changed = [shared for shared in written if issubclass(shared.base, family)]
            keys = {key for shared in changed for key in shared.written}
            anywhere = family is not dict or any(each.view is not None or each.free_key is not None for each in changed)
            self.outside.keep_distinct(
                shared.path
                for shared in self.shared.values()
                if changed and issubclass(shared.base, family)
                if anywhere or shared.is_probed or not keys.isdisjoint(shared.known)
            )
