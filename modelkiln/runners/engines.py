"""What the runner of an engine can do besides running it. No other runner need do this."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from modelkiln.graph.feeds import Feed
from modelkiln.runners.onnx_runtime import Runner

DYNAMIC = -1


class NotCapturable(Exception):
    """An engine's run cannot be replayed as a CUDA graph. The message says why."""


@dataclass(frozen=True)
class Binding:
    """An input or an output, as a runtime presents it."""

    name: str
    dtype: str
    dims: tuple[int, ...]
    is_input: bool
    holds_sizes: bool = False
    """Whether it is what TensorRT calls a shape tensor."""


@runtime_checkable
class EngineRunner(Runner, Protocol):
    gpu: str

    def select(self, profile: int) -> None: ...

    def repeater(self, feed: Feed) -> Callable[[], None]:
        """Each call runs the engine to its end, and copies nothing to or from the GPU."""
        ...

    def graph_repeater(self, feed: Feed) -> Callable[[], None]:
        """Like `repeater`, but each call launches a CUDA graph. Raises NotCapturable.

        What either of them gives holds until the next run or selection.
        """
        ...

    def scratch_bytes(self) -> int:
        """Of the selected profile."""
        ...

    def gpu_bytes(self) -> int:
        """How much less GPU memory is free than before the engine was loaded."""
        ...

    def bindings(self) -> list[Binding]: ...

    def dumps(self) -> dict[str, str]:
        """Describes the engine's layers, by the dump's name. It is empty if that fails."""
        ...
