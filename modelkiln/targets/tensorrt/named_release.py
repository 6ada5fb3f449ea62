"""Asks the table of the release that the spec names, in the place of a builder."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.refusal import Refusal, caution, gist
from modelkiln.contracts.releases import Release, asked, release_of
from modelkiln.contracts.report import Blocker, Finding, LimitOf
from modelkiln.contracts.spec import Spec
from modelkiln.graph import origins, stripping
from modelkiln.graph.normal_form import OPSET, prepare
from modelkiln.repairs import conditions
from modelkiln.repairs.context import Context
from modelkiln.repairs.fault import Kind
from modelkiln.runners.onnx_runtime import Runner
from modelkiln.targets.base import ANOTHER_WAY, BuildOrder, Built, Target, TargetRefusal
from modelkiln.targets.releases import fitting, narrowing, operators, table
from modelkiln.targets.tensorrt.limits import EVERY, limit_of

log = logging.getLogger(__name__)

_TAKEN_SINCE = {
    Kind.NONZERO: Release(8, 5),
    Kind.SUPPRESSION: Release(8, 5),
    Kind.SIZE_FROM_DATA: Release(8, 5),
    Kind.SIZE_FROM_LOOP: Release(8, 5),
    Kind.BRANCH_SHAPES: Release(10, 11),
    Kind.LOOP_IN_BRANCH: operators.FIRST,
}
"""No release is known to take the other structures, so they are repaired for all."""
_BY_THE_TABLE = (
    "This comes from modelkiln's table of what that release supports. No builder was asked."
)
_MOST_PLACES = 200


@dataclass(frozen=True)
class _Breach:
    node: ir.Node
    cause: str
    hint: str = ANOTHER_WAY
    code: Code = Code.TENSORRT_UNSUPPORTED
    limit_of: LimitOf = "unknown"

    @property
    def complaint(self) -> Complaint:
        return Complaint("parse", self.cause, None, self.node.op_type, self.node.name)


class NamedRelease(Target):
    has_builder = False

    def __init__(self, spec: Spec, shapes: ShapeRange) -> None:
        assert spec.tensorrt_release is not None
        self._spec, self._shapes = spec, shapes
        self._asked, self._release = asked(spec.tensorrt_release), release_of(spec.tensorrt_release)

    @property
    def title(self) -> str:
        return self._release.title

    def complaints(self, onnx: Path) -> list[Complaint]:
        return [breach.complaint for breach in self._breaches(self._context(onnx, self._shapes))]

    def build(self, order: BuildOrder) -> Built:
        log.info(
            "Checking the graph against the table of what %s supports. No builder is asked.",
            self.title,
        )
        context = self._context(order.onnx, order.shapes)
        if breaches := self._breaches(context):
            raise _refusal(breaches, [breach.complaint for breach in breaches])
        if breaches := [*self._narrowed(context, order)]:  # which no repair answers
            raise _refusal(breaches, ())
        summary = (
            f"model.onnx was checked against the table of what {self.title} supports, but no "
            "builder has read it. Build and check the engine on the device."
        )
        findings = [caution(Caution.NO_BUILDER_ASKED, summary), *self._changed_types(context)]
        return Built(order.onnx, None, findings, {"release": self._asked})

    def runner(self, built: Built) -> AbstractContextManager[Runner]:
        raise NotImplementedError("A table builds nothing that could be run.")

    def _context(self, onnx: Path, shapes: ShapeRange) -> Context:
        ir.external_data.load_to_model(model := stripping.load(onnx))
        try:
            prepare(model)
        except Exception as error:
            raise Refusal(
                Code.OPSET_UNREACHABLE,
                f"The table of what {self.title} supports applies to graphs of opset {OPSET}, and "
                f"this one cannot be raised to that: {gist(error)}",
                "Export the model at a later opset, or remove `tensorrt_release`.",
            ) from error
        return Context(model, self._spec, shapes, [])

    def _breaches(self, context: Context) -> list[_Breach]:
        """Gives one for each node at fault, in the graph's order."""
        found: dict[str | None, _Breach] = {}
        for breach in (*self._structures(context), *self._steps(context)):
            found.setdefault(breach.node.name, breach)
        names = dict.fromkeys(node.name for node in context.model.graph.all_nodes())
        return [found[name] for name in (*names, *found.keys() - names.keys()) if name in found]

    def _structures(self, context: Context) -> Iterator[_Breach]:
        for fault in conditions.faults(context):
            if (since := _TAKEN_SINCE.get(fault.kind)) is None or self._release < since:
                limit, node = limit_of(fault.kind), fault.node
                name = origins.operator_of(node).partition("::")[2].removesuffix("_")
                yield _Breach(
                    node,
                    limit.cause.format(tensorrt=self.title, op=node.op_type),
                    limit.by_operator.get(name, limit.hint),
                    limit.code or Code.TENSORRT_UNSUPPORTED,
                    EVERY if limit.of == EVERY else "installed-tensorrt" if since else "unknown",
                )

    def _steps(self, context: Context) -> Iterator[_Breach]:
        for node in context.model.graph.all_nodes():
            if what := table.lacking(node, context, self._release):
                hint = ANOTHER_WAY
                if (since := operators.OPERATORS.get(node.op_type)) and since > self._release:
                    hint += f" {since.title} has {node.op_type}."
                yield _Breach(node, f"{self.title} does not take {what}.", hint)
        spelt, lacking = fitting.spelt(context.model, self._release)
        for node, why in lacking.items():
            yield _Breach(node, f"{self.title} reads up to opset {self._release.opset}. {why}")
        for node, what in fitting.misread(spelt, self._release):
            yield _Breach(node, f"{self.title} {what}.")

    def _narrowed(self, context: Context, order: BuildOrder) -> Iterator[_Breach]:
        if self._release.major > 8:
            return
        if node := narrowing.first_changed(context, order.checker, order.folder):
            yield _Breach(
                node,
                f"{self.title} keeps 32 bits of an integer, and orders integers as float32. That "
                f"can change the model's results, from this step ({node.op_type}) on.",
                "Keep this step's integers within ±2,147,483,647, and those that are sorted within "
                "±16,777,216. If the inputs' `low` and `high` are wider than what the model gets, "
                "narrow them. TensorRT 10 has int64.",
                limit_of="installed-tensorrt",
            )

    def _changed_types(self, context: Context) -> Iterator[Finding]:
        narrower = {ir.DataType.DOUBLE: "float32"}
        narrower |= {ir.DataType.INT64: "int32"} if self._release.major == 8 else {}
        for value in (*context.model.graph.inputs, *context.model.graph.outputs):
            if value.dtype and (name := narrower.get(value.dtype)):
                yield caution(
                    Caution.ENGINE_TYPE_DIFFERS,
                    f"'{value.name}' is {value.dtype.numpy().name} in the model, and will be "
                    f"{name} in an engine of {self.title}.",
                )


def _refusal(breaches: Sequence[_Breach], complaints: Sequence[Complaint]) -> TargetRefusal:
    """Makes one blocker of each cause, with all its lines."""
    groups: dict[str, list[_Breach]] = {}
    for breach in breaches:
        groups.setdefault(breach.cause, []).append(breach)
    first, *_ = blockers = [_blocker(group) for group in groups.values()]
    refusal = Refusal(
        Code(first.code),
        first.cause,
        *first.hints,
        _BY_THE_TABLE,
        op=first.op,
        location=first.locations[0],
    )
    return TargetRefusal(refusal, complaints, blockers)


def _blocker(group: Sequence[_Breach]) -> Blocker:
    return Blocker(
        code=group[0].code,
        stage="build",
        cause=group[0].cause,
        hints=[group[0].hint],
        op=origins.operator_of(group[0].node),
        locations=origins.places_of(breach.node for breach in group)[:_MOST_PLACES],
        limit_of=group[0].limit_of,
    )
