"""Parsing the small things of printed IR: sizes, types and constants."""

from __future__ import annotations

import base64
import json
from typing import Any

import torch

from sferic.ir.errors import IRError
from sferic.ir.sizes import Dim, Size, maximum, minimum, symbol
from sferic.ir.text.printer import SHORT_DTYPES
from sferic.ir.text.tokens import Tokens
from sferic.ir.types import CPU, NoneType, ObjectType, ScalarType, TensorType, Type, dense_strides
from sferic.ir.values import Argument, Literal

_MAX_RANK = 64  # torch's own limit
_MAX_SIZE_TEXT = 1000  # multiplying out could otherwise take without end
_TORCH_CONSTANTS = {
    str(constant): constant
    for constant in vars(torch).values()
    if type(constant) in (torch.dtype, torch.layout, torch.memory_format)
}
_WORDS = {"None": None, "True": True, "False": False, "inf": float("inf"), "nan": float("nan")} | _TORCH_CONSTANTS
_DTYPES = {name: dtype for dtype, name in SHORT_DTYPES.items()} | {
    name.removeprefix("torch."): dtype for name, dtype in _TORCH_CONSTANTS.items() if isinstance(dtype, torch.dtype)
}
_SCALARS = {kind.__name__: kind for kind in (int, float, bool, complex)}


def parse_size(tokens: Tokens) -> Dim:
    total = _product(tokens)
    while tokens.next.text in ("+", "-"):
        sign = 1 if tokens.take("a sign", "mark").text == "+" else -1
        total = _bounded(total + sign * _product(tokens), tokens)
    return total


def _product(tokens: Tokens) -> Dim:
    sign = -1 if tokens.accept("-") else 1
    result = sign * _factor(tokens)
    while tokens.next.text in ("*", "//"):
        operator = tokens.take("an operator", "mark")
        right = _factor(tokens)
        if operator.text == "//" and right == 0:
            tokens.fail("division by zero", operator)
        result = _bounded(result * right if operator.text == "*" else result // right, tokens)
    return result


def _factor(tokens: Tokens) -> Dim:
    if tokens.accept("("):
        with tokens.nested():
            inner = parse_size(tokens)
        tokens.expect(")")
        return inner
    token = tokens.take("a size", "number", "word")
    if token.text in ("max", "min"):
        operands = tokens.listed("(", lambda: parse_size(tokens), ")")
        if len(operands) != 2:
            tokens.fail(f"{token.text} takes two sizes", token)
        return _bounded((maximum if token.text == "max" else minimum)(*operands), tokens)
    try:
        return _bounded(int(token.text), tokens) if token.kind == "number" else symbol(token.text)
    except ValueError:
        tokens.fail(f"expected a whole number or a symbol such as s0, but found {token.text[:40]!r}", token)


def _bounded(dim: Dim, tokens: Tokens) -> Dim:
    if len(dim.text) > _MAX_SIZE_TEXT if isinstance(dim, Size) else dim.bit_length() > 128:
        tokens.fail("this size is too large", tokens.previous)
    return dim


def parse_type(tokens: Tokens) -> Type:
    token = tokens.take("a type", "word")
    if tokens.next.text == "[":
        if token.text not in _DTYPES:
            tokens.fail(f"{token.text!r} is no dtype. Some are: {', '.join(SHORT_DTYPES.values())}", token)
        shape = tokens.listed("[", lambda: parse_size(tokens), "]")
        if len(shape) > _MAX_RANK:
            tokens.fail(f"a tensor has at most {_MAX_RANK} axes", token)
        if tokens.accept("strides"):
            strides = tokens.listed("[", lambda: parse_size(tokens), "]")
        else:
            elements: Dim = 1
            for dim in shape:
                elements = _bounded(elements * (1 if dim == 0 else dim), tokens)
            strides = dense_strides(shape)
        device = _device(tokens) if tokens.next.kind == "device" else CPU
        return TensorType(_DTYPES[token.text], shape, strides, device, tokens.accept("grad"), tokens.accept("static"))
    if token.text in _SCALARS:
        has_size = token.text == "int" and tokens.next.text == "("
        return ScalarType(_SCALARS[token.text], _factor(tokens) if has_size else None)
    if token.text not in ("object", "none"):
        tokens.fail(f"expected a type such as f32[2, 3] or int, but found {token.text[:40]!r}", token)
    return ObjectType() if token.text == "object" else NoneType()


def parse_constant(tokens: Tokens) -> Argument:
    token = tokens.next
    if token.text == "[":
        return tokens.listed("[", lambda: parse_constant(tokens), "]")
    if token.kind == "string":
        return parse_string(tokens)
    if token.kind == "device":
        return _device(tokens)
    if token.text in _WORDS:
        return _WORDS[tokens.take("a constant", "word").text]
    if tokens.accept("literal"):
        return _literal(tokens)
    if tokens.accept("complex"):
        parts = tokens.listed("(", lambda: parse_constant(tokens), ")")
        if len(parts) != 2 or not all(type(part) in (int, float) for part in parts):
            tokens.fail("complex takes two numbers", token)
        return complex(*parts)
    digits = tokens.after_next if token.text == "-" else token
    if digits.text == "inf" or (digits.kind == "number" and not digits.text.isdigit()):
        return (-1 if tokens.accept("-") else 1) * float(tokens.take("a number", "number", "word").text)
    return parse_size(tokens)


def parse_string(tokens: Tokens) -> str:
    token = tokens.take("a string", "string")
    try:
        return str(json.loads(token.text))
    except ValueError:
        tokens.fail("this string has an escape or a character that JSON doesn't allow", token)


def _device(tokens: Tokens) -> torch.device:
    token = tokens.take("a device", "device")
    try:
        return torch.device(token.text[1:])
    except RuntimeError:
        tokens.fail(f"{token.text[1:40]!r} is no device", token)


def _literal(tokens: Tokens) -> Literal:
    start = tokens.previous
    tokens.expect("(")
    with tokens.nested():
        kind: Any = parse_type(tokens)
        tokens.expect(",")
        contents = parse_constant(tokens)
    tokens.expect(")")
    if not isinstance(kind, TensorType) or not all(isinstance(size, int) and size >= 0 for size in kind.shape):
        tokens.fail("a literal is a tensor of constant shape", start)
    try:
        if isinstance(contents, str):
            data = base64.b64decode(contents, validate=True)
        else:
            data = Literal.of(torch.tensor(contents, dtype=kind.dtype, device=CPU)).data
        return Literal(kind.dtype, kind.shape, data, kind.device)  # type: ignore[arg-type]
    except (IRError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        tokens.fail(f"this literal's contents don't fit its type: {error}", start)
