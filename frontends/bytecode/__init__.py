"""The bytecode frontend: an interpreter that runs a call for real, and records what it needs to repeat it.

An object is *outside* if it existed before the call, and *fresh* if the call made it. A read from an outside object
becomes a guard or a graph input, and a write becomes an effect. A *refusal* ends the recording, but not the call.
A tensor's *history* is its `grad_fn`, with the autograd nodes behind that.

From the top down, each importing only from those below it (the interpreter is passed down as `vm`):

    capture.py        the way in: runs one call, and assembles its graph, guards and effects
    causes.py         what the recording has assumed, in the user's terms
    driver.py         runs a function that makes opaque calls, and learns where to split it
    segments.py       a function's barriers, and the segments between them
    loops.py          lets a segment go round a loop that began before it
    rules/            what to do for each callable that isn't interpreted. Its docstring says how to add a rule
    backward.py       records a backward that the call runs, with the hooks and `Function`s that it calls
    subclass_gradients.py  the gradients in it that are tensor subclasses
    shared_memory.py  the views of such tensors that no node shows
    histories.py      what is left of autograd's graph after such a call
    spent.py          what stands in for a history that the call's backward has freed
    recipes.py        how later calls rebuild the fresh objects that outlive the call
    control.py        instructions: jumps, calls, generators, exceptions, imports and `match`
    instructions.py   instructions: variables, containers and operators
    interpreter.py    the loop over instructions, exceptions, and refusals
    rewinding.py      takes back an instruction whose error may be the interpreter's own
    calls.py          the table of rules, and the choice of how each call is made
    protocols/        attributes, items, operators, iteration and text, step by step as CPython does them
    number_lists.py   outside lists of numbers that the guards turn into tensors
    lookups.py        look-ups with a changing key, which the guards repeat
    op_bodies.py      whether a custom op's Python body deals with state outside itself
    settings.py       pure functions that turn out to read the locale or another setting
    containers.py     guards and effects for outside dicts, lists, deques and sets
    outside.py        the path of each outside object, with the call's guards, inputs and effects
    torch_recorder.py  the recorder of tensor ops, extended with what the dispatcher never sees
    global_state.py   guards and effects for torch's switches, such as grad mode and autocast
    save_policy.py    which ops a selective checkpoint saves
    rehearsal.py      how to take a trace back, so that a user's pass applies to that call too
    forecast.py       how large the graph will grow, judged by the loops that are running
    frames.py         interpreted frames, and real frames and generators that stand for them
    deferred.py       text and NumPy scalars that later calls make anew
    kinds.py          which types are guarded by value, by identity or by their contents
    decoder.py        each Python version's bytecode as one instruction set
"""

from sferic.frontends.bytecode import control, instructions, rules
from sferic.frontends.bytecode.capture import CapturedCall, Repeatable, capture
from sferic.frontends.bytecode.decoder import KNOWN_VERSIONS, VERSION
from sferic.frontends.bytecode.driver import Driver, OpaqueCall, Plan
from sferic.frontends.bytecode.interpreter import Opacity, Refusal, has_stack_room
from sferic.frontends.bytecode.segments import UNCOMPILED, Segment

__all__ = [
    "KNOWN_VERSIONS", "UNCOMPILED", "VERSION", "CapturedCall", "Driver", "Opacity", "OpaqueCall", "Plan", "Refusal",
    "Repeatable", "Segment", "capture", "control", "has_stack_room", "instructions", "rules",
]  # fmt: skip
