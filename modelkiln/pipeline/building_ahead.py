"""Exports and builds in a second process, while the job computes its references and verifies.

That process only guesses at the graph. Its engine is taken if the file that it built from is, byte
for byte, the one that has passed. If it is refused, aborts or guesses wrong, `build` does the work
itself, so every failure shows where it would have.
"""

from __future__ import annotations

import filecmp
import logging
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch

from modelkiln.contracts.requests import Request
from modelkiln.graph import stripping
from modelkiln.runners.gpu import gpu_turn
from modelkiln.sandbox.lifetime import die_with
from modelkiln.sandbox.threads import SHARE
from modelkiln.targets import TARGETS
from modelkiln.targets.base import BuildOrder, Built, Target

log = logging.getLogger(__name__)

# The runtime's copies of the weights and the builder's are held at once.
_MOST_BYTES, _ROOM = 512 * 1024**2, 16


@runtime_checkable
class Adopting(Protocol):
    def adopt(self, file: Path, order: BuildOrder) -> Built:
        """Readies the target to run a file that another process built."""
        ...


@dataclass(frozen=True)
class _Made:
    built: Built
    builder: tuple[str, bool]
    dumps: dict[str, str]
    log: str


class Ahead:
    def __init__(self, request: Request) -> None:
        self._request, self._folder = request, request.folder / "scratch/ahead"
        self._graph, self._pid = self._folder / "model.onnx", 0

    def start(self, guess: Callable[[Path], BuildOrder | None], weights: int) -> None:
        """Once, where a core and memory are free. `guess` writes a graph to a given file."""
        spec, parent = self._request.spec, os.getpid()
        kind = TARGETS.get(spec.target)
        has_room = weights < min(_MOST_BYTES, self._request.limits.memory / _ROOM)
        if not (kind and spec.target == "tensorrt" and spec.precision == "fp32"):
            return
        if has_room and SHARE.threads > 1 and not self._pid:
            self._folder.mkdir()
            sys.stdout.flush()
            self._pid = os.fork()
            if self._pid == 0:
                try:
                    die_with(parent)
                    self._work(kind, guess)
                finally:
                    os._exit(0)

    def _work(self, kind: type[Target], guess: Callable[[Path], BuildOrder | None]) -> None:
        torch.set_num_threads(1)  # its other threads are not in this process
        self._speak_into(Path(os.devnull))
        if (order := guess(draft := self._folder / "draft.onnx")) is None:
            return
        stripping.move_notes(draft, self._graph)
        draft.rename(self._graph)
        self._speak_into(said := self._folder / "log")
        target, dumps = kind(), dict[str, str]()
        order = replace(order, onnx=self._graph, folder=self._folder, dump=dumps.__setitem__)
        with ExitStack() as turn:
            if target.uses_gpu:
                turn.enter_context(gpu_turn(self._request.gpu_lock))
            built = target.build(order)
        sys.stdout.flush()
        made = _Made(
            built, (target.title, target.uses_gpu), dumps, said.read_text(errors="replace")
        )
        (self._folder / "unfinished").write_bytes(pickle.dumps(made))
        (self._folder / "unfinished").rename(self._folder / "made")

    @staticmethod
    def _speak_into(path: Path) -> None:
        sys.stdout.flush()
        with path.open("w") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)

    def result(self, target: Target, order: BuildOrder) -> Built | None:
        """Call this before taking the GPU's turn, which that process may be waiting for."""
        if not (self._pid and self._graph.exists() and filecmp.cmp(self._graph, order.onnx, False)):
            self.close()
            return None
        self._wait()
        if not (self._folder / "made").exists():
            return None
        made: _Made = pickle.loads((self._folder / "made").read_bytes())
        # CUDA does not survive a fork, so where it had started, that process saw no GPU.
        if made.builder != (target.title, target.uses_gpu) or not isinstance(target, Adopting):
            return None
        log.info("The build began while the graph was being verified.\n%s", made.log.rstrip())
        for name, text in made.dumps.items():
            order.dump(name, text)
        target.adopt(made.built.file, order)
        return made.built

    def close(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            self._wait()

    def _wait(self) -> None:
        os.waitpid(self._pid, 0)
        self._pid = 0
