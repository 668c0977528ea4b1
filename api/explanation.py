"""`sferic.explain`: who claimed what, why each trace and fallback happened, and where the time went."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
from attrs import frozen

from sferic.ir.errors import SfericError
from sferic.ir.graph import Effect, Graph, Node
from sferic.ir.operators import Op
from sferic.ir.ops.autograd import placeholder
from sferic.ir.ops.memory import own
from sferic.ir.ops.tapes import tape
from sferic.ir.regions import PatternRegion
from sferic.ir.text import in_colour
from sferic.ir.text.printer import format_graph
from sferic.ir.types import format_type
from sferic.linking import PROFILER_PREFIX, claimed_nodes
from sferic.pipeline import Program
from sferic.report import FallbackEvent, LoadEvent, Report, Stats, TraceEvent, report_of
from sferic.transforms.autograd import generic_ops
from sferic.transforms.cuda_graphs import obstacles

_MAX_LISTED_OPS = 12
_MAX_LISTED_INPUTS = 4


@frozen(repr=False)
class Explanation:
    """Print it. `kernels` holds the source of each generated kernel by name, and `program` the last call's Python."""

    text: str
    kernels: dict[str, str]
    program: str | None
    programs: dict[int, str]  # the Python of each variant, by the number of the call that traced it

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
    sections["Opaque calls"] = list(_opaque_calls(report))
    last, traced = report.last_program(), report.programs()
    programs, sources = [program for _, program in traced], dict[int, str]()
    for call, program in traced:  # a call that is split may have traced several segments
        sections.setdefault(f"Claims in the program of call {call}", []).extend([*_inputs(program), *_claims(program)])
        sources[call] = f"{sources[call]}\n\n{program.source}" if call in sources else program.source
    _, *children = report.family()
    sections["Modules that are compiled by themselves"] = [line for child in children for line in _child(child)]
    programs += [program for child in children for _, program in child.programs()]
    generic = [op for program in programs for op in generic_ops(program.stages["autograd"])]
    sections |= {
        "Declined": list(_refusals(programs)),
        "Gradients by torch's own formula, for want of a rule": list(dict.fromkeys(generic)),
        "CUDA graphs": [line for program in programs for line in _cuda_graphs(program)],
        "Compile time": list(_compile_times(report, programs)) if programs else [],
    }
    text = _counts(report.name, report.stats())
    for title, lines in sections.items():
        if lines:
            text += f"\n\n{title}\n" + textwrap.indent("\n".join(lines), "  ")
    return Explanation(text, _sources(programs), last.source if last else None, sources)


def program_of(report: Report, call: int | None) -> Program | None:
    """The last program that this call traced, or by default, the last call's."""
    if call is None:
        return report.last_program()
    programs = dict(report.programs())
    if call not in programs:
        known = ", ".join(map(str, programs)) or "none"
        raise SfericError(f"call {call!r} of {report.name} made no program. The calls that did are: {known}")
    return programs[call]


def show(target: object, stage: str | None = None, *, kernels: bool = False, call: int | None = None) -> None:
    """Print a graph, or a stage of a compiled function (default: the last), in colour on a terminal.

    With `kernels=True`, each generated kernel's source follows its node in the last stage. `call` is the number of a
    call that traced, as `explain` gives it.
    """
    if isinstance(target, Graph):
        print(in_colour(str(target)))
        return
    report = report_of(target)
    program = program_of(report, call)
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
    elif isinstance(event, LoadEvent):
        yield f"call {call}: loaded a variant {event.reason}"
    else:
        first, *rest = re.split(r"\. (?=[A-Za-z])", event.reason)
        yield f"call {call}: traced: {first}"
        yield from (f"  {sentence}" for sentence in rest)
        yield from (f"  {note}" for note in (event.program.notes if event.program else ()))


def _inputs(program: Program) -> Iterator[str]:
    """What tells one program from another, so no weights."""
    inputs = [value for value in program.stages["captured"].inputs if not (value.is_tensor and value.tensor.static)]
    shown = [f"{value.name}: {format_type(value.type)}" for value in inputs[:_MAX_LISTED_INPUTS]]
    if shown:
        yield _wrapped(f"for {', '.join(shown)}{', ...' * (len(inputs) > len(shown))}")


