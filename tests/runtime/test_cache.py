"""The disk cache: whole entries or none, private, and bounded."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from sferic.ir.errors import SfericWarning
from sferic.runtime import cache

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def store(name, data=b"code"):
    return cache.store("cpu", cache.key(name), ".so", data)


def read(name):
    return cache.read("cpu", cache.key(name), ".so")


def test_an_entry_comes_back_and_is_private(folder):
    assert read("a") is None
    path = store("a")
    assert read("a") == b"code" and read("b") is None
    assert cache.private_folder() == path.parent
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, path.parent, path)] == [0o700, 0o700, 0o600]


def test_keys_tell_their_parts_apart():
    assert cache.key("ab", "c") != cache.key("a", "bc")


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b"x" + b[1:], lambda b: b + b"\0"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage):
    path = store("a")
    path.write_bytes(damage(path.read_bytes()))
    assert read("a") is None
    store("a")
    assert read("a") == b"code"


def test_an_entry_under_another_name_is_a_miss():
    os.replace(store("a"), store("b"))
    assert read("b") is None


@pytest.mark.parametrize(("levels_up", "mode"), [(0, 0o770), (1, 0o707), (1, 0o1777), (2, 0o777)])
def test_a_folder_that_others_can_write_to_is_refused_with_one_warning(levels_up, mode):
    store("a").parents[levels_up].chmod(mode)
    with pytest.warns(SfericWarning, match="other users") as caught:
        assert read("a") is None and store("b") is None
    assert len(caught) == 1 and len(cache.entries()) == 1


def test_a_file_that_others_can_write_to_is_a_miss():
    store("a").chmod(0o666)
    assert read("a") is None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_cache_still_serves(code, monkeypatch):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    store("a")
    monkeypatch.setattr(os, "replace", fail)
    monkeypatch.setattr(os, "utime", fail)
    with pytest.warns(SfericWarning, match=os.strerror(code)) as caught:
        assert store("b") is None and store("c") is None
    assert len(caught) == 1 and read("a") == b"code" and len(cache.entries()) == 1


def test_a_file_in_the_folders_place(folder):
    folder.write_text("not a folder")
    folder.chmod(0o600)
    with pytest.warns(SfericWarning, match="can't be written"):
        assert store("a") is None and read("a") is None
    assert cache.entries() == []


def test_the_least_recently_used_entries_make_room(monkeypatch):
    monkeypatch.setenv("SFERIC_CACHE_MEGABYTES", "1")
    for number in range(30):
        os.utime(store(str(number), bytes(100_000)), (number, number))
        assert read("0") is not None
        assert sum(entry.size for entry in cache.entries()) <= 1 << 20
    assert read("1") is None and read("28") is not None
    assert store("huge", bytes(2 << 20)) is None


def test_a_bad_limit_is_reported(monkeypatch):
    monkeypatch.setenv("SFERIC_CACHE_MEGABYTES", "lots")
    with pytest.warns(SfericWarning, match="lots"):
        assert store("a")


def test_clearing_removes_only_entries(folder):
    size = store("a").stat().st_size
    (folder / "notes.txt").write_text("mine")
    assert [entry.kind for entry in cache.entries()] == ["cpu"]
    assert cache.clear() == size and cache.entries() == [] and (folder / "notes.txt").exists()


def test_readers_never_see_half_an_entry():
    versions = [bytes([number]) * 200_000 for number in range(4)]
    store("a", versions[0])

    def churn(data):
        return all(store("a", data) and read("a") in versions for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(churn, versions))
