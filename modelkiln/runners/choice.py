"""Chooses what runs a graph on the CPU, so that its results are those that the graph defines."""

from __future__ import annotations

import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.graph import graphs
from modelkiln.runners import exact_integers
from modelkiln.runners.evaluator import Evaluator
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from modelkiln.runners.simulation import Simulation, has_halves, simulated

CpuRunner = OnnxRuntimeRunner | Evaluator
_LACKS = re.compile(
    r"NOT_IMPLEMENTED|is not a registered function/op|No Op registered for"
    r"|Unsupported model IR version|is under development|(?:is|are) not supported"
)


def runtime_lacks(error: Exception) -> bool:
    """Whether ONNX Runtime did not load a graph for want of an operator, a type or a version."""
    return bool(_LACKS.search(str(error)))


@dataclass(frozen=True)
class Running:
    """How the graphs of one job are run."""

    rewrites: bool = False
    """Whether ONNX Runtime may rewrite a graph, as a default session does."""
    may_evaluate: bool = False
    """Whether a graph that ONNX Runtime cannot load may be run in another way."""

    def open(self, file: Path, model: ir.Model | None = None) -> CpuRunner:
        """`model` is the file's graph, and spares reading it. Raises ONNX Runtime's own error."""
        model = model or ir.load(file, format="protobuf")
        is_simulated, as_run = has_halves(model), model
        try:
            if not (is_simulated or exact_integers.is_needed(model)):
                return OnnxRuntimeRunner(file, rewrites=self.rewrites and not _has_qdq(model))
            as_run = _typed(ir.load(file, format="protobuf"))
            as_run = simulated(as_run) if is_simulated else as_run
            return _in_the_runtime(exact_integers.made_exact(as_run), is_simulated)
        except Exception as error:
            if self.may_evaluate and runtime_lacks(error):
                with suppress(Exception):
                    restated = _at_its_oldest_opset(exact_integers.made_exact(as_run))
                    return _in_the_runtime(restated, is_simulated)
                with suppress(Exception):
                    return Evaluator(as_run)
            raise


def _has_qdq(model: ir.Model) -> bool:
    """Rewrites would fuse such nodes into integer kernels, which round in their own way."""
    return any(node.op_type == "DequantizeLinear" for node in model.graph.all_nodes())


def _typed(model: ir.Model) -> ir.Model:
    passes.InlinePass()(model)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return model


def _in_the_runtime(model: ir.Model, is_simulated: bool) -> OnnxRuntimeRunner:
    with tempfile.TemporaryDirectory() as folder:
        runner = OnnxRuntimeRunner(
            graphs.save(model, Path(folder, "model.onnx"))[0], rewrites=False
        )
    runner.name = Simulation.name if is_simulated else runner.name
    return runner


def _at_its_oldest_opset(model: ir.Model) -> ir.Model:
    """Relabels it with the oldest opset that defines each of its operators as its own does."""
    passes.InlinePass()(model)
    own = {node.op_type for node in model.graph.all_nodes() if not node.domain}
    opset = max(onnx.defs.get_schema(op, model.opset_imports[""]).since_version for op in own)
    model.opset_imports[""] = opset
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, 4)  # before that, each weight was an input too
    return model
