"""Translate CPython's bytecode into one instruction set. All differences between Python versions are here."""

import dis
import sys
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from attrs import frozen

from sferic.frontends.guards.paths import Marker

VERSION = sys.version_info[:2]
KNOWN_VERSIONS = ((3, 11), (3, 12), (3, 13), (3, 14))

NULL: Any = Marker("NULL")  # an empty slot, on the stack or among the locals

Instruction = tuple[str, Any]


class UnknownOpcode(Exception):
    """The code holds an instruction that has no translation."""


class Handler(NamedTuple):
    """Where an exception goes from the instructions `start` to `end`, and how much of the stack it keeps."""

    start: int
    end: int
    target: int
    depth: int
    pushes_position: bool


@frozen
class Decoded:
    instructions: tuple[Instruction, ...]
    offsets: tuple[int, ...]  # of each instruction in `co_code`
    handlers: tuple[Handler, ...]
    slots: tuple[str, ...]  # the names of the locals, then of the cells, then of the free variables


JUMPS = ("jump", "jump_if_true", "jump_if_false", "jump_if_none", "jump_if_not_none", "for_iter", "send")
_BINARY = ("add", "and", "floordiv", "lshift", "matmul", "mul", "mod", "or", "pow", "rshift", "sub", "truediv", "xor")
_COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")
_CONVERSIONS = (None, str, repr, ascii)
_FUNCTION_PARTS = {8: "__closure__", 16: "__annotate__", 4: "__annotations__", 2: "__kwdefaults__", 1: "__defaults__"}
_SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)
_PUSH_NULL: Instruction = ("push", NULL)

# Loops and delegations clean up when they end, and a frame gets its free variables when it is made.
_IGNORED = {
    "NOP", "RESUME", "PRECALL", "NOT_TAKEN", "COPY_FREE_VARS", "END_FOR", "END_SEND",
}  # fmt: skip

# These keep their name and their numeric argument.
_KEPT = {
    "COPY", "SWAP", "MAKE_CELL", "BUILD_TUPLE", "BUILD_LIST", "BUILD_SET", "BUILD_MAP", "BUILD_SLICE", "BUILD_STRING",
    "BUILD_CONST_KEY_MAP", "LIST_APPEND", "LIST_EXTEND", "LIST_TO_TUPLE", "SET_ADD", "SET_UPDATE", "MAP_ADD",
    "DICT_UPDATE", "DICT_MERGE", "UNPACK_SEQUENCE", "UNPACK_EX", "IS_OP", "CONTAINS_OP", "TO_BOOL", "UNARY_NOT",
    "GET_ITER", "GET_LEN", "GET_YIELD_FROM_ITER", "GET_AWAITABLE", "GET_AITER", "GET_ANEXT", "END_ASYNC_FOR",
    "ASYNC_GEN_WRAP", "YIELD_VALUE", "CLEANUP_THROW", "RETURN_VALUE", "CALL", "RAISE_VARARGS", "RERAISE",
    "PUSH_EXC_INFO", "POP_EXCEPT", "CHECK_EXC_MATCH", "CHECK_EG_MATCH", "MATCH_CLASS", "MATCH_KEYS", "MATCH_MAPPING",
    "MATCH_SEQUENCE", "LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_FAST_AND_CLEAR", "LOAD_DEREF", "STORE_DEREF",
    "DELETE_DEREF", "LOAD_FROM_DICT_OR_DEREF", "LOAD_LOCALS", "SETUP_ANNOTATIONS", "STORE_SUBSCR", "DELETE_SUBSCR",
    "BINARY_SUBSCR",
}  # fmt: skip

# These keep their name, and get the name that their argument points to.
_NAMED = {
    "STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "STORE_NAME", "DELETE_NAME",
    "LOAD_FROM_DICT_OR_GLOBALS", "IMPORT_NAME", "IMPORT_FROM",
}  # fmt: skip


def _load_global(arg: int, code: CodeType) -> list[Instruction]:
    load = ("load_global", code.co_names[arg >> 1])
    if not arg & 1:
        return [load]
    return [load, _PUSH_NULL] if VERSION >= (3, 13) else [_PUSH_NULL, load]


def _load_attr(arg: int, code: CodeType) -> list[Instruction]:
    if VERSION == (3, 11):
        return [("load_attr", code.co_names[arg])]
    return [("load_attr", code.co_names[arg >> 1]), *[_PUSH_NULL] * (arg & 1)]


def _load_super_attr(arg: int, code: CodeType) -> list[Instruction]:
    return [("call_super", arg & 2), ("load_attr", code.co_names[arg >> 2]), *[_PUSH_NULL] * (arg & 1)]


def _binary_op(arg: int, _: CodeType) -> list[Instruction]:
    in_place, index = divmod(arg, len(_BINARY))
    return [("binary_subscr", 0) if in_place == 2 else ("binary", "i" * in_place + _BINARY[index])]


def _compare_op(arg: int, _: CodeType) -> list[Instruction]:
    if VERSION >= (3, 13):
        compare = "compare", _COMPARISONS[arg >> 5]
        return [compare, ("to_bool", 0)] if arg & 16 else [compare]
    return [("compare", _COMPARISONS[arg >> 4 if VERSION == (3, 12) else arg])]


