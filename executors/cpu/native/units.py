"""Translation units, and the bundles in which small ones are compiled."""

import math
import re
from collections.abc import Mapping

from attrs import frozen

_BUNDLE_SIZE = 8

# A unit that can share a file: one include, then only functions.
_SMALL = re.compile(r'(#include "\w+\.h"\n)((?:\n|[ }].*\n|//.*\n|(?:static|int) .*\(.*\{.*\n)*+)')
_FUNCTION_NAME = re.compile(r"^(?:static|int) [^(]*?(\w+)\(", re.MULTILINE)


@frozen(cache_hash=True)
class Unit:
    """A translation unit that defines `int kernel(const word *)`."""

    source: str
    flags: tuple[str, ...] = ()


def symbol(key: str) -> str:
    """What a unit's `kernel` is called in a bundle."""
    return f"kernel_{key}"


def bundled(keys: Mapping[Unit, str], cores: int) -> dict[Unit, list[Unit]]:
    """Units that each stand for several. Starting the compiler and reading the headers is half of a small build."""
    families: dict[tuple[str, tuple[str, ...]], list[Unit]] = {}
    for unit in keys:
        if match := _SMALL.fullmatch(unit.source + "\n"):
            families.setdefault((match[1], unit.flags), []).append(unit)
    bundles = {}
    for (include, flags), units in families.items():
        count = math.ceil(len(units) / _BUNDLE_SIZE / cores) * cores
        for members in (units[start::count] for start in range(count)):
            if len(members) > 1:
                parts = [_renamed(unit.source.removeprefix(include), keys[unit]) for unit in members]
                bundles[Unit(include + "".join(parts), flags)] = members
    return bundles


def _renamed(functions: str, key: str) -> str:
    names = dict.fromkeys(_FUNCTION_NAME.findall(functions))
    before = "".join(f"#define {name} {name}_{key}\n" for name in names)
    return f"{before}{functions}\n" + "".join(f"#undef {name}\n" for name in names)
