"""`modelkiln convert`: the worker's job, recorded in a folder instead of a database."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import ExitStack, suppress
from pathlib import Path

from app import settings
from app.cli import attachments
from app.cli.arguments import check_model, check_readable
from app.cli.errors import WrongCall
from app.cli.local_job import local_job, show
from app.cli.progress import progress_for
from app.cli.spec_flags import spec_from
from app.cli.summary import summary
from modelkiln import Converter, DiskFull
from modelkiln.contracts.events import Event
from modelkiln.contracts.recipe import Recipe
from modelkiln.contracts.report import Report
from modelkiln.contracts.spec import Spec
from modelkiln.render.lines import takes_colour
from modelkiln.results.destination import Destination
from modelkiln.results.downloaded import NotAJob, report_in


@local_job()
def run(options: Namespace) -> int:
    check_model(options.model)
    for file in filter(None, (options.spec, options.samples)):
        check_readable(file)
    loaded = settings.load(settings.JobLimits)
    spec, out = spec_from(options, loaded.spec_limits), options.out
    destination = Destination(out, options.model, spec, options.samples, options.spec)
    with ExitStack() as stack:
        try:
            staged = stack.enter_context(destination.staging(attachments.expected(out)))
        except DiskFull:
            raise
        except OSError as error:
            raise WrongCall(f"cannot write to {out}: {error.strerror}") from None
        report = _converted(options, spec, loaded, staged)
        destination.deliver(staged, report)
    as_json = report.model_dump_json(indent=2) + "\n"
    show(as_json if options.json else summary(report, out, takes_colour(sys.stdout)))
    return 0 if report.status == "succeeded" else 1


def _converted(options: Namespace, spec: Spec, loaded: settings.JobLimits, staged: Path) -> Report:
    files, recipes = attachments.Attachments(staged), _recipe_in(options.out)
    with (
        progress_for(quiet=options.json) as progress,
        Converter(
            loaded.limits,
            private=[loaded.data_dir],
            plugins=loaded.plugins,
            timing_cache=loaded.timing_cache,
        ) as converter,
    ):

        def record(event: Event) -> None:
            files.save(event)
            progress(event)

        report = converter.convert(
            options.model, staged, spec, samples=options.samples, on_event=record, recipes=recipes
        )
    return files.added_to(report)


def _recipe_in(out: Path) -> list[Recipe]:
    """Of the last run into this folder, which may have been an earlier checkpoint's."""
    with suppress(NotAJob):
        if recipe := report_in(out).recipe:
            return [recipe]
    return []
