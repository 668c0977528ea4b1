"""Building C: once, from a warm cache, and with a compiler that is missing, fails, hangs or is interrupted."""

import ctypes
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sferic
from sferic.executors.cpu.library.sources import unit
from sferic.executors.cpu.native import BuildError, TranslationUnit, loader, unavailable
from sferic.executors.cpu.native import compiler as compilers
from sferic.ir.errors import SfericError, SfericWarning
from sferic.runtime import cache, threads
from tests.support.cpu_kernels import assert_matches, checked
from tests.support.recording import trace

REAL = shlex.join(compilers.find_compiler().words)
HANGS = 'sleep 600 & echo $! > "$0.pid"; mv "$0.pid" "$0.child"; wait'

TRUNCATES = f'{REAL} "$@" || exit; while [ "$1" != -o ]; do shift; done; truncate -s 5000 "$2"'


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
    return TranslationUnit(f'#include "abi.h"\nint kernel(const word *a) {{ return {number}; }}')


def run(source):
    return loader.load([source])[source](b"")


def as_a_new_process(monkeypatch):
    monkeypatch.setattr(loader, "_loaded", {})
    monkeypatch.setattr(loader, "_libraries", {})
    monkeypatch.setattr(loader, "_latest", {})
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


def test_with_no_compiler_cached_kernels_run_and_torch_takes_the_others(install, monkeypatch):
    script = install()
    checked(function, torch.randn(8))
    script.path.unlink()
    as_a_new_process(monkeypatch)
    assert sferic.explain(checked(function, torch.randn(8))).kernels
    fast = sferic.compile(trace(torch.cos, torch.randn(8)))
    with pytest.warns(SfericWarning, match="was not found"):
        assert_matches(fast, torch.cos, torch.randn(8))
    assert not sferic.explain(fast).kernels


def test_another_compiler_or_processor_builds_again(install, monkeypatch):
    script = install()
    run(returning(1))
    install(f'exec {REAL} -O1 "$@"')
    as_a_new_process(monkeypatch)
    run(returning(1))
    monkeypatch.setattr(compilers, "cpu_description", lambda: "another")
    as_a_new_process(monkeypatch)
    assert run(returning(1)) == 1 and script.runs == 3


def test_damage_to_the_cache_spares_a_running_process_and_is_built_again(install, monkeypatch):
    script = install()
    run(returning(7))
    as_a_new_process(monkeypatch)
    run(returning(7))
    (entry,) = cache.entries()
    os.truncate(entry.path, 100)
    assert run(returning(7)) == 7 and script.runs == 1
    as_a_new_process(monkeypatch)
    assert run(returning(7)) == 7 and script.runs == 2


@pytest.mark.skipif(sys.platform != "linux", reason="the library must be an ELF file")
def test_no_library_that_is_cut_short_or_has_a_blank_page_is_loaded():
    compiler = compilers.find_compiler()
    (image,) = compilers.compile_all(compiler, compiler.dialect, [unit("few_rows")]).values()
    assert loader._open("whole", image)["kernel"]
    cut = [image[:length] for length in range(0, len(image), 61)]
    blank = [image[:start] + bytes(4096) + image[start + 4096 :] for start in (0, 4096, 8192)]
    for damaged in (*cut, *(part.ljust(len(image), b"\0") for part in cut[:-1]), *blank):
        if damaged[: len(image)] != image:
            with pytest.raises(OSError):
                loader._open("damaged", damaged)


def test_a_library_that_the_compiler_once_truncates_is_built_again(install):
    install(f'{TRUNCATES.replace("truncate", "[ -e $0.done ] || truncate")}; touch "$0.done"')
    checked(function, torch.randn(8))


def test_kernels_load_where_the_temporary_folder_runs_no_code(install, monkeypatch):
    def open_library(path, real=ctypes.CDLL):
        if not path.startswith(str(cache.directory())):
            raise OSError("failed to map segment from shared object")
        return real(path)

    install()
    monkeypatch.setattr(ctypes, "CDLL", open_library)
    assert run(returning(9)) == 9 and len(cache.entries()) == 1


