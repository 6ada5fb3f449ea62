"""`modelkiln validate`: a downloaded job's engine, on this machine's GPU."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Iterator

from app import settings
from app.cli.errors import WrongCall
from app.cli.local_job import local_job, show
from modelkiln import Converter
from modelkiln.contracts.report import Report
from modelkiln.render import diagnostics, terminal
from modelkiln.render.lines import Line, joined, takes_colour
from modelkiln.results.downloaded import DamagedJob, NotAJob, report_in

FAILED, NOT_CHECKED = 1, 3


@local_job()
def run(options: Namespace) -> int:
    if (file := options.rebuild) and not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise WrongCall(f"cannot write to {file}")
    loaded = settings.load(settings.JobLimits)
    try:
        with Converter(
            loaded.limits, private=[loaded.data_dir], plugins=loaded.plugins
        ) as converter:
            report = converter.validate(options.folder, rebuild=options.rebuild)
    except NotAJob as error:
        raise WrongCall(error) from None
    except DamagedJob as error:
        print(f"modelkiln validate: error: {error}", file=sys.stderr)
        return FAILED
    text = joined(_lines(report, options), takes_colour(sys.stdout))
    show(report.model_dump_json(indent=2) + "\n" if options.json else text)
    if report.status != "succeeded":
        return FAILED
    return 0 if report.engine and report.engine.executed else NOT_CHECKED


def _lines(report: Report, options: Namespace) -> Iterator[Line]:
    known = report_in(options.folder).warnings
    new = [diagnostics.of_finding(found) for found in report.warnings if found not in known]
    for found in (*new, *diagnostics.errors(report)):
        yield from (*terminal.lines_of(found), [])
    yield ["The job's files have the hashes that its report gives."]
    if report.failure:
        yield [("The check failed.", "bold")]
    elif not (report.engine and report.engine.executed):
        yield [(f"No engine was checked. {report.stage('validate').reason}", "bold")]
    else:
        has_own = any(artifact.name == "model.engine" for artifact in report.artifacts)
        own = "model.engine" if has_own else "An engine built here from model.onnx"
        yield [(f"{options.rebuild or own} passed on this machine.", "bold")]
        checks = [check for check in report.checks if check.stage == "validate"]
        here = report.model_copy(update={"checks": checks})
        yield from ([sentence] for sentence in diagnostics.assurances(here))
