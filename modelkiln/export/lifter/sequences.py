"""A list of run-time length as the model holds it: its items are still the model's own tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from modelkiln.export.lifter.heap import Cell, Ref
from modelkiln.tensors import arrays
from modelkiln.tensors.composites import DynamicList
from modelkiln.tensors.symbols import Number, is_number
from modelkiln.tensors.tensor import Tensor


@dataclass(frozen=True, eq=False)
class HeldList(DynamicList):
    memory: Cell = field(default_factory=lambda: Cell(None))
    """Stands for the items' memory. The sequence has copies, so a write there makes it unusable."""
    piece: Callable[[Number], Any] | None = None
    """For a list cut from one tensor: an item, made without the sequence."""

    @classmethod
    def of(
        cls,
        items: DynamicList,
        shared: Iterable[Cell] = (),
        piece: Callable[[Number], Any] | None = None,
    ) -> HeldList:
        held = cls(items.value, items.item_shape, items.of_numbers, items.length, piece=piece)
        for cell in () if items.of_numbers else shared:
            held.memory.may_be(cell)
        return held

    def whole(self) -> HeldList:
        self.memory.read()
        return self

    def item(self, index: Number) -> Any:
        if self.piece is not None:
            return self.piece(
                index % self.length if not isinstance(index, int) or index < 0 else index
            )
        found = self.whole().at(index)
        if self.of_numbers:
            return found
        (memory := Cell(found)).may_be(self.memory)
        return Ref(memory, contiguous=None)

    def adding(self, new: Any, index: Number = None) -> HeldList:
        longer = self.whole().inserted(new.read() if isinstance(new, Ref) else new, index)
        if not is_number(new):
            new.memory.may_be(self.memory)
        return self._keeping(longer)

    def removing(self, index: Number) -> HeldList:
        return self._keeping(self.whole().without(index))

    def known_to_have(self, length: Number) -> HeldList:
        return replace(self, length=length)

    def vector(self) -> Tensor:
        """A list of numbers as a tensor. ONNX cannot join an empty sequence, hence the filler."""
        filler = arrays.full([], 0, self.value.dtype)
        return arrays.narrow(self.inserted(filler).joined(0, stacked=True), 0, 0, self.length)

    def _keeping(self, items: DynamicList) -> HeldList:
        return replace(self.of(items), memory=self.memory)
