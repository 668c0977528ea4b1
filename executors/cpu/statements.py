"""Writing a kernel's steps as C statements, each hoisted to the outermost loop where it can stand."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import attrs
import torch

from sferic.executors.cpu import operations
from sferic.executors.cpu.native import Scratch
from sferic.executors.cpu.operations import TYPES, CValue
from sferic.executors.cpu.schedule import WIDEST
from sferic.executors.fusion import loop_ir
from sferic.executors.fusion.indices import Atom, Axis, Index, Indirect, exact_quotient
from sferic.executors.fusion.loop_ir import Elementwise, IndexBelow, IndexValue, Load, LoopKernel
from sferic.ir.ops.primitives import COMPARISONS
from sferic.ir.sizes import Dim


@attrs.frozen
class InputSlot:
    """The fusion's argument at this position."""

    position: int


@attrs.frozen
class OutputSlot:
    """The fusion's output at this position."""

    position: int


ArgumentSlot = InputSlot | OutputSlot | Scratch | Dim | float


class CSignature:
    """The arguments of a generated C function, collected as its statements ask for them.

    Sizes and strides are arguments too, and so are the constants that tend to differ from layer to layer. That costs a
    kernel next to nothing, and lets layers of different widths share one build.
    """

    def __init__(self, kernel: LoopKernel) -> None:
        self.slots: list[ArgumentSlot] = []
        self._kernel = kernel
        self._names: dict[object, str] = {}
        self._declarations: dict[str, str] = {}

    def input(self, position: int) -> str:
        parameter = self._kernel.parameters[position]
        kind, slot = TYPES[parameter.dtype], InputSlot(position)
        if parameter.is_tensor:
            return self._declare(slot, slot, "in", f"const {kind.stored} *", "p")
        return self._declare(slot, slot, "x", f"const {kind.held} ", "f" if kind.held == "f64" else "i")

    def output(self, position: int) -> str:
        stored = TYPES[self._kernel.stores[position].dtype].stored
        return self._declare(OutputSlot(position), OutputSlot(position), "out", f"{stored} *", "p")

    def rename(self, slot: InputSlot | OutputSlot, name: str) -> None:
        """Have a tensor be no argument, but a pointer that the function defines by itself."""
        self._names[slot] = name

    def extent(self, axis: int) -> str:
        return self.number(f"size{axis}_", self._kernel.sizes[axis])

    def number(self, role: str, value: Dim) -> str:
        """Equal numbers share a name only within a role, so the source is the same whether or not sizes coincide."""
        return str(value) if value in (0, 1) else self.setting(role, value)

    def setting(self, role: str, value: Dim) -> str:
        """A number that is passed as an argument even if it is 0 or 1."""
        return self._declare((role, value), value, role, "const i64 ", "i")

    def constant(self, step: loop_ir.Immediate) -> CValue:
        value = step.value
        is_count_or_epsilon = isinstance(value, float) and ((value > 2 and value.is_integer()) or 0 < value < 1e-4)
        if not is_count_or_epsilon:
            return operations.constant(step)
        return CValue(self._declare(step, value, "constant", f"const {TYPES[step.dtype].held} ", "f"), step.dtype)

    def scratch(self, key: object, element: str, scratch: Scratch) -> str:
        return self._declare(key, scratch, "scratch", f"{element} *", "p")

    def declarations(self, words: set[str]) -> list[str]:
        """The lines that define those of `words` that are arguments."""
        return [line for name, line in self._declarations.items() if name in words]

    def _declare(self, key: object, slot: ArgumentSlot, stem: str, c_type: str, member: str) -> str:
        if key not in self._names:
            self.slots.append(slot)
            name = self._names[key] = f"{stem}{len(self.slots)}"
            self._declarations[name] = f"{c_type}{name} = a[{len(self.slots)}].{member};"
        return self._names[key]


@attrs.define
class _CBlock:
    axes: frozenset[int]
    lines: list[str] = attrs.Factory(list)
    terms: dict[int, CValue] = attrs.Factory(dict)


