"""Builds kernels for the registry: all the C at once, then a launcher for each node."""

from collections.abc import Sequence

from sferic.executors.cpu.native import toolchain
from sferic.executors.cpu.native.launcher import launcher, units_of
from sferic.executors.cpu.native.plan import Plan, plan
from sferic.executors.cpu.native.routine import Lowering
from sferic.ir.graph import Node
from sferic.registry.executor import Kernel


def build(nodes: Sequence[Node], lower: Lowering) -> list[Kernel | Exception]:
    """A kernel for each node, or the reason why there is none."""
    plans = [_plan_or_error(node, lower) for node in nodes]
    loaded = toolchain.load([unit for laid_out in plans if isinstance(laid_out, Plan) for unit in units_of(laid_out)])
    errors = {unit: found for unit, found in loaded.items() if isinstance(found, Exception)}
    functions = {unit: found for unit, found in loaded.items() if not isinstance(found, Exception)}

    def kernel(laid_out: Plan) -> Kernel | Exception:
        for unit in units_of(laid_out):
            if unit in errors:
                return errors[unit]
        routines = [step.routine for step in laid_out.steps]
        name = routines[0].name if len(routines) == 1 else f"run_of_{len(routines)}"
        source = "\n".join(dict.fromkeys(routine.source for routine in routines))
        return Kernel(launcher(laid_out, functions), name, source)

    return [kernel(laid_out) if isinstance(laid_out, Plan) else laid_out for laid_out in plans]


def _plan_or_error(node: Node, lower: Lowering) -> Plan | Exception:
    try:
        return plan(node, lower)
    except Exception as error:  # the registry reports it, and offers the node to the next executor
        return error
