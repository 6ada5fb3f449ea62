"""From the verified ONNX file to a .pte that has been seen to run."""

from __future__ import annotations

import logging
import traceback
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import fx
from torch.export import ExportedProgram

from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal, gist, lacks_memory
from modelkiln.runners.onnx_runtime import Runner
from modelkiln.targets.base import ANOTHER_WAY, BuildOrder, Built, TargetRefusal
from modelkiln.targets.executorch import lowering
from modelkiln.targets.executorch.assumptions import with_exceptions
from modelkiln.targets.executorch.contents import Contents
from modelkiln.targets.executorch.explanations import cannot_take, refused, slow_parts
from modelkiln.targets.executorch.runner import PteRuntimeError, pte_runner
from modelkiln.targets.executorch.translation.program import (
    Translation,
    load,
    tracing,
    without_a_rule,
)
from modelkiln.targets.executorch.translation.values import NoBound, Untranslatable
from modelkiln.targets.executorch.translation.walker import ORIGIN
from modelkiln.verify.mismatches import Disagreement

log = logging.getLogger(__name__)


def read(onnx: Path) -> ir.Model:
    """Raises TargetRefusal, with every operator that has no rule."""
    try:
        model = load(onnx)
    except Untranslatable as error:
        raise refused([(cannot_take(None, str(error)), None)]) from error
    if nodes := without_a_rule(model):
        raise refused([(cannot_take(n, f"it has no kernel for {n.op_type}"), n) for n in nodes])
    return model


@dataclass(frozen=True, kw_only=True)
class BuiltPte(Built):
    """The file has no names: its inputs and outputs go by position."""

    inputs: list[str]
    outputs: list[str]

    def runner(self) -> AbstractContextManager[Runner]:
        return pte_runner(self.file, self.inputs, self.outputs)


def build(order: BuildOrder) -> BuiltPte:
    """Offers XNNPACK less and less of the graph, until the file lowers and runs."""
    model, refusals = read(order.onnx), list[TargetRefusal]()
    for share in lowering.SHARES:
        log.info("Lowering, with XNNPACK offered %s.", share.name)
        outcome = _Attempt(order, model).run(share, refusals[0].cause if refusals else None)
        if isinstance(outcome, BuiltPte):
            return outcome
        log.info("%s", outcome.cause)
        refusals.append(outcome)
    raise refusals[-1]


class _Attempt:
    def __init__(self, order: BuildOrder, model: ir.Model) -> None:
        self._order, self._file = order, order.folder / "model.pte"
        self._translation = Translation(model, order.shapes)
        self._nodes = {node.name: node for node in model.graph.all_nodes()}

    def run(self, share: lowering.Share, why_not_all: str | None) -> BuiltPte | TargetRefusal:
        """Returns a refusal that a smaller share may avoid, and raises any other."""
        with tracing():
            program = self._exported()
            self._order.dump("exported.txt", str(program))
            lowered = self._lowered(program, share)
        if isinstance(lowered, TargetRefusal):
            return lowered
        contents = Contents(lowered, self._nodes)
        self._order.dump("lowered.txt", contents.text())
        with self._file.open("wb") as file:
            lowered.write_to_file(file)
        pte = contents.summary()
        log.info("XNNPACK runs %d of %d operators.", pte.delegated, pte.operators)
        held_back = why_not_all and (
            f"XNNPACK was given {share.name}, which is slower. With every step that it accepts: "
            f"{why_not_all}"
        )
        built = BuiltPte(
            self._file,
            None,
            slow_parts(pte, held_back),
            {"pte": pte},
            inputs=[item.name for item in self._order.shapes.inputs],
            outputs=[str(value.name) for value in self._translation.model.graph.outputs],
        )
        return self._rehearse(built, contents, is_last=share is lowering.SHARES[-1]) or built

    def _exported(self) -> ExportedProgram:
        try:
            return self._translation.exported()
        except Exception as error:
            if lacks_memory(error):
                raise
            node = error.node if isinstance(error, Untranslatable) else None
            unbounded, detail = isinstance(error, NoBound), error.__cause__ or error
            refusal = cannot_take(node, gist(error), lacks_bound=unbounded, detail=detail)
            raise refused([(refusal, node)]) from error

    def _lowered(self, program: ExportedProgram, share: lowering.Share) -> Any:
        try:
            return lowering.lowered(program, share)
        except Exception as error:
            if lacks_memory(error):
                raise
            node = self._nodes.get(_origin_of(error))
            why = f"lowering stops on {type(error).__name__}: {gist(error)}"
            return refused([(cannot_take(node, why, detail=error), node)])

    def _rehearse(
        self, built: BuiltPte, contents: Contents, *, is_last: bool
    ) -> TargetRefusal | None:
        """Runs the file on the references, and returns how it fails, if it does."""
        order = self._order
        if order.checker is None:
            return self._load(built, contents)
        checker = with_exceptions(order.checker, order, *self._translation.assumptions())
        try:
            with built.runner() as runner:
                checker.check(runner, "build")
        except Disagreement as found:
            if found.code != Code.RUN_FAILED:
                if is_last and any(found.feed is own.feed for own in order.checker.references):
                    return None  # `validate` meets it again, and finds the first layer that differs
                return refused([(found, None)])
            refusal = Refusal(
                Code.EXECUTORCH_UNSUPPORTED, found.cause, ANOTHER_WAY, detail=found.detail
            )
            return refused([(refusal, contents.blamed(found.detail or ""))])
        return None

    def _load(self, built: BuiltPte, contents: Contents) -> TargetRefusal | None:
        """With no results to compare, the report still says that the file loads."""
        try:
            with pte_runner(built.file, built.inputs, built.outputs) as runner:
                runner.load()
        except PteRuntimeError as error:
            node = contents.blamed(str(error))
            why = f"the file does not load: {gist(error)}"
            return refused([(cannot_take(node, why, detail=error), node)])
        log.info("The file loads, and is not run.")
        return None


def _origin_of(error: BaseException | None) -> str:
    """The innermost traced node that a frame of the traceback was working on."""
    found = ""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            for node in (frame.f_locals.get("node"), frame.f_locals.get("n")):
                if isinstance(node, fx.Node):
                    found = node.meta.get("custom", {}).get(ORIGIN, found)
        error = error.__cause__
    return found
