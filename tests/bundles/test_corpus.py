"""Every case that becomes an engine gets bundles, and passes each check that is made later."""

import re

import pytest

from modelkiln.contracts.requests import ValidateRequest
from modelkiln.pipeline import revalidation
from modelkiln.targets.tensorrt import flavour
from modelkiln.targets.tensorrt.network import Network
from modelkiln.validate.size_inputs import size_inputs
from tests.bundles.test_device import built, order_of
from tests.bundles.test_triton import config_of
from tests.running import ROOT

pytestmark = pytest.mark.long

# Read from the text, since the cases can be loaded only once in a process.
SOURCES = [file.read_text() for file in sorted(ROOT.glob("tests/corpus/cases/*.py"))]
NAMES = re.findall(r'@case\(\s*"(\w+)"', "".join(SOURCES))


@pytest.mark.parametrize("name", NAMES)
def test_a_sound_engine_is_never_refused(name, corpus, tensorrt, job, on_device, tmp_path, request):
    import build

    build.save(case := corpus[name], tmp_path)
    spec = case.spec() | {"repairs": "all", "bundles": ["device", "triton"]}
    result = job(tmp_path / f"{name}.pt", *spec.pop("inputs"), **spec)
    if failure := result.report.failure:
        assert failure.stage != "validate", failure
        return
    config, onnx = config_of(result), result.folder / "model.onnx"
    assert [item.name for item in config.input] == [item.name for item in result.report.inputs]
    network = Network(flavour.installed()[-1], onnx)
    theirs = {tensor.name for tensor in network.inputs() if tensor.is_shape_tensor}
    assert set(size_inputs(order_of(onnx, *result.report.inputs))) == theirs
    if "engine-type-differs" in result.warnings:
        return  # the stand-in has only the types that TensorRT has
    status, said = on_device(built(request.getfixturevalue("gpu"), result))
    assert status == 0, said
    # Without the bundles, the inputs are drawn anew.
    plain = result.report.model_copy(update={"artifacts": result.report.artifacts[:2]})
    (result.folder / "report.json").write_text(plain.model_dump_json())
    (work := tmp_path / "work").mkdir()
    again = ValidateRequest(folder=work, downloaded=result.folder, rebuild=True)
    report = revalidation.validate(again, lambda message: None)
    assert (report.failure, report.engine.executed) == (None, True)
