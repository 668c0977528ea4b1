"""`python -m sferic`: the executors that can run here, and the kernel cache."""

import argparse
import platform
from collections import Counter
from collections.abc import Sequence

import torch

import sferic
from sferic import registry
from sferic.runtime import cache


def list_executors() -> None:
    entries = registry.installed()
    width = max(len(entry.name) for entry in entries)
    print("Executors, highest priority first:")
    for entry in entries:
        priority = entry.executor.priority if entry.executor else "-"
        reason = entry.unavailable()
        print(f"  {entry.name:{width}}  {priority:>4}  {'available' if reason is None else f'unavailable: {reason}'}")


def show_cache() -> None:
    entries = cache.entries()
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(entry.kind for entry in entries).most_common())
    size = sum(entry.size for entry in entries)
    refusal = cache.refusal()
    print(f"Cache: {cache.directory()}" + (f" is not used: {refusal}" if refusal else ""))
    print(f"  {size / 2**20:.1f} of {cache.size_limit() >> 20} MiB: {kinds or 'empty'}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m sferic", description="Show Sferic's executors and kernel cache.")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("executors", help="list the executors, and why any is unavailable")
    cache_command = commands.add_parser("cache", help="show or clear the kernel cache")
    cache_command.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    options = parser.parse_args(arguments)
    if options.command is None:
        print(f"sferic {sferic.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    if options.command != "cache":
        list_executors()
    if options.command == "cache" and options.action == "clear":
        print(f"Freed {cache.clear() / 2**20:.1f} MiB in {cache.directory()}")
    elif options.command != "executors":
        show_cache()


if __name__ == "__main__":
    main()
