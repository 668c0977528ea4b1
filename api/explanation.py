"""`sferic.explain`: who claimed what, why each trace and fallback happened, and where the time went."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import torch
from attrs import frozen

from sferic.ir.errors import SfericError
from sferic.ir.graph import Graph
from sferic.ir.regions import PatternRegion
from sferic.ir.text import in_colour
from sferic.ir.text.printer import format_graph
from sferic.pipeline import PROFILER_PREFIX, Program, claimed_nodes
from sferic.report import FallbackEvent, Report, TraceEvent, report_of
from sferic.transforms.autograd import generic_ops
from sferic.transforms.cuda_graphs import obstacles

_MAX_LISTED_OPS = 12


@frozen(repr=False)
class Explanation:
    """Print it. `kernels` holds the source of each generated kernel by name, and `program` the generated Python."""

    text: str
    kernels: dict[str, str]
    program: str | None

    def __repr__(self) -> str:
        return self.text

    def __contains__(self, words: str) -> bool:
        return words in self.text


def explain(compiled: object, *, profile: Callable[[], object] | None = None) -> Explanation:
    """Say what happened to a compiled function or module.

    `profile` is a function that calls it, such as `lambda: fast(x)`. It runs twice, and each kernel is timed.
    """
    report = report_of(compiled)
    sections = {"Run time by kernel": list(_run_times(profile))} if profile else {}
    sections = {"Traces and fallbacks": [line for event in report.events for line in _event(*event)]} | sections
    program = report.last_program()
    if program is not None:
        sections |= {
            "Claims in the last program": list(_claims(program)),
            "Declined": list(_refusals(program)),
            "Gradients by torch's own formula, for want of a rule": generic_ops(program.stages["autograd"]),
            "CUDA graphs": list(_cuda_graphs(program)),
            "Compile time": list(_compile_times(report, program)),
        }
    stats = report.stats()
    text = f"{report.name}: {stats.calls} calls, {stats.hits} hits, {stats.traces} traces, {stats.fallbacks} fallbacks"
    for title, lines in sections.items():
        if lines:
            text += f"\n\n{title}\n" + textwrap.indent("\n".join(lines), "  ")
    if program is None:
        return Explanation(text, {}, None)
    return Explanation(text, _sources(program), program.source)


def show(target: object, stage: str | None = None, *, kernels: bool = False) -> None:
    """Print a graph, or a stage of a compiled function (default: the last), in colour on a terminal.

    With `kernels=True`, each generated kernel's source follows its node in the last stage.
    """
    if isinstance(target, Graph):
        print(in_colour(str(target)))
        return
    report = report_of(target)
    program = report.last_program()
    if program is None:
        raise SfericError(f"{report.name} has no graph: call it first, or see `sferic.explain` for why it fell back")
    if stage is not None and stage not in program.stages:
        raise SfericError(f"there is no stage {stage!r}. The stages are: {', '.join(program.stages)}")
    sources = {key: kernel.source for key, kernel in program.kernels.items() if kernels}
    graph = program.stages[stage or list(program.stages)[-1]]
    print(in_colour(format_graph(graph, lambda node: sources.get(id(node)))))


def _event(call: int, event: TraceEvent | FallbackEvent) -> Iterator[str]:
    if isinstance(event, FallbackEvent):
        place = f" at {event.where}" if event.where and str(event.where) not in event.reason else ""
        yield f"call {call}: fell back{place}: {event.reason}"
    else:
        yield f"call {call}: traced: {event.reason}"
        yield from (f"  {note}" for note in (event.program.notes if event.program else ()))


def _claims(program: Program) -> Iterator[str]:
    taken: dict[str, dict[str, None]] = defaultdict(dict)
    for decision in program.decisions:
        taken[decision.executor.name][decision.op + ("*" if decision.decomposition else "")] = None
    nodes = list(claimed_nodes(program.stages["reinplace"].nodes))
    for node in nodes:
        if isinstance(node.op, PatternRegion):
            taken[str(node.executor)][f"({' + '.join(str(inner.op) for inner in node.op.graph.nodes)})"] = None
    for executor, count in Counter(str(node.executor) for node in nodes).most_common():
        ops = ", ".join(taken[executor]) or "views and copies"
        yield textwrap.fill(f"{executor}: {count} calls, for {ops}", 116, subsequent_indent="    ")
    if any(decision.decomposition for decision in program.decisions):
        yield "* decomposed into primitives"


def _refusals(program: Program) -> Iterator[str]:
    ops: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for decision in program.decisions:
        for refusal in decision.refusals:
            ops[refusal][decision.op] = None
    for (executor, reason), refused in sorted(ops.items(), key=lambda item: item[0][0]):
        more = f" and {len(refused) - _MAX_LISTED_OPS} more" if len(refused) > _MAX_LISTED_OPS else ""
        yield f"{executor}: {', '.join(list(refused)[:_MAX_LISTED_OPS])}{more}: {reason}"


def _cuda_graphs(program: Program) -> Iterator[str]:
    if "cuda_graphs" not in program.stages:
        return
    yield from (kernel.call.report() for kernel in program.kernels.values() if kernel.name == "cuda_graph")  # type: ignore[attr-defined]
    for node, reason in obstacles(program.stages["autograd"]):
        yield f"{node.op}{f' at {node.source}' if node.source else ''} stays outside: {reason}"


def _compile_times(report: Report, program: Program) -> Iterator[str]:
    recording = sum(
        event.seconds for _, event in report.events if type(event) is TraceEvent and event.program is program
    )
    seconds = {"capture (the first call)": recording} | program.seconds
    yield from (f"{1e3 * spent:8.1f} ms  {stage}" for stage, spent in seconds.items())
    yield f"{1e3 * sum(seconds.values()):8.1f} ms  in all"


def _run_times(call: Callable[[], object]) -> Iterator[str]:
    for _ in range(2):  # the first run links a program in which each kernel is called by itself
        with torch.profiler.profile() as profiler:
            call()
    events = [event for event in profiler.key_averages() if event.key.startswith(PROFILER_PREFIX)]
    times = {event.key: (max(event.cpu_time_total, event.device_time_total), event.count) for event in events}
    total = sum(micros for micros, _ in times.values())
    for label, (micros, count) in sorted(times.items(), key=lambda item: -item[1][0]):
        yield f"{micros:10.1f} us {micros / (total or 1):6.1%} {count:4} calls  {label.removeprefix(PROFILER_PREFIX)}"
    if not times:
        yield "no compiled code ran"


def _sources(program: Program) -> dict[str, str]:
    names: Counter[str] = Counter()
    sources = {}
    for source, name in {kernel.source: kernel.name for kernel in program.kernels.values() if kernel.source}.items():
        names[name] += 1
        sources[name if names[name] == 1 else f"{name}_{names[name]}"] = source
    return sources
