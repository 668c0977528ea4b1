"""Sferic's intermediate representation: what a pass, an executor or a gradient rule is written against."""

from sferic.ir.definitions import decomposition, gradient, type_rule
from sferic.ir.errors import IRError
from sferic.ir.graph import Effect, Graph, Node
from sferic.ir.operators import Op, aten, prims
from sferic.ir.patterns import replace_pattern
from sferic.ir.reference import evaluate
from sferic.ir.regions import Region
from sferic.ir.rewriting import rewrite
from sferic.ir.sizes import Size, symbol
from sferic.ir.text import diff, to_dot
from sferic.ir.text.parser import parse
from sferic.ir.text.tokens import ParseError
from sferic.ir.types import ScalarType, TensorType
from sferic.ir.values import Value
from sferic.ir.verifier import verify

__all__ = [
    "Effect",
    "Graph",
    "IRError",
    "Node",
    "Op",
    "ParseError",
    "Region",
    "ScalarType",
    "Size",
    "TensorType",
    "Value",
    "aten",
    "decomposition",
    "diff",
    "evaluate",
    "gradient",
    "parse",
    "prims",
    "replace_pattern",
    "rewrite",
    "symbol",
    "to_dot",
    "type_rule",
    "verify",
]
