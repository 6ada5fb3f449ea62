"""`modelkiln convert`: the worker's job, recorded in a folder instead of a database."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from app import settings
from app.cli.arguments import check_model, check_readable
from app.cli.errors import WrongCall
from app.cli.progress import progress_for
from app.cli.spec_flags import spec_from
from app.cli.summary import summary
from modelkiln import Converter
from modelkiln.contracts.events import Dumped, Event, Logged
from modelkiln.contracts.recipe import Recipe
from modelkiln.contracts.report import STAGES, Report
from modelkiln.converter import check_destination
from modelkiln.render import markdown
from modelkiln.render.lines import takes_colour


def run(options: Namespace) -> int:
    check_model(options.model)
    for file in filter(None, (options.spec, options.samples)):
        check_readable(file)
    loaded = settings.load(settings.JobLimits)
    spec, out = spec_from(options, loaded.spec_limits), options.out
    recipes = _recipe_in(out)
    _prepare(out, options.model)
    with (
        progress_for(quiet=options.json) as show,
        Converter(
            loaded.limits,
            private=[loaded.data_dir.expanduser()],
            plugins=loaded.plugins,
            timing_cache=loaded.timing_cache,
        ) as converter,
    ):

        def record(event: Event) -> None:
            _save(event, out)
            show(event)

        report = converter.convert(
            options.model, out, spec, samples=options.samples, on_event=record, recipes=recipes
        )
    text = report.model_dump_json(indent=2) + "\n"
    (out / "report.json").write_text(text, encoding="utf-8")
    (out / "report.md").write_text(markdown.render(report), encoding="utf-8")
    sys.stdout.write(text if options.json else summary(report, out, takes_colour(sys.stdout)))
    return 0 if report.status == "succeeded" else 1


def _recipe_in(out: Path) -> list[Recipe]:
    """Of the last run into this folder, which may have been an earlier checkpoint's."""
    with suppress(OSError, ValueError):
        if recipe := Report.model_validate_json((out / "report.json").read_bytes()).recipe:
            return [recipe]
    return []


def _prepare(out: Path, model: Path) -> None:
    """Nothing of an earlier run may pass for this one's."""
    try:
        check_destination(model, out)
        out.mkdir(parents=True, exist_ok=True)
        for name in ("report.json", "report.md"):
            (out / name).unlink(missing_ok=True)
        for stage in STAGES:
            (out / "logs" / f"{stage}.log").unlink(missing_ok=True)
            for dump in (out / "dumps").glob(f"{stage}-*"):
                dump.unlink()
        for folder in ("logs", "dumps"):
            (out / folder).mkdir(exist_ok=True)
    except OSError as error:
        raise WrongCall(f"cannot write to {out}: {error.strerror}") from None
    except ValueError as error:
        raise WrongCall(error) from None


def _save(event: Event, out: Path) -> None:
    if isinstance(event, Logged):
        with (out / "logs" / f"{event.stage}.log").open("a", encoding="utf-8") as log:
            log.write(event.text)
    elif isinstance(event, Dumped):
        file = out / "dumps" / f"{event.stage}-{event.round}-{event.name}"
        file.write_text(event.text, encoding="utf-8")
