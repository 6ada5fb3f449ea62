"""Finds the step at which a TorchScript model aborts the process that runs it."""

from __future__ import annotations

import mmap
from contextlib import suppress

import torch

from modelkiln.contracts.report import Location
from modelkiln.diagnose import model_steps
from modelkiln.diagnose.case import Case
from modelkiln.diagnose.experiments import ExperimentAborted
from modelkiln.sources.torchscript import TorchScriptSource


def examine(case: Case) -> None:
    shared = memoryview(mmap.mmap(-1, 8)).cast("q")  # outlives the process that writes it
    shared[0] = -1

    def run() -> None:
        if isinstance(source := case.source(), TorchScriptSource):
            for feed in (*case.samples, *case.feeds):
                with suppress(RuntimeError, torch.jit.Error):
                    model_steps.run_marking(
                        source, feed, torch.frombuffer(shared, dtype=torch.int64)
                    )

    def place() -> tuple[str, Location | None]:
        source = case.source()
        assert isinstance(source, TorchScriptSource)
        site = source.program.sites[shared[0]]
        return site.node.kind(), site.location()

    try:
        case.budget.run(run)
    except ExperimentAborted as aborted:
        if shared[0] >= 0:
            operator, location = case.budget.renewed().run(place)
            changes = {
                "cause": f"The model itself crashes torch ({aborted}) in {operator}.",
                "hints": [
                    "torch does not check this operator's arguments. If it needs particular "
                    "values, set `low` and `high` on the inputs; else write the step another way."
                ],
                "op": operator,
                "location": location,
            }
            case.restate(case.failure.model_copy(update=changes), None)
