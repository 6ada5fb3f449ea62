"""`modelkiln inspect`: what a model file is, and a spec to start from."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from app import settings
from app.cli.arguments import check_model
from app.cli.description import description
from app.cli.local_job import local_job, show
from modelkiln import Converter
from modelkiln.archive.upload import check_could_hold_model
from modelkiln.contracts.limits import IN_FORCE
from modelkiln.contracts.parsing import validate_spec
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Inspection


@local_job()
def run(options: Namespace) -> int:
    check_model(options.model)
    method = validate_spec({"method": options.method}).method
    found = _inspect(options.model, method, settings.load(settings.JobLimits))
    text = found.model_dump_json(indent=2) + "\n" if options.json else description(found, method)
    show(text)
    return 1 if found.failure else 0


def _inspect(model: Path, method: str, loaded: settings.JobLimits) -> Inspection:
    token = IN_FORCE.set(loaded.limits)
    try:
        check_could_hold_model(model)  # a file that is no model need not wait for torch to start
    except Refusal as refusal:
        return Inspection(failure=refusal.at("inspect"))
    finally:
        IN_FORCE.reset(token)
    with Converter(loaded.limits, private=[loaded.data_dir], plugins=loaded.plugins) as converter:
        return converter.inspect(model, method=method)