def test_kernels_build_where_python_starts_no_workers(install, monkeypatch):
    def refuse(*_):
        raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    install()
    monkeypatch.setattr(ThreadPoolExecutor, "submit", refuse)
    assert run(returning(2)) == 2


def test_kernels_run_without_a_cache(install):
    install()
    cache.directory().mkdir()
    cache.directory().chmod(0o777)
    with pytest.warns(SfericWarning, match="other users"):
        assert run(returning(3)) == 3
    assert not list(cache.directory().iterdir())


def test_small_kernels_share_a_build_and_are_cached_one_by_one(install, monkeypatch):
    script = install()
    monkeypatch.setattr(loader, "cores", lambda: 2)
    assert [kernel(b"") for kernel in loader.load([returning(n) for n in range(6)]).values()] == list(range(6))
    as_a_new_process(monkeypatch)
    assert run(returning(3)) == 3 and script.runs == 2
    for entry in cache.entries():
        if entry.path.suffix == ".so":
            entry.path.unlink()
    assert run(returning(4)) == 4 and script.runs == 3


def test_one_bad_kernel_spoils_no_other(install, monkeypatch):
    install()
    monkeypatch.setattr(loader, "cores", lambda: 1)
    bad = returning("missing")
    loaded = loader.load([bad, returning(5)])
    assert isinstance(loaded[bad], BuildError) and "missing" in str(loaded[bad])
    assert loaded[returning(5)](b"") == 5 and unavailable() is None


@pytest.mark.parametrize("lack", ['case "$*" in *-fopenmp*) exit 1;; esac', 'set -- "$@" -fno-openmp'])
def test_a_build_without_openmp_serves_only_processes_that_lack_it_and_say_so(install, monkeypatch, lack):
    script = install(f'[ -e "$0.mended" ] || {{ {lack}; }}; exec {REAL} "$@"')
    has_openmp = TranslationUnit('#include "abi.h"\nint kernel() {\n#ifdef _OPENMP\nreturn 1;\n#endif\nreturn 0; }')
    for _ in range(2):
        as_a_new_process(monkeypatch)
        with pytest.warns(SfericWarning, match="no OpenMP"):
            assert run(has_openmp) == 0
    checked(function, torch.randn(300, 300))
    script.path.with_suffix(".mended").touch()
    as_a_new_process(monkeypatch)
    assert run(has_openmp) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (None, "was not found"),
        ("echo broken >&2; exit 3", "broken"),
        ("exit 0", "no output"),
        (TRUNCATES, "truncated"),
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
    monkeypatch.setattr(loader, "cores", lambda: 2)
    units = [returning(number) for number in range(2)]
    children = [in_child(lambda: [f(b"") for f in loader.load(units).values()] == [0, 1]) for _ in range(3)]
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
    assert len(cache.entries()) == 2


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("work", [function, lambda x: x @ x], ids=["generated", "library"])
def test_threads_work_on_both_sides_of_a_fork(work):
    x = torch.randn(300, 300)
    fast = checked(work, x)

    def both(generations):
        torch.ones(1 << 20).add(1)
        assert_matches(fast, work, x)
        assert not generations or os.waitpid(in_child(lambda: both(generations - 1)), 0)[1] == 0
        return threads.count() == 2

    assert both(2) and both(0)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it needs GNU OpenMP")
def test_a_child_that_lost_its_threads_before_the_import_uses_one():
    script = """if True:
        import os, signal, warnings, torch
        torch.set_num_threads(2)
        torch.ones(1 << 20).add(1)
        if child := os.fork():
            os._exit(os.waitpid(child, 0)[1] != 0)
        signal.alarm(100)
        import sferic
        fast = sferic.compile(lambda x: ((x * 2 + 1) * x - 3) * x + x * x * x / (x * x + 1))
        for _ in range(3):
            result = fast(torch.ones(30000))
        assert sferic.stats(fast).hits and (result == 0.5).all()
        os.waitpid(os.fork() or os._exit(0), 0)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("kernels use one thread") == 1, done.stderr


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
