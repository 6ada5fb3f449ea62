"""How a repaired graph is checked, and which repair is at fault if it fails."""

from __future__ import annotations

import bisect
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.inputs import array_type
from modelkiln.contracts.refusal import Refusal, gist, lacks_memory
from modelkiln.graph import graphs, older_opset
from modelkiln.repairs.rule import Context, RepairDeclined
from modelkiln.runners.choice import Running
from modelkiln.verify.checker import Checker
from modelkiln.verify.references import Reference


@dataclass(frozen=True)
class Trial:
    checker: Checker
    """That of the unrepaired graph."""
    folder: Path
    running: Running

    def first_fault(self, results: Sequence[Context]) -> tuple[int, RepairDeclined]:
        """Bisects the results of successive repairs, the last of which has failed verification."""
        index = bisect.bisect(
            results, False, hi=len(results) - 1, key=lambda r: bool(self._fault(r))
        )
        return index, self._fault(results[index]) or RepairDeclined("It failed verification.")

    def _fault(self, context: Context) -> RepairDeclined | None:
        try:
            model = at_the_opset_asked_for(context)
        except RepairDeclined as why:
            return why
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        [file, *_] = graphs.save(model, self.folder / "model.onnx")
        try:
            runner = self.running.open(file, model)
            checker_for(self.checker, context).check(runner, "optimize")
        except Refusal as refusal:
            return RepairDeclined(f"It failed verification. {refusal.cause}")
        except Exception as error:
            if lacks_memory(error):
                raise
            reason = gist(error).replace(str(file), file.name)
            return RepairDeclined(
                f"It could not be verified, as ONNX Runtime does not load it: {reason}"
            )
        return None


def checker_for(checker: Checker, context: Context) -> Checker:
    """Fits the checker to a repaired graph's padded outputs, and to its widened types."""
    inputs = {item.name: item.array_type for item in context.shapes.inputs}

    def retyped(reference: Reference) -> Reference:
        pairs = zip(reference.results.items(), context.outputs, strict=True)
        return replace(
            reference,
            feed={n: a.astype(inputs[n], copy=False) for n, a in reference.feed.items()},
            results={path: a.astype(array_type(o.dtype), copy=False) for (path, a), o in pairs},
        )

    checker = replace(checker, references=[*map(retyped, checker.references)])
    return checker.expecting(context.outputs, context.overflow)


def at_the_opset_asked_for(context: Context) -> ir.Model:
    opset = context.spec.opset
    if opset is None or opset >= context.opset:
        return context.model
    try:
        older_opset.convert(model := context.model.clone(), opset)
    except Exception as error:
        reason = f"What it writes cannot be converted to opset {opset}: {gist(error)}"
        raise RepairDeclined(reason, setting="opset") from error
    return model
