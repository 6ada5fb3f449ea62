"""Goes on past what has no ONNX form, to find what else would stop the conversion.

Each such operator is replaced by a tensor of the right shape, so one run also finds what TensorRT
would refuse after it.
"""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from onnx_ir.passes import common as passes
from torch.utils import _pytree as pytree

from modelkiln.archive.edited_copy import copy_with
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal, gist, innermost
from modelkiln.contracts.report import Failure, LimitOf, Output, Reproducer
from modelkiln.diagnose import build_blockers, wider_repairs
from modelkiln.diagnose.case import Case
from modelkiln.diagnose.experiments import BudgetSpent
from modelkiln.diagnose.scripts import export
from modelkiln.export import interface
from modelkiln.export.lifter import stand_ins
from modelkiln.export.lifter.explanations import refusal_for
from modelkiln.export.lifter.operators import Operator
from modelkiln.export.lifter.route import Lifter
from modelkiln.export.route import Goal
from modelkiln.export.traced_lifter import TracedLifter
from modelkiln.export.uploaded_onnx import UploadedOnnx
from modelkiln.extensions.operators import CustomOperator
from modelkiln.graph import graphs
from modelkiln.graph.optimizer import optimized
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.sources.pretrained.source import PretrainedSource
from modelkiln.sources.torch_source import TorchSource
from modelkiln.tensors.errors import CannotLift

_NEEDED_TO_SAVE = ("val", "unbacked_bindings", "nn_module_stack", "torch_fn")


@dataclass
class _Survey:
    failures: list[Failure] = field(default_factory=list)
    calls: dict[str, tuple[str, Any, Any]] = field(default_factory=dict)
    """For each operator that has no ONNX form: its overload, and random arguments for it."""
    graph: Path | None = None
    whole: bool = False


def examine(case: Case) -> None:
    # Whether another TensorRT could help is no question for a job that is not meant for one.
    is_for_tensorrt = case.request.spec.target in ("tensorrt", "onnx")
    limit_of: LimitOf | None = "every-tensorrt" if is_for_tensorrt else None
    case.restate(case.failure, limit_of)
    if not case.report.inputs:
        return
    found = case.budget.run(partial(_survey, case))
    first = case.failure
    for failure in found.failures:
        is_first = failure.code == first.code and first.op in (failure.op, None)
        if is_first and (first.location is None or failure.code != Code.NOT_LIFTABLE):
            case.add(failure, limit_of, 0)
        else:
            case.add(failure, limit_of)
    if case.request.spec.target == "onnx":
        case.record(blockers_complete=found.whole)
    elif found.graph and case.examiner:
        with suppress(BudgetSpent):
            graph = wider_repairs.as_repaired(case, found.graph)
            case.record(blockers_complete=build_blockers.Search(case, case.examiner, graph).rest())
    if CustomOperator.named(str(first.op)):
        return  # a reproducer would need the worker's library
    if first.code == Code.UNSUPPORTED_OPERATOR and (call := found.calls.get(str(first.op))):
        staged = case.empty_folder("zip")
        is_program = case.report.model is not None and case.report.model.kind == "pt2"
        if shown := case.budget.renewed().run(partial(_stage_call, *call, staged, is_program)):
            about = Reproducer(nodes=1, real_weights=False, exhaustive=True)
            case.publish(staged, Path(export.__file__), shown, about)


def _survey(case: Case) -> _Survey:
    source, found = case.source(), _Survey()
    goal = Goal(case.shapes, [], case.feeds[1], None, case.folder)

    def detour(error: CannotLift, operator: Operator, given: Sequence[Any]) -> Any:
        found.failures.append(refusal_for(error).at("export"))
        try:
            result, (positions, keywords) = stand_ins.result_of(operator, given)
        except Exception:
            raise error from None
        found.calls.setdefault(operator.name, (str(operator.overload), positions, keywords))
        return result

    try:
        if isinstance(source, OnnxSource):
            model = UploadedOnnx(source).export(goal)
        else:
            assert isinstance(source, TorchSource)
            kind: Any = TracedLifter if isinstance(source, PretrainedSource) else Lifter
            model = kind(source, detour=detour).export(goal)
    except Refusal as refusal:
        if case.failure.stage == "export" or refusal.code != Code.NOT_LIFTABLE:
            found.failures.append(refusal.at("export"))
        return found
    outputs = [Output(name=f"output_{i}", dtype="float32") for i in range(len(model.graph.outputs))]
    interface.conform(model, Goal(case.shapes, outputs, {}, None, case.folder), trust_shapes=True)
    passes.NameFixPass()(model := optimized(model))
    found.graph, found.whole = graphs.save(model, case.folder / "survey.onnx")[0], True
    return found


def _stage_call(
    overload: str, positions: Any, keywords: Any, staged: Path, is_program: bool
) -> str | None:
    """Saves a model of that one call. Gives what PyTorch's exporter says of it, if that fails."""
    space, name, variant = overload.split(".")
    operator = getattr(getattr(getattr(torch.ops, space), name), variant)
    leaves, tree = pytree.tree_flatten((positions, keywords))
    tensors = tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))

    class OneOperator(torch.nn.Module):
        def forward(self, *given: torch.Tensor) -> Any:
            waiting = iter(given)
            filled = [next(waiting) if isinstance(x, torch.Tensor) else x for x in leaves]
            positions, keywords = pytree.tree_unflatten(filled, tree)
            return operator(*positions, **keywords)

    if is_program:
        _save_program(torch.export.export(OneOperator(), tensors), staged / "model.pt2")
    else:
        _save_trace(torch.jit.trace(OneOperator(), tensors, check_trace=False), staged / "model.pt")
        torch.save(tensors, staged / "inputs.pt")
    try:
        export.main(staged)
    except Exception as error:
        return gist(innermost(error))
    return None


def _save_program(program: torch.export.ExportedProgram, file: Path) -> None:
    """Without the nodes' stack traces, which have the paths of this installation."""
    for node in program.graph.nodes:
        node.meta = {key: value for key, value in node.meta.items() if key in _NEEDED_TO_SAVE}
    torch.export.save(program, file)


def _save_trace(trace: Any, file: Path) -> None:
    """Without the debug records, which have the paths of this installation."""
    torch.jit.save(trace, whole := io.BytesIO())
    with zipfile.ZipFile(whole) as archive:
        records = [name for name in archive.namelist() if name.endswith(".debug_pkl")]
        copy_with(archive, dict.fromkeys(records), file)
