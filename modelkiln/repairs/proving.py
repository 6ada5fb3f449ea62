"""Keeps only the repairs after which the graph still computes what the model does."""

from __future__ import annotations

import bisect
import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.refusal import Refusal, gist, lacks_memory
from modelkiln.contracts.report import Check
from modelkiln.graph import older_opset, stripping
from modelkiln.repairs.repairer import Repairer
from modelkiln.repairs.rule import Context, RepairDeclined
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from modelkiln.verify.checker import Checker
from modelkiln.verify.references import Reference

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Proof:
    files: list[Path]
    checker: Checker
    check: Check


@dataclass
class Prover:
    checker: Checker
    folder: Path
    rewrites: bool
    """Whether ONNX Runtime may rewrite the graph, as it did for the unrepaired one."""
    proven: int = 0
    """How many of the repairer's steps have passed."""

    def prove(self, repairer: Repairer) -> Proof | None:
        """Else drops the first step that fails, and those after it."""
        steps = repairer.steps
        outcomes = {len(steps) - 1: self._attempt(repairer.current)}
        if isinstance(proof := outcomes[len(steps) - 1], Proof):
            self.proven = len(steps)
            return proof

        def fails(index: int) -> bool:
            outcomes[index] = self._attempt(steps[index].result)
            return isinstance(outcomes[index], RepairDeclined)

        first = bisect.bisect(range(len(steps) - 1), False, lo=self.proven, key=fails)
        why = outcomes[first]
        assert isinstance(why, RepairDeclined)
        repairer.drop(first, why.reason, why.setting)
        return None

    def prove_whole(self, repairer: Repairer) -> Proof | None:
        """With no search for the step at fault."""
        if isinstance(outcome := self._attempt(repairer.current), RepairDeclined):
            log.info("%s", outcome.reason)
            return None
        self.proven = len(repairer.steps)
        return outcome

    def _attempt(self, context: Context) -> Proof | RepairDeclined:
        try:
            model = _at_the_opset_asked_for(context)
        except RepairDeclined as why:
            return why
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        files = stripping.save(model, self.folder / "model.onnx")
        checker = self._checker_for(context)
        try:
            runner = OnnxRuntimeRunner(files[0], rewrites=self.rewrites)
            return Proof(files, checker, checker.check(runner, "verify"))
        except Refusal as refusal:
            return RepairDeclined(f"It failed verification. {refusal.cause}")
        except Exception as error:
            if lacks_memory(error):
                raise
            reason = gist(error).replace(str(files[0]), files[0].name)
            return RepairDeclined(
                f"It could not be verified, as ONNX Runtime does not load it: {reason}"
            )

    def _checker_for(self, context: Context) -> Checker:
        """A widened input or output holds the same numbers in another type."""
        inputs = {item.name: item.element_type for item in context.shapes.inputs}

        def retyped(reference: Reference) -> Reference:
            pairs = zip(reference.results.items(), context.outputs, strict=True)
            return replace(
                reference,
                feed={n: a.astype(inputs[n], copy=False) for n, a in reference.feed.items()},
                results={path: a.astype(out.dtype, copy=False) for (path, a), out in pairs},
            )

        checker = replace(self.checker, references=[*map(retyped, self.checker.references)])
        return checker.expecting(context.outputs, context.overflow)


def _at_the_opset_asked_for(context: Context) -> ir.Model:
    opset = context.spec.opset
    if opset is None or opset >= context.opset:
        return context.model
    try:
        older_opset.convert(model := context.model.clone(), opset)
    except Exception as error:
        reason = f"What it writes cannot be converted to opset {opset}: {gist(error)}"
        raise RepairDeclined(reason, setting="opset") from error
    return model
