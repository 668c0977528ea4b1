"""Finding, in a Triton kernel's source, which of its pointers it may write through.

Each variable gets the set of parameters that it may be computed from, whichever branches are taken. What is loaded from
memory is computed from none. A pointer that reaches a function which can't be read counts as written.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

from attrs import define, field

from sferic.ir.errors import reraise_interruption
from sferic.ir.ops.triton_kernels import layers

Parameters: TypeAlias = frozenset[str]

_NONE: Parameters = frozenset()
_LOADS = ("load", "load_tensor_descriptor")
_STORES = ("store", "scatter", "atomic_")  # prefixes
_PRINTS = ("print", "device_print", "breakpoint")
_FOREIGN_CODE = ("inline_asm_elementwise", "extern_elementwise", "map_elementwise", "reduce", "associative_scan")
_PURE_BUILTINS = ("range", "min", "max", "abs", "len", "int", "float", "bool", "isinstance", "hasattr")
_PURE_METHODS = ("to", "cast", "advance", "reshape", "view", "broadcast_to", "expand_dims", "permute", "trans")
_OF_THE_TYPE = ("dtype", "type", "shape")


@define
class PointerUse:
    """What a function does with its parameters."""

    written: Parameters = _NONE
    returned: Parameters = _NONE
    addresses: set[Parameters] = field(factory=set)  # for each load or store, what its address is computed from
    has_other_effects: bool = False  # it prints, or its source can't be followed


def pointer_use(kernel: Any, known: dict[FunctionType, PointerUse]) -> PointerUse:
    """`known` holds the answers for the functions that have been read already."""
    *_, decorated, function = layers(kernel)
    if function not in known:
        known[function] = PointerUse(has_other_effects=True)  # what a recursive call finds
        try:
            tree = ast.parse(getattr(decorated, "src", None) or textwrap.dedent(inspect.getsource(function)))
        except (OSError, SyntaxError) as error:
            reraise_interruption(error)
            return known[function]
        if isinstance(definition := tree.body[0], ast.FunctionDef):
            known[function] = _Reader(function, known).read(definition)
    return known[function]


def _union(sets: Iterable[Parameters]) -> Parameters:
    return _NONE.union(*sets)


class _Reader:
    def __init__(self, function: FunctionType, known: dict[FunctionType, PointerUse]) -> None:
        self.known = known
        code = function.__code__
        self.scope = vars(builtins) | function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        self.scope.update(dict.fromkeys(code.co_varnames + code.co_cellvars))
        self.variables: dict[str, Parameters] = defaultdict(frozenset)
        self.variables.update({name: frozenset([name]) for name in inspect.signature(function).parameters})
        self.use = PointerUse()

    def read(self, definition: ast.FunctionDef) -> PointerUse:
        before = None
        while before != self.variables:  # a loop carries values backwards
            before, self.use = dict(self.variables), PointerUse()
            for statement in definition.body:
                self.visit(statement)
        return self.use

    def visit(self, node: ast.AST) -> Parameters:
        """Note what a statement or an expression does, and give what its value is computed from."""
        if isinstance(node, ast.Name):
            return self.variables[node.id]
        if isinstance(node, ast.Call):
            return self.call(node)
        found = {child: self.visit(child) for child in ast.iter_child_nodes(node)}
        match node:
            case ast.Assign(targets, value):
                self.assign(targets, found[value])
            case ast.AugAssign(target, _, value) | ast.NamedExpr(target, value):
                self.assign([target], found[value])
            case ast.For(target, value) | ast.comprehension(target, value):
                self.assign([target], found[value])
            case ast.AnnAssign(target, _, ast.expr() as value):
                self.assign([target], found[value])
            case ast.Return(ast.expr() as value):
                self.use.returned |= found[value]
            case ast.Attribute(_, name) if name in _OF_THE_TYPE:
                return _NONE
            case ast.Global() | ast.Nonlocal() | ast.FunctionDef() | ast.Lambda():
                self.use.has_other_effects = True
        return _union(found.values())

    def assign(self, targets: Iterable[ast.expr], value: Parameters) -> None:
        for name in (node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)):
            self.variables[name] |= value

    def call(self, node: ast.Call) -> Parameters:
        callee, owner = self.resolve(node.func), self.visit(node.func)
        args = [self.visit(arg) for arg in node.args]
        keywords = [(keyword.arg, self.visit(keyword.value)) for keyword in node.keywords]
        given = _union([owner, *args, *(value for _, value in keywords)])
        function = layers(callee)[-1]
        home, name = str(getattr(function, "__module__", "")), getattr(function, "__name__", "")
        if home.startswith("triton.language") and (".extra" not in home or "libdevice" in home):
            address, is_pure = args[0] if args else given, name not in _FOREIGN_CODE
        elif function is not callee and type(function) is FunctionType:
            is_unpacked = any(isinstance(arg, ast.Starred) for arg in node.args) or None in dict(keywords)
            is_unpacked |= bool(function.__code__.co_flags & inspect.CO_VARARGS)
            bound = dict([*zip(inspect.signature(function).parameters, args, strict=False), *keywords])
            inner = pointer_use(callee, self.known)
            return self.inline(inner, {}, given) if is_unpacked else self.inline(inner, bound, _NONE)
        elif callee is None and isinstance(node.func, ast.Attribute):
            name = node.func.attr
            address, is_pure = owner, name in _PURE_METHODS
        else:
            name = name if home == "builtins" else ""
            address, is_pure = given, name in _PURE_BUILTINS
        self.use.has_other_effects |= name in _PRINTS
        if name in _LOADS or name.startswith(_STORES):
            self.use.addresses.add(address)
            self.use.written |= _NONE if name in _LOADS else address
            return _NONE
        self.use.written |= _NONE if is_pure else given
        return given

    def inline(self, inner: PointerUse, bound: dict[Any, Parameters], others: Parameters) -> Parameters:
        """Do what a called function does. `others` stands for each parameter that isn't in `bound`."""

        def outer(parameters: Parameters) -> Parameters:
            return _union(bound.get(name, others) for name in parameters)

        self.use.written |= outer(inner.written)
        self.use.addresses.update(map(outer, inner.addresses))
        self.use.has_other_effects |= inner.has_other_effects
        return outer(inner.returned)

    def resolve(self, node: ast.expr) -> Any:
        """The object that a name such as `tl.store` stands for. None if it is known only as the kernel is built."""
        if isinstance(node, ast.Attribute):
            owner = self.resolve(node.value)
            return getattr(owner, node.attr, None) if isinstance(owner, ModuleType) else None
        return self.scope.get(node.id) if isinstance(node, ast.Name) else None
