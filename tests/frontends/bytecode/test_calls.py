"""The table of call rules, and the package's map."""

import ast
import collections
import re
import zlib
from pathlib import Path

import torch

from sferic.frontends import bytecode
from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.rules.pure import call_pure
from tests.support.eager import serves, splits


def test_no_callable_has_two_rules():
    rules = collections.defaultdict(set)
    for target, rule in calls.REGISTERED:
        rules[id(target)].add(rule)
    assert [target for target, _ in calls.REGISTERED if len(rules[id(target)]) > 1] == []


def test_a_rule_makes_a_native_call_compile_unless_it_declines(monkeypatch):
    def function(x, text):
        return x * (zlib.adler32(text) % 7)

    monkeypatch.setattr(calls, "RULES", dict(calls.RULES))
    monkeypatch.setattr(calls, "REGISTERED", [])
    calls.rule(zlib.adler32)(lambda vm, callee, data: calls.DECLINE)
    splits(function, "adler32", torch.randn(3), b"a")
    calls.rule(zlib.adler32)(call_pure)
    serves(function, [(torch.randn(3), text) for text in (b"a", b"b", b"a", b"b")], traces=2)


def test_each_part_imports_only_those_below_it_on_the_map():
    folder = Path(bytecode.__file__).parent
    order = re.findall(r"^ *(\w+)(?:\.py|/)  ", bytecode.__doc__, re.MULTILINE)
    parts = {path: path.relative_to(folder).parts[0].removesuffix(".py") for path in folder.rglob("*.py")}
    del parts[folder / "__init__.py"]
    assert set(order) == set(parts.values())
    for path, part in parts.items():
        statements = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ImportFrom)]
        names = [f"{node.module}.{alias.name}" for node in statements for alias in node.names]
        imported = {name.split(".")[3] for name in names if name.startswith(f"{bytecode.__name__}.")}
        assert imported <= set(order[order.index(part) :]), path
