"""Building C: once, from a warm cache, and with a compiler that is missing, fails, hangs or is interrupted."""

import os
import shlex
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sferic
from sferic.executors.cpu.native import BuildError, Unit, toolchain, unavailable
from sferic.executors.cpu.native import compiler as compilers
from sferic.ir.errors import SfericError, SfericWarning
from sferic.ir.recording import trace
from sferic.runtime import cache
from tests.support.cpu_kernels import assert_matches, checked

REAL = shlex.join(compilers.find_compiler().words)
HANGS = 'sleep 600 & echo $! > "$0.pid"; mv "$0.pid" "$0.child"; wait'


class Script:
    """A compiler of the test's own, which counts its runs."""

    def __init__(self, path, body):
        self.path = path
        path.write_text(f'#!/bin/sh\necho >> "$0.runs"\n{body}\n')
        path.chmod(0o700)

    @property
    def runs(self):
        log = self.path.with_suffix(".runs")
        return len(log.read_text()) if log.exists() else 0

    def wait_until_hung(self):
        while not self.path.with_suffix(".child").exists():
            time.sleep(0.01)

    def assert_nothing_runs(self):
        status = f"/proc/{self.path.with_suffix('.child').read_text().strip()}/status"
        for _ in range(1000):
            try:
                with open(status) as file:
                    if "zombie" in file.read():
                        return
            except OSError:
                return
            time.sleep(0.01)
        raise AssertionError("a child of the compiler is still running")


@pytest.fixture
def install(tmp_path, monkeypatch):
    def make(body=f'exec {REAL} "$@"'):
        monkeypatch.setenv("CC", str(tmp_path / "cc"))
        return Script(tmp_path / "cc", body)

    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path / "cache"))
    return make


def returning(number):
    return Unit(f'#include "abi.h"\nint kernel(const word *a) {{ return {number}; }}')


def run(unit):
    return toolchain.load([unit])[unit](b"")


def as_a_new_process(monkeypatch):
    monkeypatch.setattr(toolchain, "_loaded", {})
    compilers._find.cache_clear()


def function(x):
    return (x * 2).sin() + 1


def test_equal_sources_are_built_once_even_by_threads(install):
    script = install()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, [returning(n % 2) for n in range(8)])) == [0, 1] * 4
    assert script.runs == 2


def test_a_warm_cache_starts_no_process(install, monkeypatch):
    script = install()
    checked(function, torch.randn(8))
    built = script.runs
    as_a_new_process(monkeypatch)
    checked(function, torch.randn(8))
    assert script.runs == built > 0


def test_another_compiler_or_processor_builds_again(install, monkeypatch):
    script = install()
    run(returning(1))
    install(f'exec {REAL} -O1 "$@"')
    as_a_new_process(monkeypatch)
    run(returning(1))
    monkeypatch.setattr(compilers, "cpu_description", lambda: "another")
    as_a_new_process(monkeypatch)
    assert run(returning(1)) == 1 and script.runs == 3