def _wrapped(line: str) -> str:
    return textwrap.fill(line, 116, subsequent_indent="    ")


def _is_bookkeeping(node: Node) -> bool:
    """Whether a node that is left to torch computes no tensor: a view, a check, or arithmetic on Python's numbers."""
    if node.executor != "torch" or not isinstance(node.op, Op) or node.writes or node.effect > Effect.CHECK:
        return False
    if not any(output.is_tensor for output in node.outputs):
        return node.op.is_own
    return bool(node.aliases) and None not in node.aliases


def _bookkeeping_ops(program: Program) -> set[str]:
    nodes = [*claimed_nodes(program.stages["claim"].nodes), *claimed_nodes(program.stages["reinplace"].nodes)]
    work = {str(node.op) for node in nodes if not _is_bookkeeping(node)}
    # A tape's op has a section of its own, and no user could do anything about the other two.
    return {str(node.op) for node in nodes} - work | {str(op) for op in (tape, placeholder, own)}


def _opaque_calls(report: Report) -> Iterator[str]:
    calls = (call for part in report.family() for call in part.opaque_calls)
    yield from (f"{call.where}: {call.reason}" if call.where else call.reason for call in calls)


def _child(report: Report) -> Iterator[str]:
    yield _counts(report.name, Stats(report.calls, report.hits, report.traces, report.fallbacks))
    yield from (f"  {line}" for event in report.events for line in _event(*event))
    if program := report.last_program():
        yield from (textwrap.indent(line, "  ") for line in _claims(program))


def _counts(name: str, stats: Stats) -> str:
    return f"{name}: {stats.calls} calls, {stats.hits} hits, {stats.traces} traces, {stats.fallbacks} fallbacks"


def _claims(program: Program) -> Iterator[str]:
    nodes = list(claimed_nodes(program.stages["reinplace"].nodes))
    work = [node for node in nodes if not _is_bookkeeping(node)]
    taken: dict[str, dict[str, None]] = defaultdict(dict)
    for decision in program.decisions:
        if decision.executor.name != "torch":
            taken[decision.executor.name][decision.op + ("*" if decision.decomposition else "")] = None
    for node in work:
        if isinstance(node.op, PatternRegion):
            taken[str(node.executor)][f"({' + '.join(str(inner.op) for inner in node.op.graph.nodes)})"] = None
        elif node.executor == "torch":
            taken["torch"][str(node.op)] = None
    for executor, count in Counter(str(node.executor) for node in work).most_common():
        yield _wrapped(f"{executor}: {count} calls, for {', '.join(taken[executor]) or 'views and copies'}")
    if len(nodes) > len(work):
        yield f"bookkeeping: {len(nodes) - len(work)} views, checks and sums of Python numbers"
    if any(decision.decomposition for decision in program.decisions):
        yield "* decomposed into primitives"


def _refusals(programs: Iterable[Program]) -> Iterator[str]:
    ops: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for program in programs:
        bookkeeping = _bookkeeping_ops(program)
        for decision in program.decisions:
            for refusal in () if decision.op in bookkeeping else decision.refusals:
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


def _compile_times(report: Report, programs: Iterable[Program]) -> Iterator[str]:
    """Summed over the programs."""
    seconds: dict[str, float] = defaultdict(float)
    seconds["capture"] = sum(e.seconds for part in report.family() for _, e in part.events if type(e) is TraceEvent)
    for program in programs:
        for stage, spent in program.seconds.items():
            seconds[stage] += spent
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


def _sources(programs: Iterable[Program]) -> dict[str, str]:
    names: Counter[str] = Counter()
    sources = {}
    kernels = [kernel for program in programs for kernel in program.kernels.values()]
    for source, name in {kernel.source: kernel.name for kernel in kernels if kernel.source}.items():
        names[name] += 1
        sources[name if names[name] == 1 else f"{name}_{names[name]}"] = source
    return sources
