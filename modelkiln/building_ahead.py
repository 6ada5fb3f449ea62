"""Builds an engine in a process of its own, while its graph is still being verified.

Only an engine is taken from it, and only once the graph has passed. If that process is refused,
aborts or is stopped, `build` does the work itself, so every failure shows where it would have.
"""

from __future__ import annotations

import logging
import os
import pickle
import shutil
import signal
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Protocol, runtime_checkable

from modelkiln.sandbox.lifetime import die_with
from modelkiln.targets.base import BuildOrder, Built, Target
from modelkiln.targets.tensorrt.gpu import gpu_turn

log = logging.getLogger(__name__)


@runtime_checkable
class Adopting(Protocol):
    def adopt(self, file: Path, order: BuildOrder) -> Built:
        """Readies the target to run a file that another process built."""
        ...


@dataclass(frozen=True)
class Made:
    built: Built
    builder: tuple[str, bool]
    dumps: dict[str, str]
    log: str


class Ahead:
    def __init__(self, target: type[Target], order: BuildOrder, gpu_lock: Path | None) -> None:
        self._folder = order.folder / "ahead"
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        parent = os.getpid()
        sys.stdout.flush()
        with order.onnx.open("rb") as graph:  # it is moved as soon as it has passed
            self._pid: int | None = os.fork()
            if self._pid == 0:
                try:
                    die_with(parent)
                    self._build(target, order, graph, gpu_lock)
                finally:
                    os._exit(0)

    def _build(
        self, kind: type[Target], order: BuildOrder, graph: BinaryIO, gpu_lock: Path | None
    ) -> None:
        with (self._folder / "log").open("w") as said:
            for stream in (1, 2):
                os.dup2(said.fileno(), stream)
        with (file := self._folder / "model.onnx").open("wb") as copy:
            shutil.copyfileobj(graph, copy)
        target, dumps = kind(), dict[str, str]()
        with ExitStack() as turn:
            if target.uses_gpu:
                turn.enter_context(gpu_turn(gpu_lock))
            built = target.build(
                replace(order, onnx=file, folder=self._folder, dump=dumps.__setitem__)
            )
        sys.stdout.flush()
        text = (self._folder / "log").read_text(errors="replace")
        made = Made(built, (target.title, target.uses_gpu), dumps, text)
        (self._folder / "unfinished").write_bytes(pickle.dumps(made))
        (self._folder / "unfinished").rename(self._folder / "made")

    def result(self, target: Target, order: BuildOrder) -> Built | None:
        """Waits for it. Call this before taking the GPU's turn, which it may be waiting for."""
        self._wait()
        if not (self._folder / "made").exists():
            return None
        made: Made = pickle.loads((self._folder / "made").read_bytes())
        # CUDA does not survive a fork, so where it had started, that process saw no GPU.
        if made.builder != (target.title, target.uses_gpu) or not isinstance(target, Adopting):
            return None
        log.info("The build began while the graph was being verified.\n%s", made.log.rstrip())
        for name, text in made.dumps.items():
            order.dump(name, text)
        target.adopt(made.built.file, order)
        return made.built

    def stop(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
        self._wait()

    def _wait(self) -> None:
        if self._pid:
            os.waitpid(self._pid, 0)
        self._pid = None
