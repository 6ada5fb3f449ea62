"""The interface of a target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.report import Engine, Finding, Output
from modelkiln.sources.base import Feed
from modelkiln.verify.runners import Runner


@dataclass(frozen=True)
class BuildOrder:
    onnx: Path
    shapes: ShapeRange
    outputs: Sequence[Output]
    samples: Sequence[Feed]
    depends_on_sizes: bool
    """Whether the graph's ranks, branches or operands can change with a free size."""
    folder: Path
    dump: Callable[[str, str], None]


@dataclass(frozen=True)
class Built:
    file: Path
    engine: Engine
    findings: list[Finding]


class Target(Protocol):
    @property
    def uses_gpu(self) -> bool: ...

    def build(self, order: BuildOrder) -> Built:
        """Raises a Refusal that says what the target does not take."""
        ...

    def why_not_runnable(self) -> str | None:
        """Why this machine cannot run what was built, if so."""
        ...

    def runner(self, built: Built) -> AbstractContextManager[Runner]: ...
