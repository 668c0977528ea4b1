"""Programs that between them reach every opcode. Odd code is the point here."""
# ruff: noqa

import contextlib
import dataclasses
import sys
import types

_TOTAL = 0


def _raises(function):
    try:
        function()
    except Exception as error:
        return type(error), str(error)


def arithmetic():
    a, b = 13, 5
    results = [a + b, a - b, a * b, a / b, a // b, a % b, a**b, a << b, a >> 1, a & b, a | b, a ^ b, -a, +a, ~a, not a]
    a += b; a -= 1; a *= 2; a //= 3; a %= 7; a **= 2; a <<= 1; a >>= 1; a &= 255; a |= 2; a ^= 9; a /= 2  # fmt: skip
    return results, a, a < b, a <= b, a == b, a != b, a > b, a >= b, 1 < b < 9, a is b, a is not None, a or b, a and b


class _Number:
    def __init__(self, name):
        self.name = name

    def __add__(self, other):
        return NotImplemented if isinstance(other, str) else f"{self.name} add"

    def __radd__(self, other):
        return f"{self.name} radd"

    def __imatmul__(self, other):
        return "imatmul"

    def __lt__(self, other):
        return f"{self.name} lt"

    def __neg__(self):
        return "neg"

    def __index__(self):
        return 2


class _Derived(_Number):
    def __radd__(self, other):
        return "derived radd"

    def __gt__(self, other):
        return "derived gt"


def operator_protocols():
    a, b = _Number("a"), _Derived("b")
    c = a
    c @= b
    results = a + 1, 1 + a, a + b, b + a, [1] + a, a < b, 3 > a, a == b, a != a, -a, c, [0] * a, a * "x", "abc"[a]
    return results, [_raises(f) for f in (lambda: a + "", lambda: a >= 1, lambda: ~a, lambda: [1] + 1, lambda: a**a)]


def displays():
    a, b = [1, 2, 3], {"x": 1}
    long = [*a, *range(2), 9], (*a, 0), {*a, 7}, {**b, "y": 2}, {"p": a[0], "q": a[1]}, {a[0]: 1}, {a[1], a[2]}
    return long, [i * i for i in a if i != 2], {i: -i for i in a}, {i % 2 for i in a}, tuple(i for i in a), {1, 2, 3}


def subscripts():
    a, start, stop = list(range(8)), 1, 3
    a[start:stop] = [9]
    a[0] = a[-1]
    del a[2], a[::3]
    return a, a[start:], a[::-stop], a[start:stop], 9 in a, 4 not in a, _raises(lambda: a[20]), _raises(lambda: stop[0])


def unpacking():
    (a, b), *middle, c = [(1, 2), 3, 4, 5]
    a, b = b, a

    def few():
        x, y, z = middle

    def many():
        (x,) = iter(middle)

    def starred():
        x, y, z, *rest = middle

    def scalar():
        x, y = c

    return a, b, middle, c, [_raises(f) for f in (few, many, starred, scalar, lambda: [*c], lambda: {**c})]


def strings():
    value, width = 3.14159, 8
    return (
        f"{value:{width}.2f}|{value!r}|{'é'!a}|{value!s:>9}|{width}",
        "%s %d" % ("a", 2),
        "{0} {k.real}".format(1, k=2),
    )


def loops():
    seen = []
    for i in range(5):
        if i == 1:
            continue
        if i == 3:
            break
        seen.append(i)
    else:
        seen.append("never")
    while (i := i - 1) > 0:
        seen.append(i)
    else:
        seen.append("done")
    pending = [None, None, 1, 1, None]
    while pending.pop(0) is None:
        pass
    while pending.pop(0) is not None:
        pass
    done = False
    while not done:
        done = True
    if i is None:
        seen.append(None)
    if i is not None:
        seen.append(i)
    return seen


def variables():
    global _TEMPORARY
    _TEMPORARY = 4
    kept = _TEMPORARY
    del _TEMPORARY
    gone = cell = 1
    del gone

    def unbound():
        if kept == 0:
            late = 1
        return late

    def reader():
        return cell

    del cell
    return kept, _raises(unbound), _raises(reader), _raises(lambda: _TEMPORARY), sorted(locals())


def closures():
    def counter(start):
        def step(by=1):
            nonlocal start
            start += by
            return start

        return step

    first, second = counter(0), counter(10)
    return first(), first(by=5), second(), [f() for f in [lambda: i for i in range(3)]]


def calling_conventions():
    def f(a: int, b=2, /, c=3, *rest, d, e=5, **named) -> tuple:
        return a, b, c, rest, d, e, named

    good = f(1, d=4), f(*range(6), **{"d": 0, "a": 1}), f(1, c=0, d=1, z=2), f(*[1], 2, **{"d": 1}, **{"e": 2})
    bad = lambda: f(), lambda: f(1, 2, 3, c=1, d=1), lambda: f(1, d=1, **{"d": 2}), lambda: f(*1), lambda: f(**1)
    return (
        good,
        max(*[1, 2]),
        [_raises(call) for call in (*bad, lambda: f(1, **{1: 2}), lambda: (1)())],
        f.__annotations__,
    )


def decorators():
    def twice(function):
        return lambda *args: function(function(*args))

    @twice
    @twice
    def increment(x):
        return x + 1

    return increment(0)


def recursion():
    def depth(n):
        return 0 if n == 0 else 1 + depth(n - 1)

    return depth(300)


def exceptions():
    log = []
    for kind in (KeyError, ValueError, None):
        try:
            try:
                if kind:
                    raise kind("boom")
            except KeyError as error:
                log.append(repr(error))
                raise TypeError from error
            except (OSError, ValueError):
                log.append(sys.exc_info()[0])
                try:
                    raise
                except ValueError:
                    1 / 0
            else:
                log.append("else")
            finally:
                log.append("finally")
        except Exception as error:
            log.append((type(error), type(error.__cause__), type(error.__context__), error.__suppress_context__))

    def overridden():
        try:
            return 1
        finally:
            return 2

    def check():
        assert not log, "the log isn't empty"

    def wrong():
        raise 3

    return log, overridden(), _raises(check), _raises(wrong), sys.exception()


def exception_groups():
    log = []
    try:
        try:
            raise ExceptionGroup("all", [ValueError(1), KeyError(2), OSError(3)])
        except* ValueError as group:
            log.append(len(group.exceptions))
        except* KeyError:
            log.append("key")
    except ExceptionGroup as rest:
        log.append([type(error) for error in rest.exceptions])
    try:
        raise ValueError
    except* ValueError as group:
        log.append(type(group))
    return log


class _Manager:
    def __init__(self, log, swallows):
        self.log, self.swallows = log, swallows

    def __enter__(self):
        self.log.append("enter")
        return 7

    def __exit__(self, kind, error, traceback):
        self.log.append(kind)
        return self.swallows

    async def __aenter__(self):
        return self.__enter__()

    async def __aexit__(self, *details):
        return self.__exit__(*details)


def context_managers():
    log = []

    @contextlib.contextmanager
    def catching():
        try:
            yield "inside"
        except KeyError:
            log.append("caught")

    with _Manager(log, True) as value, _Manager(log, False):
        raise ValueError
    with catching() as word, _Manager(log, False):
        {}[word]
    with _Manager(log, False):
        log.append(value)
    return log


def generators():
    log = []

    def inner():
        try:
            log.append((yield 1))
            yield 2
        except KeyError:
            yield "recovered"
        except OSError:
            return "ended by a throw"
        finally:
            log.append("inner closed")
        return "result"

    def outer():
        log.append((yield from inner()))
        yield from [8, 9]

    def leaks():
        yield next(iter(()))

    a, b, c, d, e = outer(), outer(), outer(), outer(), outer()
    log += [next(a), a.send("sent"), *a, next(b), b.throw(KeyError()), next(c), c.close(), next(d), d.throw(OSError)]
    log += [next(e), _raises(lambda: e.throw(ValueError("through"))), next(e, "spent"), _raises(lambda: list(leaks()))]
    return log, isinstance(a, types.GeneratorType), list(b), list(d)


def coroutines():
    log = []

    @types.coroutine
    def pause(value):
        return (yield value)

    class Awaitable:
        def __await__(self):
            return (yield "awaited")

    async def numbers():
        for i in range(2):
            log.append(await pause(i))
            yield i

    async def main():
        async with _Manager(log, True) as value:
            log.append(await Awaitable())
            raise KeyError
        async with _Manager(log, False):
            return value, [i async for i in numbers()]

    coroutine, step = main(), None
    try:
        while True:
            step = ("reply", coroutine.send(step))
    except StopIteration as stop:
        return log, stop.value


@dataclasses.dataclass
class _Point:
    x: int
    y: int


def patterns():
    def describe(value):
        match value:
            case 0 | None:
                return "nothing"
            case [first, *rest] if rest:
                return first, rest
            case {"kind": kind, **others}:
                return kind, others
            case _Point(0, y=y):
                return "on the axis", y
            case int(number) | float(number):
                return number
            case str():
                return "text"
            case _:
                return "other"

    return [describe(v) for v in (0, (1, 2), [1], {"kind": 1, "b": 2}, {}, _Point(0, 3), _Point(1, 3), 2.5, "ab")]


class _Descriptor:
    def __get__(self, owner, cls):
        return "class" if owner is None else owner.__dict__.get("stored", "default")

    def __set__(self, owner, value):
        owner.__dict__["stored"] = value * 2


class _Base:
    field = _Descriptor()

    def greet(self):
        return ["base"]

    @classmethod
    def make(cls):
        return cls()

    @staticmethod
    def fixed():
        return "static"

    def __getattr__(self, name):
        if name.startswith("auto"):
            return name
        raise AttributeError(name)


class _Left(_Base):
    def greet(self):
        return ["left", *super().greet()]

    @property
    def broken(self):
        return self.absent


class _Right(_Base):
    def greet(self):
        return ["right", *super(_Right, self).greet()]


class _Diamond(_Left, _Right):
    @classmethod
    def make(cls):
        return super().make()

    @property
    def size(self):
        return self._size

    @size.setter
    def size(self, value):
        self._size = value + 1


class _Slotted:
    __slots__ = ("a", "b")


def attributes():
    thing, slotted = _Diamond.make(), _Slotted()
    thing.field, thing.size, thing.plain, slotted.a = 2, 3, 4, 5
    del thing.plain
    errors = (
        lambda: thing.plain,
        lambda: slotted.b,
        lambda: setattr(slotted, "c", 1),
        lambda: setattr(thing, "broken", 1),
    )
    values = thing.greet(), thing.field, _Diamond.field, thing.size, thing.fixed(), thing.automatic, slotted.a
    return values, vars(thing), hasattr(thing, "broken"), [_raises(f) for f in (*errors, lambda: _Base.nothing)]


def class_statements():
    offset = 10

    class Local(_Base):
        """A class that the function makes."""

        scale: int = 2
        shifted = scale + offset + _TOTAL
        temporary = 1
        del temporary

        def greet(self):
            return [self.shifted, *super().greet()]

    return Local().greet(), Local.__doc__, hasattr(Local, "temporary")


def imports():
    import os.path
    from collections import abc
    from math import pi as circle

    def missing():
        import no_such_module_anywhere

    def missing_name():
        from math import nothing

    return os.path.basename("a/b"), abc.Sized.__name__, circle, _raises(missing), _raises(missing_name)[0]


def iteration_protocols():
    class Countdown:
        def __init__(self):
            self.left = 3

        def __iter__(self):
            return self

        def __next__(self):
            self.left -= 1
            if self.left < 0:
                raise StopIteration
            return self.left

    class Indexed:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return [5, 6, 7][index]

    return list(Countdown()), [i for i in Indexed()], 6 in Indexed(), list(reversed(Indexed())), bool(Indexed())


def extended_arguments():
    return _LONG()


_LONG = eval("lambda x=1: [" + ", ".join(f"x + {i}.5" for i in range(300)) + "] if x else None")
