"""The saved file: another environment makes it stale, damage gets a clear error, and it is written atomically."""

import hashlib
import os
import sys
from pathlib import Path

import pytest
import torch

import sferic
from sferic.report import report_of
from sferic.stored import file
from tests.support.eager import assert_same
from tests.support.saving import one_warning, saved

X = torch.ones(3)


@pytest.fixture
def path(tmp_path):
    return saved(tmp_path / "f.sferic", torch.neg, (X,), max_traces=5)


def assert_traced_with_its_options(path, words):
    with one_warning(words):
        fast = sferic.load(path, torch.neg)
        assert_same([fast(X), fast(X)], [-X, -X])
    options = report_of(fast).options.to_keywords()
    assert (sferic.stats(fast).traces, options["max_traces"], options["executors"]) == (1, 5, ["torch"])


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [
        (torch, "__version__", "9.9", "this process has 9.9"),
        (sferic, "__version__", "9.9", "this process has 9.9"),
        (file, "OUR_SOURCE", "edited", "saved with Sferic"),
        (file.importlib.util, "MAGIC_NUMBER", b"\0\0\r\n", "saved with Python"),
        (file.platform, "machine", lambda: "riscv64", "riscv64"),
        (file, "instruction_sets", set, "saved for a processor with"),
    ],
)
def test_another_environment_gives_one_warning_and_a_trace(path, monkeypatch, owner, name, value, words):
    monkeypatch.setattr(owner, name, value)
    assert_traced_with_its_options(path, words)


def test_a_processor_with_more_instructions_is_served(path, monkeypatch):
    more = file.instruction_sets() | {"avx1024"}
    monkeypatch.setattr(file, "instruction_sets", lambda: more)
    fast = sferic.load(path, torch.neg)
    fast(X)
    assert sferic.stats(fast).hits == 1


OTHER_VECTORS = {
    "vectors of": lambda patch: patch.setattr(file, "instruction_sets", lambda: {"avx", "avx512f"}),
    "torch's kernels for": lambda patch: patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "other"),
    "the options in CC": lambda patch: patch.setenv("CC", "cc -mtune=native"),
}


@pytest.mark.parametrize("words", OTHER_VECTORS)
@pytest.mark.parametrize("executor", ["cpu", "torch"])
def test_only_cpu_kernels_need_vectors_of_the_same_width(tmp_path, monkeypatch, words, executor):
    monkeypatch.setattr(file, "instruction_sets", lambda: {"avx"})
    path = saved(tmp_path / "f.sferic", lambda x: -x * 2, (X,), executors=[executor])
    assert file.read(path).change is None
    OTHER_VECTORS[words](monkeypatch)
    assert (words in str(file.read(path).change)) == (executor == "cpu")


def test_with_no_compiler_the_options_in_cc_do_not_matter(tmp_path, monkeypatch):
    path = saved(tmp_path / "f.sferic", lambda x: -x * 2, (X,), executors=["cpu"])
    monkeypatch.setenv("CC", "/nonexistent -mtune=native")
    assert file.read(path).change is None


def test_a_file_of_format_1_from_another_release_loads():
    assert_traced_with_its_options(Path(__file__).with_name("format_1.saved"), "saved with Sferic 0.1.0")


def test_a_later_format_is_refused(path):
    first, _, rest = path.read_bytes().split(b"\n", 2)
    rest = rest.replace(b'"format": 1', b'"format": 99', 1)
    path.write_bytes(b"\n".join([first, hashlib.sha256(rest).hexdigest().encode(), rest]))
    with pytest.raises(sferic.SfericError, match="format 99, by a later Sferic"):
        sferic.load(path, torch.neg)


def test_any_cut_or_changed_byte_gets_a_clear_error(path):
    whole = path.read_bytes()
    places = [*range(0, 120, 5), *range(120, len(whole), 499)]
    for damaged in [
        *(whole[:at] for at in places),
        *(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(sferic.SfericError, match="damaged"):
            sferic.load(path, torch.neg)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    before, fast = path.read_bytes(), sferic.compile(torch.sin, executors=["torch"])
    fast(X)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space left.*f.sferic'"):
        sferic.save(fast, path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_what_cannot_be_saved_is_refused_or_told(path):
    with pytest.raises(TypeError, match=r"something that sferic\.compile returned"):
        sferic.save(torch.neg, path)
    with pytest.raises(sferic.SfericError, match="must be picklable"):
        sferic.save(sferic.compile(torch.neg, transforms=[lambda graph: graph]), path)
    with one_warning("no call of it has been compiled yet"):
        sferic.save(sferic.compile(torch.neg), path)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a umask")
def test_the_file_has_the_permissions_of_any_new_file(path):
    (other := path.with_name("other")).touch()
    assert path.stat().st_mode == other.stat().st_mode
