"""The corpus for releases that are not installed. `judged` also asserts 0 WRONG."""

import onnx
import onnx_ir as ir
import pytest

from modelkiln.contracts.releases import release_of
from modelkiln.targets.releases import fitting, operators
from tests.figures import claimed

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["8.6", "10.3"])
def test_each_case_keeps_to_the_release_or_is_explained(built, judged, tmp_path, name):
    verdicts, release = judged(built("cases"), "onnx", release=name), release_of(name)
    assert verdicts.refused == set()
    assert len(verdicts.converted) >= claimed("cases", f"For {name}")
    for case in verdicts.converted:
        onnx.checker.check_model(file := tmp_path / "results" / case / "model.onnx")
        model = ir.load(file)
        assert model.opset_imports[""] <= release.opset, case
        assert all(operators.has(release, node.op_type) for node in model.graph.all_nodes()), case
        assert not list(fitting.misread(model, release)), case