class CFunctionBody:
    """The statements of one C function. Axis 3 is the variable `i3`, and step 5 is `v5`.

    With `stop`, the loop over the vector axis may start anywhere, and ends at that variable.
    """

    def __init__(self, kernel: LoopKernel, vector: int, signature: CSignature, stop: str | None = None) -> None:
        self.kernel, self.vector, self.signature, self.stop = kernel, vector, signature, stop
        self.scopes = [_CBlock(frozenset())]
        # How many lanes hold elements. All but the last vector of a row are full.
        self.count = "LANES" if _fills_vectors(kernel.sizes[vector]) and not stop else "count"

    def write(self, *lines: str) -> None:
        self.scopes[-1].lines += lines

    @contextmanager
    def block(self, header: str, axes: Iterable[int]) -> Iterator[None]:
        """A loop over `axes`. It is written when it closes, so what is hoisted out of it comes first."""
        self.scopes.append(_CBlock(frozenset(axes)))
        if self.vector in self.scopes[-1].axes and self.count == "count":
            stop = self.stop or self.signature.extent(self.vector)
            self.write(f"const int count = least({stop} - i{self.vector}, LANES);")
        yield
        self._write_block(header, self.scopes.pop().lines)

    @contextmanager
    def peeled_loop(self, start: str, stop: str) -> Iterator[None]:
        """The loop over the vector axis, written twice: for the full vectors, and for what is left."""
        self.scopes.append(_CBlock(frozenset([self.vector])))
        yield
        name, lines = f"i{self.vector}", self.scopes.pop().lines
        full = f"for (i64 {name} = {start}; {name} <= {stop} - LANES; {name} += LANES)"
        self._write_block(full, ["const int count = LANES;", *lines])
        left = f"({stop} - {start}) & (LANES - 1)"
        self._write_block(f"if ({left})", [f"const int count = {left};", f"const i64 {name} = {stop} - count;", *lines])

    def _write_block(self, header: str, lines: list[str]) -> None:
        self.write(f"{header} {{", *(f"  {line}" for line in lines), "}")

    def define(self, at: int, expression: str, is_vector: bool) -> None:
        """Give a step its value in the innermost scope."""
        term = self.scopes[-1].terms[at] = CValue(f"v{at}", self.kernel.steps[at].dtype, is_vector)
        self.write(f"const {term.c_type} {term.text} = {expression};")

    def compute(self, wanted: Iterable[int]) -> None:
        """Write whatever these steps need and no scope has yet."""
        pending, missing = list(wanted), set()
        while pending:
            at = pending.pop()
            if at not in missing and self._level(at) is None:
                missing.add(at)
                pending += loop_ir.operands(self.kernel.steps[at])
        for at in sorted(missing):
            self._write_step(at)

    def term(self, at: int) -> CValue:
        return next(scope.terms[at] for scope in self.scopes if at in scope.terms)

    def store(self, number: int) -> None:
        store = self.kernel.stores[number]
        kind, value, pointer = TYPES[store.dtype], self.term(store.value), self.signature.output(number)
        stride = store.index.stride(self.vector)
        if stride == 0 and not value.is_vector and kind.stored != "u16":
            self.write(f"{pointer}[{self.index(store.index)}] = {value.text};")
        elif stride is not None:
            apart, count = ("1", "1") if stride == 0 else (self.stride(self.vector, stride), self.count)
            self.write(f"store_{kind.name}({self.address(pointer, store.index)}, {apart}, {value.vector}, {count});")
        else:
            lanes = f"lanes{number}"
            self.write(f"{kind.stored} {lanes}[LANES];", f"store_{kind.name}({lanes}, 1, {value.vector}, LANES);")
            self.write(f"EACH_LANE({self.count}) {pointer}[{self.index(store.index, by_lane=True)}] = {lanes}[lane];")

    def index(self, index: Index, by_lane: bool = False) -> str:
        """The index of the first lane, or of the lane called `lane`."""
        parts = [
            self._atom(atom, by_lane) + ("" if stride == 1 else f" * {self.stride(atom, stride)}")
            for atom, stride in index.terms
        ]
        offset = self.signature.number("offset", index.offset)
        return " + ".join(parts if parts and offset == "0" else [*parts, offset])

    def stride(self, along: Atom | int, stride: Dim) -> str:
        axis = along.number if isinstance(along, Axis) else along
        return self.signature.number(f"stride{axis}_" if isinstance(axis, int) else "stride", stride)

    def address(self, pointer: str, index: Index) -> str:
        return f"{pointer} + ({self.index(index)})"

    def _atom(self, atom: Atom, by_lane: bool) -> str:
        if isinstance(atom, Axis):
            return f"(i{atom.number} + lane)" if by_lane and atom.number == self.vector else f"i{atom.number}"
        if isinstance(atom, Indirect):
            return self.term(atom.step).lane
        # A constant divisor is built in, and so becomes a product. A symbolic one is zero only if nothing is read.
        divisor, size = (
            dim if isinstance(dim, int) else f"most({self.signature.number('divisor', dim)}, 1)"
            for dim in (atom.divisor, atom.size)
        )
        return f"(({self.index(atom.index, by_lane)}) / {divisor} % {size})"

    def _level(self, at: int) -> int | None:
        return next((level for level, scope in enumerate(self.scopes) if at in scope.terms), None)

    def _write_step(self, at: int) -> None:
        step = self.kernel.steps[at]
        axes = step.index.axes if isinstance(step, loop_ir.IndexedStep) else frozenset()
        levels = [level for level, scope in enumerate(self.scopes) if not axes.isdisjoint(scope.axes)]
        levels += [self._level(operand) or 0 for operand in loop_ir.operands(step)]
        scope = self.scopes[max(levels, default=0)]
        if isinstance(step, loop_ir.Immediate):
            scope.terms[at] = self.signature.constant(step)
            return
        is_vector = self.vector in axes or any(self.term(operand).is_vector for operand in loop_ir.operands(step))
        is_vector = is_vector and not (isinstance(step, IndexBelow) and self._splits_no_vector(step))
        result = CValue(f"v{at}", step.dtype, is_vector)
        match step:
            case loop_ir.ScalarArgument():
                lines = _definition(result, self.signature.input(step.parameter))
            case IndexValue():
                lines = self._position(step, result)
            case IndexBelow():
                lines = self._below(step, result)
            case Load():
                lines = self._load(step, result)
            case loop_ir.CheckedIndex():
                lines = self._checked(step, result)
            case Elementwise():
                lines = self._apply(step, result)
            case _:
                raise AssertionError("a reduction is defined by the sweep that makes it")
        scope.terms[at] = result
        scope.lines += lines

    def _lane_stride(self, index: Index) -> Dim | None:
        """How far an index moves from one lane to the next, if that is constant."""
        return None if any(self.term(at).is_vector for at in index.indirect_steps) else index.stride(self.vector)

    def _splits_no_vector(self, step: IndexBelow) -> bool:
        dims = (step.limit - step.index.offset, *step.index.other_strides(self.vector))
        return not self.stop and self._lane_stride(step.index) == 1 and all(map(_fills_vectors, dims))

    def _position(self, step: IndexValue, result: CValue) -> list[str]:
        if not result.is_vector:
            return _definition(result, self.index(step.index))
        stride = self._lane_stride(step.index)
        if stride is None:
            return self._by_lane(result, self.index(step.index, by_lane=True))
        apart = self.stride(self.vector, stride)
        return _definition(result, f"CONVERT(LANE_NUMBERS, vi64) * {apart} + ({self.index(step.index)})")

    def _below(self, step: IndexBelow, result: CValue) -> list[str]:
        limit = self.signature.number("limit", step.limit)
        if not result.is_vector:
            return _definition(result, f"{self.index(step.index)} < {limit}")
        if self._lane_stride(step.index) == 1:
            return _definition(result, f"first_lanes({limit} - ({self.index(step.index)}))")
        return self._by_lane(result, f"-({self.index(step.index, by_lane=True)} < {limit})")

    def _load(self, step: Load, result: CValue) -> list[str]:
        kind, pointer = TYPES[step.dtype], self.signature.input(step.parameter)
        guard = None if step.guard is None else self.term(step.guard)
        stride, is_masked = self._lane_stride(step.index), guard is not None and guard.is_vector
        if stride is None or (is_masked and stride != 1):
            return self._load_by_lane(step, result, guard)
        address = self.address(pointer, step.index)
        if guard and is_masked:
            mask = f"{guard.text} & (LANE_NUMBERS < {self.count})"
            return _definition(result, f"load_some_{kind.name}({address}, {mask})")
        if not result.is_vector and kind.stored == "u16":
            expression = f"load_{kind.name}({address}, 1, 1)[0]"
        elif not result.is_vector:
            expression = f"{pointer}[{self.index(step.index)}]" + (" != 0" if step.dtype == torch.bool else "")
        elif stride == 2 and step.dtype == torch.float32:
            expression = f"read_alternate_f32({address}, {self.count})"
        else:
            expression = f"load_{kind.name}({address}, {self.stride(self.vector, stride)}, {self.count})"
        if guard:
            condition = f"choice({guard.text})" if result.is_vector else guard.text
            expression = f"{condition} ? {expression} : ({result.c_type}){{0}}"
        return _definition(result, expression)

    def _load_by_lane(self, step: Load, result: CValue, guard: CValue | None) -> list[str]:
        kind, lanes = TYPES[step.dtype], f"{result.text}_lanes"
        element = f"{self.signature.input(step.parameter)}[{self.index(step.index, by_lane=True)}]"
        return [
            f"{kind.stored} {lanes}[LANES] = {{0}};",
            f"EACH_LANE({self.count}) {f'if ({guard.lane}) ' if guard else ''}{lanes}[lane] = {element};",
            *_definition(result, f"load_{kind.name}({lanes}, 1, LANES)"),
        ]

    def _checked(self, step: loop_ir.CheckedIndex, result: CValue) -> list[str]:
        index, inside = self.term(step.operand), f"{result.text}_inside"
        guard = CValue("1", torch.bool) if step.guard is None else self.term(step.guard)
        size = self.signature.number("bound", step.size)
        if result.is_vector:
            test = f"le_i64((vi64){{0}}, {index.vector}) & lt_i64({index.vector}, splat_i64({size}))"
            failed = f"any_lane(~{inside} & {guard.vector} & (LANE_NUMBERS < {self.count}))"
            value = f"where_i64({inside}, {index.vector}, (vi64){{0}})"
        else:
            test = f"0 <= {index.text} && {index.text} < {size}"
            failed, value = f"!{inside} && {guard.text}", f"{inside} ? {index.text} : 0"
        tested = _definition(CValue(inside, torch.bool, result.is_vector), test)
        return [*tested, f"if ({failed}) error = INDEX_OUT_OF_RANGE;", *_definition(result, value)]

    def _apply(self, step: Elementwise, result: CValue) -> list[str]:
        terms = [self.term(operand) for operand in step.operands]
        if step.op == "cast":
            return _definition(result, operations.fitted(operations.cast_expression(terms[0], step.dtype), result))
        if bits := operations.bit_form(self.kernel, step):
            return _definition(result, f"{terms[0].text} {bits}")
        if step.op in COMPARISONS and result.is_vector:
            terms = self._as_lane_numbers(step, terms)
        scalar = operations.scalar_expression(step.op, [term.lane for term in terms], terms[-1].dtype)
        expression = operations.vector_expression(step.op, terms) if result.is_vector else scalar
        if expression is None:
            return self._by_lane(result, scalar)
        return _definition(result, operations.fitted(expression, result))

    def _as_lane_numbers(self, step: Elementwise, terms: list[CValue]) -> list[CValue]:
        """A position along the vector is compared with a scalar in 32 bits, at a fraction of the cost."""
        for side, operand in enumerate(step.operands):
            position, other = self.kernel.steps[operand], terms[1 - side]
            if isinstance(position, IndexValue) and not other.is_vector and self._lane_stride(position.index) == 1:
                texts = ["LANE_NUMBERS", f"as_lane({other.text}, {self.index(position.index)})"]
                return [CValue(text, torch.int32, is_vector=True) for text in (texts[side], texts[1 - side])]
        return terms

    def _by_lane(self, result: CValue, expression: str) -> list[str]:
        name = result.text
        return [f"{result.c_type} {name} = {{0}};", f"EACH_LANE({self.count}) {name}[lane] = {expression};"]


def _definition(result: CValue, expression: str) -> list[str]:
    return [f"const {result.c_type} {result.text} = {expression};"]


def _fills_vectors(size: Dim) -> bool:
    """Whether a size is a whole number of vectors on every processor."""
    return exact_quotient(size, WIDEST) is not None