def test_a_truncated_kernel_is_built_again(install, monkeypatch):
    script = install()
    run(returning(7))
    (entry,) = cache.entries()
    half = entry.path.read_bytes()[: entry.size // 2]
    entry.path.unlink()  # this process has the old file mapped
    entry.path.write_bytes(half)
    as_a_new_process(monkeypatch)
    assert run(returning(7)) == 7 and script.runs == 2


def test_kernels_run_without_a_cache(install):
    install()
    cache.directory().mkdir()
    cache.directory().chmod(0o777)
    with pytest.warns(SfericWarning, match="other users"):
        assert run(returning(3)) == 3
    assert not list(cache.directory().iterdir())


def test_small_kernels_share_a_build_and_are_cached_one_by_one(install, monkeypatch):
    script = install()
    monkeypatch.setattr(toolchain, "cores", lambda: 2)
    assert [kernel(b"") for kernel in toolchain.load([returning(n) for n in range(6)]).values()] == list(range(6))
    as_a_new_process(monkeypatch)
    assert run(returning(3)) == 3 and script.runs == 2
    for entry in cache.entries():
        if entry.path.suffix == ".so":
            entry.path.unlink()
    assert run(returning(4)) == 4 and script.runs == 3


def test_one_bad_kernel_spoils_no_other(install, monkeypatch):
    install()
    monkeypatch.setattr(toolchain, "cores", lambda: 1)
    bad = returning("missing")
    loaded = toolchain.load([bad, returning(5)])
    assert isinstance(loaded[bad], BuildError) and "missing" in str(loaded[bad])
    assert loaded[returning(5)](b"") == 5 and unavailable() is None


def test_a_compiler_without_openmp_builds_for_one_thread(install):
    install(f'case "$*" in *-fopenmp*) exit 1;; esac; exec {REAL} "$@"')
    with pytest.warns(SfericWarning, match="no OpenMP"):
        checked(function, torch.randn(300, 300))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (None, "was not found"),
        ("echo broken >&2; exit 3", "broken"),
        ("exit 0", "no output"),
        (HANGS, "did not finish"),
    ],
)
def test_a_faulty_compiler_gives_one_warning_and_the_right_answer(install, monkeypatch, body, message):
    script = install(body)
    if body is None:
        script.path.unlink()
    monkeypatch.setenv("SFERIC_BUILD_SECONDS", "1" if body == HANGS else "60")
    graph = trace(function, torch.randn(8))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = sferic.compile(graph)
        for _ in range(2):
            assert_matches(fast, function, torch.randn(8))
    assert [message in str(warning.message) for warning in caught] == [True]
    with pytest.raises(SfericError, match=message):
        sferic.compile(graph, strict=True)(torch.randn(8))
    if body == HANGS:
        script.assert_nothing_runs()


def test_an_interrupt_ends_the_compiler_and_the_next_call_builds(install):
    script = install(f'[ -e "$0.child" ] && exec {REAL} "$@"\n{HANGS}')
    fast = sferic.compile(trace(function, torch.randn(8)), strict=True)
    threading.Thread(target=lambda: (script.wait_until_hung(), os.kill(os.getpid(), signal.SIGINT))).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fast(torch.randn(8))
    finally:
        signal.signal(signal.SIGINT, previous)
    script.assert_nothing_runs()
    assert cache.entries() == []
    assert_matches(fast, function, torch.randn(8))


def in_child(work):
    """Forks. The child's exit status says whether `work` returned something true; it is ended if it hangs."""
    if pid := os.fork():
        return pid
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        os._exit(0 if work() else 1)
    finally:
        os._exit(2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_processes_share_a_cache(install, monkeypatch):
    install()
    monkeypatch.setattr(toolchain, "cores", lambda: 2)
    units = [returning(number) for number in range(2)]
    children = [in_child(lambda: [f(b"") for f in toolchain.load(units).values()] == [0, 1]) for _ in range(3)]
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
    assert len(cache.entries()) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_threaded_kernel_runs_after_a_fork():
    x = torch.randn(500, 500)
    fast, want = checked(function, x), function(x).numpy()
    assert os.waitpid(in_child(lambda: abs(fast(x).numpy() - want).max() < 1e-5), 0)[1] == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:This DataLoader")
def test_data_loader_workers():
    samples = list(torch.randn(6, 300, 300))
    fast = checked(function, samples[0])
    loader = torch.utils.data.DataLoader(
        samples, batch_size=None, collate_fn=fast, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    torch.testing.assert_close(list(loader), [function(x) for x in samples])


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it reads the process's memory map")
def test_kernels_use_torchs_openmp_runtime():
    checked(function, torch.randn(500, 500))
    with open("/proc/self/maps") as maps:
        assert len({line.split()[-1] for line in maps if "libgomp" in line or "libomp" in line}) == 1
