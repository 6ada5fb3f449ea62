import pytest

from modelkiln.contracts.parsing import SpecError, SpecLimits, read_file, validate_spec
from modelkiln.contracts.releases import asked


@pytest.mark.parametrize(
    ("typed", "tensorrt", "jetpack", "opset"),
    [
        (8.6, "8.6", None, 17),
        ("8.6.1.6", "8.6", None, 17),
        (" TensorRT 8.2 ", "8.2", None, 13),
        ("trt-10.10", "10.10", None, 21),
        ("10.3.0.30-1+cuda12.5", "10.3", None, 20),
        ("10.x", "10.0", None, 20),
        (11, "11.0", None, 24),
        ("JetPack 4.6.4", "8.2", "4.6.1", 13),
        ("jetpack-5.1.2", "8.5", "5.1", 17),
        ("JP6", "8.6", "6.0", 17),
        ("JetPack 6.2.1+b38", "10.3", "6.2", 20),
    ],
)
def test_a_release_is_read_as_people_write_it(typed, tensorrt, jetpack, opset):
    spec = validate_spec({"tensorrt_release": typed})
    found = asked(spec.tensorrt_release)
    assert (found.tensorrt, found.jetpack, found.opset) == (tensorrt, jetpack, opset)
    assert (spec.target, spec.bundles) == ("onnx", ["device"])
    assert validate_spec(spec.model_dump(mode="json")) == spec


def test_yaml_does_not_take_10_10_for_10_1():
    fields = read_file("spec.yaml", b"tensorrt_release: 10.10\n", SpecLimits())
    assert validate_spec(fields).tensorrt_release == "10.10"


@pytest.mark.parametrize(
    ("release", "others", "words"),
    [
        (10.1, {}, "may be 10.1 or 10.10"),
        ("7.2", {}, "name TensorRT 8.2"),
        ("6.1", {}, "JetPack 6.1"),
        ("9.3", {}, "there is a table for"),
        ("orin", {}, "not the name of a release"),
        ("JetPack 4.6", {}, "TensorRT 8.0, which is too old"),
        ("JetPack 8", {}, "not a JetPack"),
        ("8.6", {"target": "dlc"}, "not for the target dlc"),
        ("8.6", {"opset": 18}, "reads up to opset 17"),
        ("10.3", {"precision": "bf16"}, "use fp16"),
        ("8.6", {"require_validation": True}, "no engine is built or run"),
        ("8.5", {"engine": {"optimization_level": 0}}, "needs TensorRT 8.6 or later"),
        ("10.16", {"precision": "fp16", "engine": {"dla_core": 0}}, "has no DLA"),
        ("JetPack 6.1", {"precision": "int8", "engine": {"dla_core": 0}}, "no graph with Q/DQ"),
    ],
)
def test_what_a_release_lacks_is_refused_with_the_reason(release, others, words):
    with pytest.raises(SpecError) as refused:
        validate_spec({"tensorrt_release": release} | others)
    assert words in str(refused.value)
