"""Every operator on structured values, and the corrections on real models and on each target."""

import pytest
import torch

from tests import making
from tests.census import on_structure, samples
from tests.hard_values import CASES
from tests.lifting import Calling, corrections_in
from tests.pretrained import MODELS

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]

LEAST_OPERATORS, LEAST_INPUTS = 540, 40_000


def test_no_operator_differs_from_torch():
    operators = [op for op in samples.operators().values() if not samples.left_out(op)]
    runs = {op.full_name: list(on_structure.differences(op)) for op in operators}
    compared = [len(each) for each in runs.values() if each]
    print(f"{len(compared)} operators on {sum(compared)} inputs")
    assert [f"{name}: {why}" for name, each in runs.items() for why in each if why] == []
    assert len(compared) >= LEAST_OPERATORS
    assert sum(compared) >= LEAST_INPUTS


@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_a_pretrained_model_gains_no_node(name):
    model, example, inputs = MODELS[name]()
    traced = torch.jit.trace(model.eval(), example, strict=False, check_trace=False)
    assert corrections_in(traced, *inputs) == {}


@pytest.mark.parametrize("target", ["tensorrt", "executorch"])
@pytest.mark.parametrize("name", CASES)
def test_a_corrected_graph_builds(convert, tensorrt, tmp_path, name, target):
    case = CASES[name]
    file = making.traced(Calling(case.results).eval(), tmp_path / "model.pt", *case.inputs)
    report = convert(file, *case.spec(), target=target, repairs="all").report
    assert report.status == "succeeded", report.failure
