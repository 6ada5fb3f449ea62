"""The `dlc` target."""

from __future__ import annotations

import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxruntime import InferenceSession

from modelkiln.contracts.codes import Caution
from modelkiln.contracts.complaint import Complaint, GraphRejected
from modelkiln.contracts.dlc import Dlc, Simulated
from modelkiln.contracts.refusal import Refusal, caution
from modelkiln.contracts.report import Finding
from modelkiln.contracts.spec import Spec
from modelkiln.graph import stripping
from modelkiln.repairs.rule import Context
from modelkiln.runners.onnx_runtime import Runner
from modelkiln.targets import width
from modelkiln.targets.base import BuildOrder, Built, Target
from modelkiln.targets.dlc import explanations, repairs
from modelkiln.targets.dlc.listing import INPUT, OUTPUT, Listing
from modelkiln.targets.dlc.probe import (
    MISCOMPUTED,
    Prober,
    fixed_shape,
    must_not_be_shown,
    rounds_to_float16,
)
from modelkiln.targets.dlc.provider import CHIP, Provider
from modelkiln.targets.dlc.simulator import Simulation, in_pieces
from modelkiln.verify.compare import applied

log = logging.getLogger(__name__)

_IN_FLOAT32 = " A Snapdragon's neural processor computes in float16, so check the accuracy there."


class DlcTarget(Target):
    def __init__(self) -> None:
        self._provider = Provider.installed()
        self._prober = Prober(self._provider)
        self._simulation: Simulation | None = None

    @property
    def title(self) -> str:
        return f"QNN {self._provider.sdk}"

    def complaints(self, onnx: Path) -> list[Complaint]:
        return self._prober.complaints(_loaded(onnx))

    def _complaints(self, model: ir.Model, miscomputed: Sequence[ir.Node]) -> list[Complaint]:
        found = self._prober.complaints(model)
        named = {complaint.node for complaint in found}
        return found + [
            Complaint("parse", MISCOMPUTED, None, node.op_type, node.name)
            for node in miscomputed
            if node.name not in named
        ]

    def build(self, order: BuildOrder) -> Built:
        log.info("Building with %s.", self.title)
        model, file = _loaded(order.onnx), order.folder / "model.dlc"
        context = Context(model, Spec(), order.shapes, list(order.outputs))
        if wide := width.too_wide(context):
            raise explanations.refused_width(wide, order.shapes)
        miscomputed = [node for node in model.graph if _is_miscomputed(node, context)]
        try:
            if any(map(must_not_be_shown, model.graph)):
                raise GraphRejected(
                    Complaint("build", "it has a step on five axes that crashes QNN.")
                )
            if miscomputed:
                raise GraphRejected(Complaint("build", MISCOMPUTED))
            listing = self._write(order.onnx, file)
            pieces, precision = self._prepare(model, order)
        except GraphRejected as rejected:
            file.unlink(missing_ok=True)
            if not (complaints := self._complaints(model, miscomputed)):
                raise explanations.refused_whole(str(rejected)) from None
            order.dump("refused.txt", "".join(f"{c.op} {c.node}: {c.reason}\n" for c in complaints))
            raise explanations.refused(model, complaints) from None
        order.dump("qnn.txt", listing.as_text())
        dlc = Dlc(
            sdk=self._provider.sdk,
            inputs=list(listing.interface(INPUT, model.graph.inputs)),
            outputs=list(listing.interface(OUTPUT, model.graph.outputs)),
            operators=listing.operators,
            simulated_in=precision,
            pieces=len(pieces),
        )
        written = {tensor.onnx_name for tensor in dlc.outputs}
        if lost := [value for value in model.graph.outputs if value.name not in written]:
            file.unlink()
            raise explanations.refused_output(lost[0])
        self._simulation = self._simulated(model, pieces)
        findings = [_not_a_device(dlc, is_checked=bool(order.checker)), *_differences(model, dlc)]
        return Built(file, None, findings, {"dlc": dlc})

    def _write(self, onnx: Path, file: Path) -> Listing:
        """QNN writes a file for each part that it takes, even when it then fails."""
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            self._provider.write(onnx, Path(folder))
            if len(parts := list(Path(folder).glob("*.dlc"))) != 1:
                raise GraphRejected(Complaint("build", f"it made {len(parts)} files of it."))
            listing = Listing(parts[0].with_suffix(".json"))
            shutil.move(parts[0], file)
        return listing

    def _prepare(
        self, model: ir.Model, order: BuildOrder
    ) -> tuple[list[InferenceSession], Simulated]:
        """In float32 if the back end can, and else in float16 if the spec's tolerance allows."""
        if not any(map(rounds_to_float16, model.graph)):
            with suppress(GraphRejected):
                return [self._provider.simulate(order.onnx)], "float32"
        if not self._prober.complaints(model):
            self._provider.simulate_chip(order.onnx)  # a device must take the graph whole
            return list(in_pieces(self._provider, model)), "float32"
        if (checker := order.checker) and checker.tolerance != applied(None):
            chip = [self._provider.simulate_chip(order.onnx)]
            try:
                checker.check(self._simulated(model, chip), "validate")
            except Refusal as miss:
                log.info("In float16 the graph misses the tolerance. %s", miss.cause)
            else:
                return chip, "float16"
        raise GraphRejected(Complaint("build", "it cannot be checked."))

    def _simulated(self, model: ir.Model, pieces: Sequence[InferenceSession]) -> Simulation:
        name = f"the x86 back end of {self.title} (not a device)"
        return Simulation(name, pieces, [str(value.name) for value in model.graph.outputs])

    def runner(self, built: Built) -> AbstractContextManager[Runner]:
        assert self._simulation is not None
        return nullcontext(self._simulation)


def _loaded(onnx: Path) -> ir.Model:
    model = stripping.load(onnx)
    passes.NameFixPass()(model)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return model


def _is_miscomputed(node: ir.Node, context: Context) -> bool:
    return any(rule.matches(node, context) for rule in repairs.WRONG_ON_SOME_VALUES)


def _not_a_device(dlc: Dlc, *, is_checked: bool) -> Finding:
    if not is_checked:
        summary = "Nothing here runs on a device, and neither model.dlc nor its graph was run."
        return caution(Caution.NOT_A_DEVICE, summary)
    how = f"in {dlc.simulated_in}" + (f", in {dlc.pieces} pieces" if dlc.pieces > 1 else "")
    return caution(
        Caution.NOT_A_DEVICE,
        "Nothing here runs on a device, and model.dlc itself is not loaded: `validate` runs the "
        f"graph that the file was written from on Qualcomm's x86 back end, {how}."
        + (_IN_FLOAT32 if dlc.simulated_in == "float32" else f" It simulates the {CHIP}."),
    )


def _differences(model: ir.Model, dlc: Dlc) -> Iterator[Finding]:
    """Warns of each input or output that is not the same in the file as in the model."""
    tensors = {tensor.onnx_name: tensor for tensor in (*dlc.inputs, *dlc.outputs)}
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.is_initializer():
            continue
        dtype, said = value.dtype.numpy().name if value.dtype else None, []
        if (own := tensors.get(str(value.name))) is None:
            said.append("is not an input, as nothing reads it")
        else:
            said += [f"is named '{own.name}'"] * (own.name != value.name)
            said += [f"is {own.dtype}, not {dtype}"] * (own.dtype != dtype)
            said += [f"has the shape {own.shape}"] * (own.shape != fixed_shape(value))
        if said:
            summary = f"In model.dlc, '{value.name}' {' and '.join(said)}."
            yield caution(Caution.ENGINE_TYPE_DIFFERS, summary)


TARGET = DlcTarget
