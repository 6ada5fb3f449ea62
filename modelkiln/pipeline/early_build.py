"""Exports and builds in a second process, while the job computes its references and verifies.

That process only guesses at the graph. Its engine is taken if the file that it built from is, byte
for byte, the one that has passed. If it is refused, aborts or guesses wrong, `build` does the work
itself, so every failure shows where it would have.

It is for fp32 models under `_MOST_BYTES`, in a job that has two or more cores.
"""

from __future__ import annotations

import filecmp
import logging
import os
import pickle
import signal
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from modelkiln.contracts.report import Report
from modelkiln.contracts.requests import ConvertRequest
from modelkiln.contracts.spec import Spec
from modelkiln.graph import stripping
from modelkiln.pipeline import build, fusions, steps, verification
from modelkiln.pipeline.inspection import Inspected
from modelkiln.pipeline.job import Job
from modelkiln.pipeline.journal import Journal
from modelkiln.pipeline.search import Search
from modelkiln.runners import driver
from modelkiln.sandbox.lifetime import die_with
from modelkiln.sandbox.threads import SHARE
from modelkiln.targets import TARGETS
from modelkiln.targets.base import BuildOrder, Built, Target

log = logging.getLogger(__name__)

# The runtime's copies of the weights and the builder's are held at once.
_MOST_BYTES, _MEMORY_TO_WEIGHTS = 512 * 1024**2, 16
# A second process pays past either: the time to load a model and run it once, or its size.
_SECONDS, _WEIGHTS = 0.1, 1_000_000


@dataclass(frozen=True)
class _Made:
    built: Built
    builder: tuple[str, bool]
    dumps: dict[str, str]
    log: str


def applies_to(spec: Spec) -> bool:
    kind = TARGETS.get(spec.target)
    return kind is not None and kind.adopt is not Target.adopt and spec.precision == "fp32"


class EarlyBuild:
    def __init__(self, request: ConvertRequest, journal: Journal) -> None:
        self._request, self._journal, self._since = request, journal, time.monotonic()
        self._folder = request.folder / "scratch/early"
        self._graph, self._pid = self._folder / "model.onnx", 0

    def start(self, inspected: Inspected) -> None:
        """Forks, once, if that is likely to pay and a core and memory are available."""
        request, parent = self._request, os.getpid()
        # CUDA does not survive a fork. torch starts it to load a .pt2, as a check of options does.
        if self._pid or not applies_to(request.spec) or driver.has_started():
            return
        job = Job.of(request, inspected, Journal(lambda _: None, self._journal.report))
        if job.recipe and job.recipe.cures:  # its first candidate is one whose engine was wrong
            return
        weights, is_slow = job.model.parameters, time.monotonic() - self._since > _SECONDS
        fits = 4 * weights < min(_MOST_BYTES, request.limits.memory / _MEMORY_TO_WEIGHTS)
        if fits and SHARE.threads > 1 and (is_slow or weights > _WEIGHTS or job.recipe):
            self._folder.mkdir()
            sys.stdout.flush()
            try:
                self._pid = os.fork()
            except PermissionError:  # a job that has no gate may not fork
                return
            if self._pid == 0:
                try:
                    die_with(parent)
                    self._work(job)
                finally:
                    os._exit(0)

    def _work(self, job: Job) -> None:
        """Builds the search's first candidate, unverified."""
        torch.set_num_threads(1)  # its other threads are not in this process
        self._speak_into(Path(os.devnull))
        candidate, step = Search(job, Journal(lambda _: None, Report())).start()
        candidate = verification.with_order(job, step(job, steps.export(job, candidate)))
        draft = self._folder / "draft.onnx"
        assert candidate.graph is not None
        if verification.needs_repair(job, candidate):
            return
        graph, _ = fusions.applied(job, candidate, candidate.graph)
        if verification.saved(job, candidate, graph, draft)[1:]:
            return
        order = build.order_for(job, candidate)
        del candidate, graph
        stripping.move_notes(draft, self._graph)
        draft.rename(self._graph)
        self._speak_into(said := self._folder / "log")
        target, dumps = job.target, dict[str, str]()
        assert target is not None
        order = replace(order, onnx=self._graph, folder=self._folder, dump=dumps.__setitem__)
        with ExitStack() as gpu_lock:
            build.take_gpu(job, gpu_lock)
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
        """Call this before taking the GPU's lock, which that process may be waiting for."""
        if not (self._pid and self._graph.exists() and filecmp.cmp(self._graph, order.onnx, False)):
            self.close()
            return None
        self._wait()
        if not (self._folder / "made").exists():
            return None
        made: _Made = pickle.loads((self._folder / "made").read_bytes())
        # CUDA may have failed to start in that process alone.
        if made.builder != (target.title, target.uses_gpu):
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
