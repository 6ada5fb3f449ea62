"""The one place where files become a job's artifacts.

model.onnx is published once it has passed `verify`, so a job that fails later keeps it. What was
built is published only if the job succeeds: a wrong engine leaves no file, measurements or checks,
even of the profiles on which it agreed.
"""

from __future__ import annotations

import shutil
from dataclasses import replace

from modelkiln.contracts import origin_table
from modelkiln.contracts.report import Artifact
from modelkiln.graph import origins, stripping
from modelkiln.pipeline import unrepaired
from modelkiln.pipeline.candidate import Candidate
from modelkiln.pipeline.job import Job
from modelkiln.pipeline.journal import Journal


def publish(job: Job, candidate: Candidate, journal: Journal) -> Candidate:
    """Moves a candidate's checked files to where the caller takes them, and reports on it."""
    folder, files, is_new = job.request.folder, candidate.results.files, not candidate.artifacts
    if is_new:  # its model.onnx may replace another, which no report may then go on offering
        journal.report_on(candidate)
        journal.save()
        stripping.move_notes(files[0], folder / files[0].name)
    for file in files:
        if file.parent != folder:
            shutil.move(file, folder / file.name)  # before Linux 5.19, Landlock makes this a copy
    files = sorted(
        (folder / file.name for file in files), key=lambda f: f.name.startswith(unrepaired.NAME)
    )
    # The caller trusts no child, so it hashes them itself.
    artifacts = [Artifact(name=file.name, bytes=file.stat().st_size, sha256="") for file in files]
    results = replace(candidate.results, files=files)
    order = candidate.order and replace(candidate.order, onnx=files[0])
    candidate = replace(candidate, results=results, artifacts=artifacts, order=order)
    journal.report_on(candidate)
    if is_new:
        rows = origins.table_of(stripping.notes(files[0]))
        dump = journal.dumped(origin_table.NAME, origin_table.as_text(rows, artifacts[0].bytes))
        journal.send(dump.model_copy(update={"stage": origin_table.STAGE}))
    return candidate
