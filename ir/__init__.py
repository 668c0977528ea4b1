"""Sferic's intermediate representation: what a pass, an executor or a gradient rule is written against.

- The data: `graph.py`, `values.py`, `types.py`, `sizes.py`, `operators.py`, `regions.py` with `records.py`, `saves.py`.
- What is known of each op: `ops/` declares the rules of `definitions.py` and the traits of `traits.py`.
- Making graphs: `builder.py`, with `inference.py` for the types; `rewriting.py` and `patterns.py` for passes.
- Asking about graphs: `facts.py` (sizes), `storage.py` (memory), `raising.py` (errors) and `verifier.py`.
- Running, printing and parsing them: `reference.py` and `text/`.
- What several layers need, and so lies in the lowest: `errors.py`, `_torch.py` and `emitter.py`, which writes Python.
"""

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