def _format_value(arg: int, _: CodeType) -> list[Instruction]:
    convert: list[Instruction] = [("convert", _CONVERSIONS[arg & 3])] if arg & 3 else []
    if arg & 4:
        return [("swap", 2), *convert, ("swap", 2), ("format", 0)]
    return [*convert, ("push", ""), ("format", 0)]


def _make_function(arg: int, _: CodeType) -> list[Instruction]:
    flags = arg if VERSION < (3, 13) else 0
    return [("make_function", 0), *[("set_function_part", p) for flag, p in _FUNCTION_PARTS.items() if flags & flag]]


def _call_function_ex(arg: int, _: CodeType) -> list[Instruction]:
    has_keywords = VERSION >= (3, 14) or arg & 1
    return [("call_unpacked", 0)] if has_keywords else [_PUSH_NULL, ("call_unpacked", 0)]


def _intrinsic(arg: int, _: CodeType) -> list[Instruction]:
    ours: dict[int, list[Instruction]] = {
        3: [],  # a StopIteration becomes a RuntimeError as it leaves the real generator
        4: [("async_gen_wrap", 0)],
        5: [("unary", "pos")],
        6: [("list_to_tuple", 0)],
    }
    return ours[arg] if arg in ours else _native("CALL_INTRINSIC_1", arg, 1)


@cache
def _native(name: str, arg: int, operands: int) -> list[Instruction]:
    """Leave to CPython an instruction that only packs its operands into a new object."""
    program = [("RESUME", 0), *[("LOAD_FAST", slot) for slot in range(operands)], (name, arg), ("RETURN_VALUE", 0)]
    code = (lambda a=None, b=None, c=None: (a, b, c)).__code__.replace(
        co_code=bytes(byte for opcode, operand in program for byte in (dis.opmap[opcode], operand))
    )
    return [("native", (FunctionType(code, {}, name, (None,) * 3), operands))]


_REWRITTEN: dict[str, Callable[[int, CodeType], list[Instruction]]] = {
    "POP_TOP": lambda arg, code: [("pop", 0)],
    "POP_ITER": lambda arg, code: [("pop", 0)],
    "PUSH_NULL": lambda arg, code: [_PUSH_NULL],
    "LOAD_CONST": lambda arg, code: [("push", code.co_consts[arg])],
    "LOAD_SMALL_INT": lambda arg, code: [("push", arg)],
    "LOAD_ASSERTION_ERROR": lambda arg, code: [("push", AssertionError)],
    "LOAD_COMMON_CONSTANT": lambda arg, code: [("push", _COMMON_CONSTANTS[arg])],
    "LOAD_BUILD_CLASS": lambda arg, code: [("load_global", "__build_class__")],
    "RETURN_CONST": lambda arg, code: [("push", code.co_consts[arg]), ("return_value", 0)],
    "RETURN_GENERATOR": lambda arg, code: [("push", None)],
    "LOAD_CLOSURE": lambda arg, code: [("load_fast", arg)],
    "LOAD_FAST_CHECK": lambda arg, code: [("load_fast", arg)],
    "LOAD_FAST_BORROW": lambda arg, code: [("load_fast", arg)],
    "LOAD_FAST_LOAD_FAST": lambda arg, code: [("load_fast", arg >> 4), ("load_fast", arg & 15)],
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": lambda arg, code: [("load_fast", arg >> 4), ("load_fast", arg & 15)],
    "STORE_FAST_LOAD_FAST": lambda arg, code: [("store_fast", arg >> 4), ("load_fast", arg & 15)],
    "STORE_FAST_STORE_FAST": lambda arg, code: [("store_fast", arg >> 4), ("store_fast", arg & 15)],
    "LOAD_CLASSDEREF": lambda arg, code: [("load_locals", 0), ("load_from_dict_or_deref", arg)],
    "LOAD_GLOBAL": _load_global,
    "LOAD_ATTR": _load_attr,
    "LOAD_METHOD": lambda arg, code: [("load_attr", code.co_names[arg]), _PUSH_NULL],
    "LOAD_SUPER_ATTR": _load_super_attr,
    "LOAD_SPECIAL": lambda arg, code: [("load_special", _SPECIAL_METHODS[arg]), _PUSH_NULL],
    "BEFORE_WITH": lambda arg, code: [("enter", _SPECIAL_METHODS[:2])],
    "BEFORE_ASYNC_WITH": lambda arg, code: [("enter", _SPECIAL_METHODS[2:])],
    "WITH_EXCEPT_START": lambda arg, code: [("exit_with_error", 5 if VERSION >= (3, 14) else 4)],
    "BINARY_OP": _binary_op,
    "BINARY_SLICE": lambda arg, code: [("build_slice", 2), ("binary_subscr", 0)],
    "STORE_SLICE": lambda arg, code: [("build_slice", 2), ("store_subscr", 0)],
    "COMPARE_OP": _compare_op,
    "UNARY_POSITIVE": lambda arg, code: [("unary", "pos")],
    "UNARY_NEGATIVE": lambda arg, code: [("unary", "neg")],
    "UNARY_INVERT": lambda arg, code: [("unary", "invert")],
    "FORMAT_VALUE": _format_value,
    "FORMAT_SIMPLE": lambda arg, code: [("push", ""), ("format", 0)],
    "FORMAT_WITH_SPEC": lambda arg, code: [("format", 0)],
    "CONVERT_VALUE": lambda arg, code: [("convert", _CONVERSIONS[arg])],
    "MAKE_FUNCTION": _make_function,
    "SET_FUNCTION_ATTRIBUTE": lambda arg, code: [("set_function_part", _FUNCTION_PARTS[arg])],
    "KW_NAMES": lambda arg, code: [("push", code.co_consts[arg]), ("name_keywords", 0)],
    "CALL_KW": lambda arg, code: [("name_keywords", 0), ("call", arg)],
    "CALL_FUNCTION_EX": _call_function_ex,
    "CALL_INTRINSIC_1": _intrinsic,
    "CALL_INTRINSIC_2": lambda arg, code: _native("CALL_INTRINSIC_2", arg, 2),
    "PREP_RERAISE_STAR": lambda arg, code: _native("PREP_RERAISE_STAR", 0, 2),
    "BUILD_INTERPOLATION": lambda arg, code: _native("BUILD_INTERPOLATION", arg, 2 + (arg & 1)),
    "BUILD_TEMPLATE": lambda arg, code: _native("BUILD_TEMPLATE", 0, 2),
}


