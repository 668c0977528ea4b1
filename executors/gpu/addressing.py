"""Writing where a tile lies: its positions and masks, and the loads and stores that use them."""

import contextlib
from collections.abc import Iterator

import torch

from sferic.executors.fusion.indices import Axis, Index, Indirect
from sferic.executors.fusion.loop_ir import Load, Store
from sferic.executors.gpu.source import AccessPattern, LaunchSignature, TileSyntax, TileValue, span_of
from sferic.executors.gpu.stages import LaunchStage
from sferic.executors.gpu.tiling import VECTOR, Tile, vector_of
from sferic.ir.sizes import Dim


class TileAddressing(TileSyntax):
    """Turns the stage's indices into expressions over a tile's rows ("x") and columns ("r").

    If the tile has a `lead`, it is laid over that index's aligned vectors, and is called a *window*. A row then begins
    up to 7 elements into its window. A load takes whole vectors, and so a few elements too many, which are masked
    later: an aligned vector lies in one page. A store moves the whole vectors, and then the elements at the edges.
    """

    def __init__(self, stage: LaunchStage, tile: Tile, signature: LaunchSignature) -> None:
        super().__init__(tile, signature)
        self.stage = stage
        self.groups = {"x": stage.rows, "r": stage.columns}
        self.inner = "r" if stage.inner in stage.columns else "x"
        self.is_shifted = tile.lead is not None and self.inner == "r"
        self.values: dict[int, TileValue] = {}  # by step
        self.positions: dict[object, TileValue] = {}  # row and column numbers and masks, each computed once in a scope
        self.starts: dict[str, str] = {}

    @contextlib.contextmanager
    def over(self, group: str, looped: bool) -> Iterator[None]:
        """The scope of one tile of a group. What is computed in a loop is forgotten after it."""
        if not looped:
            if group not in self.positions:
                self._enter(group, self.first_start(group))
            yield
            return
        outside = dict(self.values), dict(self.positions)
        extent = self.extent(group) + (VECTOR - 1 if self.is_shifted and group == "r" else 0)
        with self.loop(group, self.size(extent)) as start:
            self._enter(group, start)
            yield
        self.values, self.positions = outside

    def extent(self, group: str) -> Dim:
        return self.stage.extent(self.groups[group])

    def _enter(self, group: str, start: str) -> None:
        self.starts[group] = start
        self.positions[group] = window = self.position(group, start)
        if (lead := self.tile.lead) is None or group != self.inner:
            return
        across = tuple(term for term in lead.terms if Index((term,)).axes.isdisjoint(self.groups[group]))
        first = self.index_value(self.index(Index(across, lead.offset)))
        shift = self._integer(f"{first.text} % {VECTOR}", first)
        # Written as a product, since Triton must see that it is a multiple.
        aligned = self._integer(f"{first.text} {self.quotient} {VECTOR} * {VECTOR} + {window.text}", first, window)
        self.positions |= {"window": window, "shift": shift, "lead": aligned}
        if self.is_shifted:
            self.positions[group] = self._integer(f"{window.text} - {shift.text}", window, shift)

    def read(self, step: Load) -> TileValue:
        tensor = self.signature.tensor(step.parameter, step.dtype)
        if step.guard is None and self._leads(step.parameter, step.index):
            width, index = vector_of(step.dtype), self.positions["lead"]
            touched = self._in_window("<", self.size(self.extent(self.inner) + width - 1), width)
            mask = self.mask(index.span.replace(self.inner, ""), touched)
            return self.load(tensor, index, mask, AccessPattern(step.parameter, step.index, width=width))
        index, guard = self.index(step.index), self.guard(step.guard)
        mask = self.mask(span_of([index, guard]), guard)
        return self.load(tensor, index, mask, self._pattern(step.parameter, step.index, step.guard))

    def write_out(self, slot: int, store: Store, span: str) -> None:
        # Of the points that share an element, the first one writes it.
        absent = [(g, at) for g in span for at, axis in enumerate(self.groups[g]) if axis not in store.index.axes]
        places = [self._axes_position(g, at, at + 1) for g, at in absent if self.stage.sizes[self.groups[g][at]] != 1]
        firsts = [self.define(torch.bool, place.span, f"{place.text} == 0") for place in places]
        tensor, value = self.signature.tensor(slot, store.dtype), self.convert(self.values[store.value], store.dtype)
        is_led = self._leads(slot, store.index)
        index = self.positions["lead"] if is_led else self.index(store.index)
        index = TileValue(self.widen(index, span), index.dtype, span)
        mask = self.mask(span, *firsts)
        if not is_led:
            self.store(tensor, index, value, mask, self._pattern(slot, store.index))
            return
        width, extent, start = vector_of(store.dtype), self.size(self.extent(self.inner)), self.starts[self.inner]
        whole = self.apply("bit_and", self._in_window(">=", str(width - 1), width), self._in_window("<", extent, width))
        inside = self.mask(span.replace(self.inner, ""), whole, *firsts)
        self.store(tensor, index, value, inside, AccessPattern(slot, store.index, width=width))
        is_last = f"{start} + {self.lengths[self.inner]} > {extent}"
        with self.branch(f"({start} == 0) | ({is_last})" if self.is_shifted else is_last):
            edges = self.mask("", mask, self.apply("invert", whole))
            self.store(tensor, index, value, edges, AccessPattern(slot, store.index, width=1))

    def _leads(self, slot: int, index: Index) -> bool:
        return index == self.tile.lead and slot not in self.tile.unaligned

    def _pattern(self, slot: int, index: Index, guard: int | None = None) -> AccessPattern:
        return AccessPattern(slot, index, guard, width=1 if self.is_shifted else None)

    def _in_window(self, relation: str, place: str, width: int) -> TileValue:
        """Compare the window's positions with a place in the row, rounded down to the start of its vector."""
        window, shift = self.positions["window"], self.positions["shift"]
        text = f"{window.text} {relation} ({shift.text} + {place}) {self.quotient} {width} * {width}"
        return self.define(torch.bool, span_of([window, shift]), text)

    def guard(self, step: int | None) -> TileValue | None:
        return None if step is None else self.values[step]

    def _integer(self, text: str, *operands: TileValue) -> TileValue:
        return self.define(self.index_type, span_of(operands), text)

    def _axes_position(self, group: str, start: int, stop: int) -> TileValue:
        """The position within a run of a group's axes, taken together."""
        axes, position = self.groups[group], self.positions[group]
        if (start, stop) == (0, len(axes)):
            return position
        if (group, start, stop) not in self.positions:
            divisor, size = self.stage.extent(axes[stop:]), self.stage.extent(axes[start:stop])
            text = self._digit(position.text, divisor, size, wraps=start > 0)
            self.positions[group, start, stop] = self._integer(text, position)
        return self.positions[group, start, stop]

    def _digit(self, text: str, divisor: Dim, size: Dim, wraps: bool = True) -> str:
        text = text if divisor == 1 else f"{text} {self.quotient} {self.size(divisor)}"
        return f"{text} % {self.size(size)}" if wraps else text

    def index(self, index: Index) -> TileValue:
        """An index as an expression. Axes that it walks through as one are not taken apart."""
        strides = {atom.number: stride for atom, stride in index.terms if isinstance(atom, Axis)}
        terms: list[tuple[TileValue, Dim]] = []
        for group, axes in self.groups.items():
            start = 0
            for stop, axis in enumerate(axes, 1):
                stride = strides.pop(axis, 0)
                if stop == len(axes) or stride != strides.get(axes[stop], 0) * self.stage.sizes[axes[stop]]:
                    terms += [(self._axes_position(group, start, stop), stride)] if stride != 0 else []
                    start = stop
        terms += [(self.part(), stride) for stride in strides.values()]  # only the axis of parts is left
        for atom, stride in index.terms:
            if isinstance(atom, Indirect):
                terms.append((self.convert(self.values[atom.step], self.index_type), stride))
            elif not isinstance(atom, Axis):
                inner = self.index_value(self.index(atom.index))
                terms.append((self._integer(self._digit(inner.text, atom.divisor, atom.size), inner), stride))
        texts = [term.text if stride == 1 else f"{term.text} * {self.size(stride)}" for term, stride in terms]
        if index.offset != 0 or not texts:
            texts.append(self.size(index.offset))
        return TileValue(" + ".join(texts), self.index_type, span_of(term for term, _ in terms))

    def mask(self, span: str, *conditions: TileValue | None) -> TileValue | None:
        """Where a tile of this span lies inside the stage, and the conditions hold. None for everywhere."""
        masks = [condition for condition in conditions if condition]
        for group in span:
            extent, position = self.extent(group), self.positions[group]
            if not (isinstance(extent, int) and extent % self.lengths[group] == 0):
                if (group, "mask") not in self.positions:
                    text = f"{position.text} < {self.size(extent)}"
                    text = f"({position.text} >= 0) & ({text})" if self.is_shifted and group == "r" else text
                    self.positions[group, "mask"] = self.define(torch.bool, position.span, text)
                masks.append(self.positions[group, "mask"])
        return TileValue(" & ".join(mask.text for mask in masks), torch.bool, span_of(masks)) if masks else None
