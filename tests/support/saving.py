"""Saving a compiled function and loading it for another, which stands for the same code in a second process."""

import contextlib
import itertools
import os
import subprocess
import sys
import textwrap
import types
import warnings
from pathlib import Path

import torch

import sferic

ROOT = Path(__file__).parents[2]
_numbers = itertools.count()


def script(source):
    """A new module that can't be imported, so that none of its functions or classes is one that was saved."""
    module = types.ModuleType(f"script_{next(_numbers)}")
    vars(module).update(torch=torch, nn=torch.nn, sferic=sferic)
    exec(compile(textwrap.dedent(source), f"{module.__name__}.py", "exec"), vars(module))
    return module


def saved(path, target, *calls, **options):
    """Compile without kernels, unless the options ask for them; make each call, given by its arguments; save."""
    fast = sferic.compile(target, **{"executors": ["torch"], **options})
    for args in calls:
        fast(*args)
    assert sferic.save(fast, path) == []
    return path


def assert_only_hits(fast):
    stats = sferic.stats(fast)
    assert stats.hits == stats.calls > 0, sferic.explain(fast)


@contextlib.contextmanager
def one_warning(words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sferic.SfericWarning)
        yield
    messages = [str(each.message) for each in caught if each.category is sferic.SfericWarning]
    assert len(messages) == 1 and words in messages[0], messages


def python(code, *args, command=(sys.executable,), **environment):
    """Run the code in a new process, where a `SfericWarning` is an error and programs are cached. Gives its output."""
    start = "import sys, warnings, torch, sferic; warnings.simplefilter('error', sferic.SfericWarning)\n"
    words = [*command, "-c", start + textwrap.dedent(code), *map(str, args)]
    environment = os.environ | {"SFERIC_VERIFY": "0"} | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(words, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
