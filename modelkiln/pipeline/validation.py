"""The `validate` stage: runs what was built against the model, and packs the bundles."""

from __future__ import annotations

from modelkiln import bundles
from modelkiln.bundles.bundle import Outcome
from modelkiln.contracts.codes import Caution
from modelkiln.contracts.engine_options import EngineOptions
from modelkiln.contracts.report import Failure
from modelkiln.pipeline.candidate import Candidate, Results
from modelkiln.pipeline.job import Job
from modelkiln.pipeline.journal import Journal
from modelkiln.pipeline.publisher import publish
from modelkiln.pipeline.verification import skipped_check
from modelkiln.validate import stored
from modelkiln.validate.rounds import Round, rounds_of
from modelkiln.validate.validation import Pursuit, Validation


def validated(job: Job, candidate: Candidate, journal: Journal, pursuit: Pursuit) -> Candidate:
    """Gives the candidate with the built file among its own, or raises."""
    target, built, order = job.target, candidate.built, candidate.order
    assert order is not None
    if target is None or built is None:
        job.skip(f"The target is {job.spec.target}, so there is no engine to run.")
        return candidate
    if not target.has_builder:
        job.skip(f"The engine is to be built later, by {target.title}, so there is none to run.")
        return candidate.gaining(Results(fields=built.fields))

    def keep(failure: Failure) -> None:
        if not candidate.is_on_trial:
            journal.report_on(candidate, failure)
            journal.save()

    checker, files = order.checker, [built.file]
    rounds: list[Round] = []
    no_references = None if checker else "There are no reference outputs."
    if reason := target.why_not_runnable() or no_references:
        summary = f"{'The engine' if built.engine else built.file.name} was built and not run."
        results = skipped_check(job, reason, Caution.ENGINE_NOT_RUN, f"{summary} {reason}")
    else:
        assert checker is not None
        rounds = rounds_of(checker, order) if built.engine else [Round(0, checker)]
        passed = Validation(target, built, order, keep, pursuit=pursuit).run(rounds)
        results = Results((), passed.checks, passed.warnings, {"measurements": passed.measurements})
    if built.engine and checker and not _onnx_tells_all(job, order.options):
        rounds = rounds or rounds_of(checker, order)
        files.append(stored.save(order.folder / stored.NAME, stored.bounded(rounds, order), order))
    engine = built.engine and built.engine.model_copy(update={"executed": not reason})
    return candidate.gaining(results + Results(files, fields={"engine": engine, **built.fields}))


def _onnx_tells_all(job: Job, options: EngineOptions) -> bool:
    """Whether a later check can make its own inputs, and take model.onnx for the model."""
    return job.spec.precision == "fp32" and not job.request.samples and options == EngineOptions()


def with_bundles(job: Job, candidate: Candidate, journal: Journal) -> Candidate:
    """Packs the published files into the archives that the spec asks for, and publishes those."""
    assert candidate.order is not None
    target, built = job.target, candidate.built
    made = (target, built) if target and target.has_builder and built else None
    outcome = Outcome(job.spec, job.request.folder, journal.report, candidate.order, made)
    for file, warnings in bundles.make(outcome):
        candidate = candidate.gaining(Results([file], warnings=warnings))
    return publish(job, candidate, journal)