def _jump(name: str, arg: int, following: int) -> list[Instruction] | None:
    target = following + (-2 if "BACKWARD" in name else 2) * arg
    if name in ("FOR_ITER", "SEND"):
        return [(name.lower(), target)]
    if name.endswith("_OR_POP"):
        return [("copy", 1), (name.removesuffix("_OR_POP").lower(), target), ("pop", 0)]
    if name.startswith("POP_JUMP"):
        return [("jump_if_" + name.partition("_IF_")[2].lower(), target)]
    return [("jump", target)] if name.startswith("JUMP") else None


def opcodes(code: CodeType) -> Iterator[tuple[str, int, int, int]]:
    """Each instruction's name, argument and offset, and the offset that follows its inline caches.

    `dis.get_instructions` takes ten to twenty times as long, which would show in a first trace.
    """
    raw = code.co_code
    starts = [offset for offset in range(0, len(raw), 2) if raw[offset]]
    high, first = 0, None
    for offset, following in zip(starts, [*starts[1:], len(raw)], strict=True):
        name, arg = dis.opname[raw[offset]], high | raw[offset + 1]
        first = offset if first is None else first
        if name == "EXTENDED_ARG":
            high = arg << 8
        else:
            yield name, arg, first, following
            high, first = 0, None


def _translate(name: str, arg: int, following: int, code: CodeType) -> list[Instruction]:
    if name in _KEPT:
        return [(sys.intern(name.lower()), arg)]
    if name in _REWRITTEN:
        return _REWRITTEN[name](arg, code)
    if name in _NAMED:
        return [(sys.intern(name.lower()), code.co_names[arg])]
    if name in _IGNORED:
        return []
    if jump := _jump(name, arg, following):
        return jump
    raise UnknownOpcode(name)


def _handlers(table: bytes, index: dict[int, int]) -> Iterator[Handler]:
    numbers, number = [], 0
    for byte in table:
        number = number << 6 | byte & 63
        if not byte & 64:
            numbers.append(number)
            number = 0
    for at in range(0, len(numbers), 4):
        start, length, target, depth = numbers[at : at + 4]
        yield Handler(index[2 * start], index[2 * (start + length)], index[2 * target], depth >> 1, bool(depth & 1))


def decode(code: CodeType) -> Decoded:
    """Jump targets and handlers of the result count instructions, not bytes."""
    instructions: list[Instruction] = []
    offsets: list[int] = []
    index: dict[int, int] = {}
    previous = ""
    for name, arg, offset, following in opcodes(code):
        index.update(dict.fromkeys(range(offset, following, 2), len(instructions)))
        pops_spent_iterator = previous == "END_FOR" and VERSION >= (3, 13)
        translated = [] if pops_spent_iterator else _translate(name, arg, following, code)
        instructions += translated
        offsets += [following - 2] * len(translated)
        previous = name
    index[len(code.co_code)] = len(instructions)
    cells = [name for name in code.co_cellvars if name not in code.co_varnames]
    return Decoded(
        tuple((name, index[arg] if name in JUMPS else arg) for name, arg in instructions),
        tuple(offsets),
        tuple(_handlers(code.co_exceptiontable, index)),
        (*code.co_varnames, *cells, *code.co_freevars),
    )


def too_many_values(wanted: int, sequence: Any) -> ValueError:
    found = f", got {len(sequence)}" if VERSION >= (3, 14) and type(sequence) in (tuple, list, dict) else ""
    return ValueError(f"too many values to unpack (expected {wanted}{found})")
