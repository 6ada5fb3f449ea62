"""Where a node of an exported program came from, by what torch.export noted on it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from modelkiln.contracts import frames
from modelkiln.contracts.frames import Frame
from modelkiln.contracts.report import Location


@dataclass(frozen=True, eq=False)
class ProgramSite:
    """It answers what a `Site` of TorchScript does."""

    node: Any

    @property
    def operator(self) -> str:
        target = self.node.target
        if hasattr(target, "_schema"):
            return str(target._schema.name)
        return str(getattr(target, "__name__", target))

    @property
    def module(self) -> str:
        stack = list((self.node.meta.get("nn_module_stack") or {}).values())
        return str(stack[-1][0]) if stack else ""

    @cached_property
    def chain(self) -> list[Frame]:
        return frames.frames(self.node.meta.get("stack_trace") or "")

    def location(self) -> Location | None:
        return frames.locate(self.chain, self.module)
