"""A refusal in words that no limit knows is explained by the graph."""

import onnx_ir as ir
import pytest

from modelkiln.contracts.complaint import Complaint
from modelkiln.graph import cuts, graphs
from modelkiln.targets.base import BuildOrder, TargetRefusal
from modelkiln.targets.tensorrt import graph_faults
from modelkiln.targets.tensorrt.target import TensorRtTarget
from tests.repairs.test_conditions import CASES
from tests.targets.tensorrt.classic_logs import BUILD, failing_builder

pytestmark = pytest.mark.usefixtures("tensorrt")
# As TensorRT 8 puts it, in NVIDIA/TensorRT 2846.
WORDS = "If_OutputLayer: IIfConditionalOutputLayer inputs must have the same shape."


def cause_of(name, folder):
    context = CASES[name].context()
    [file] = graphs.save(context.model, folder / "model.onnx")
    order = BuildOrder(file, context.shapes, [], (), True, folder, lambda *_: None)
    said = [f"E {BUILD}Error Code 4: Internal Error ({WORDS})"]
    with failing_builder(lambda _: said), pytest.raises(TargetRefusal) as refused:
        TensorRtTarget().build(order)
    return refused.value.cause


def test_a_fault_that_no_tensorrt_takes_explains_the_refusal(tmp_path):
    cause = cause_of("sides of two ranks", tmp_path)
    assert "one number of axes for some inputs" in cause
    assert WORDS in cause


def test_a_fault_that_some_take_is_not_blamed_unless_its_node_is_named(tmp_path):
    assert "cannot build the graph" in cause_of("sides of two shapes", tmp_path)
    context = CASES["sides of two shapes"].context()
    named = Complaint("parse", WORDS, node=context.model.graph[-1].name)
    fault = graph_faults.behind(named, tmp_path / "model.onnx", context.shapes)
    assert fault.kind.name == "BRANCH_SHAPES"


def test_diagnosis_explains_a_node_by_the_branch_around_it():
    context = CASES["a side that reshapes one size"].context()
    model = ir.from_proto(ir.to_proto(context.model))
    [node] = [node for node in model.graph.all_nodes() if node.op_type == "Reshape"]
    examiner, complaint = TensorRtTarget.examiner(context.shapes), Complaint("build", "Oh.")
    blamed = examiner.blamed(complaint, node, cuts.containers(model, node))
    assert "checks both paths" in examiner.explain(complaint, blamed, {})[0].cause
