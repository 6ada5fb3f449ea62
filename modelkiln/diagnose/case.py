"""One failed conversion, and the report that grows as it is examined."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from modelkiln.archive.upload import open_upload
from modelkiln.contracts.dimensions import ShapeRange, Sizes
from modelkiln.contracts.events import Draft, Message
from modelkiln.contracts.report import Artifact, Failure, LimitOf, Location, Report, Reproducer
from modelkiln.contracts.requests import ExamineRequest
from modelkiln.diagnose import reproducer
from modelkiln.diagnose.experiments import Budget
from modelkiln.graph.feeds import Feed
from modelkiln.sources import open_source
from modelkiln.sources.base import Source
from modelkiln.sources.samples import Samples
from modelkiln.targets import TARGETS
from modelkiln.targets.examiner import Examiner
from modelkiln.verify import settled_inputs, trials

_MOST_PLACES = 200


@dataclass
class Case:
    request: ExamineRequest
    report: Report
    emit: Callable[[Message], None]
    budget: Budget
    folder: Path

    @property
    def failure(self) -> Failure:
        assert self.report.failure is not None
        return self.report.failure

    @cached_property
    def shapes(self) -> ShapeRange:
        return ShapeRange(self.report.inputs, self.report.domain)

    @cached_property
    def samples(self) -> list[Feed]:
        if self.request.samples is None or self.request.spec.state == "explicit":
            return []
        return Samples(self.request.samples).feeds(self.shapes)

    @cached_property
    def feeds(self) -> list[Feed]:
        """Random inputs at the smallest, the usual and the largest shape."""
        dynamic, rng = self.shapes.dynamic, np.random.default_rng(0)
        sizes: list[Sizes] = [{d: d.least for d in dynamic}, {}, {d: d.most for d in dynamic}]
        return [
            trials.draw(self.shapes, trials.Trial("", each), rng, self.samples) for each in sizes
        ]

    @cached_property
    def examiner(self) -> Examiner | None:
        target = TARGETS.get(self.request.spec.target)
        return target.examiner(self.shapes) if target else None

    def source(self) -> Source:
        """Loads the model again, and binds its inputs. Call it only in an experiment."""
        request, folder = self.request, self.empty_folder("source")
        model = open_upload(request.model, folder, sidecars=request.sidecars)
        source = open_source(model, folder, request.spec)
        prepare = settled_inputs.settle if request.spec.state == "explicit" else settled_inputs.bind
        prepare(source, request.spec, Samples(request.samples) if request.samples else None)
        return source

    def empty_folder(self, name: str) -> Path:
        shutil.rmtree(folder := self.folder / name, ignore_errors=True)
        folder.mkdir()
        return folder

    def record(self, **fields: object) -> None:
        self.report = self.report.model_copy(update=fields)
        self.emit(Draft(report=self.report))

    def restate(self, failure: Failure, limit_of: LimitOf | None) -> None:
        """Replaces the failure, which is also the first blocker."""
        self.record(
            failure=failure, blockers=[failure.as_blocker(limit_of), *self.report.blockers[1:]]
        )

    def add(self, failure: Failure, limit_of: LimitOf | None, same_as: int | None = None) -> int:
        """Adds a blocker, or a place to the one with that index or the same cause."""
        blockers, new = list(self.report.blockers), failure.as_blocker(limit_of)
        causes = [(blocker.code, blocker.cause) for blocker in (*blockers, new)]
        index = causes.index(causes[-1]) if same_as is None else same_as
        if index == len(blockers):
            blockers.append(new)
        else:
            places: dict[object, Location] = {}
            for place in (*blockers[index].locations, *new.locations):
                places.setdefault((str(place), place.module), place)
            changes = {"locations": list(places.values())[:_MOST_PLACES]}
            blockers[index] = blockers[index].model_copy(update=changes)
        self.record(blockers=blockers)
        return index

    def publish(self, staged: Path, script: Path, expected: str, about: Reproducer) -> None:
        file = reproducer.pack(staged, script, self.report, expected, self.request.folder)
        self.record(
            failure=self.failure.model_copy(update={"reproducer": file.name}),
            reproducer=about,
            artifacts=[*self.report.artifacts, Artifact.of(file)],
        )
