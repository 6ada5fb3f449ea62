"""Specs as people type and save them."""

import json
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from app.cli import main
from app.cli.arguments import parser
from app.cli.spec_flags import spec_from
from modelkiln import Input, Spec
from modelkiln.contracts.parsing import SpecError
from tests.spec_text import parse_spec

FIELDS = {
    "inputs": [{"name": "y", "shape": [1, 3], "dtype": "float16", "low": 0, "high": 0.001}],
    "target": "onnx",
    "name": "größe // # ,]",
}
JSON = json.dumps(FIELDS, indent=2, ensure_ascii=False)
YAML = """# für Bilder
inputs:
  - name: y
    shape: 1x3
    dtype: FP16
    low: 0
    high: 1e-3
target: onnx
name: "größe // # ,]"
"""
WANTED = Spec.model_validate(FIELDS)


def error_of(text):
    with pytest.raises(SpecError) as caught:
        parse_spec(text)
    return str(caught.value)


def one_input(lines):
    return "inputs:\n- name: x\n" + "".join(f"  {line}\n" for line in lines.split("; "))


@pytest.mark.parametrize("text", [JSON, YAML], ids=["json", "yaml"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "codec", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
def test_any_editors_file_reads_the_same(text, newline, codec):
    assert parse_spec(text.replace("\n", newline).encode(codec)) == WANTED


@pytest.mark.parametrize(
    "text",
    [
        f"// mine\n{JSON[:-2]}, /* last */\n}} # end",
        "\ufeff" + JSON.replace("  ", "\t"),
        repr(FIELDS),
        f"---\n{YAML}...\n",
        f"```json\n{JSON}\n```\n",
        f"\n```yaml\n{YAML}```",
        YAML.replace("für Bilder", "Bilder\xa0: 2"),
    ],
    ids=["comments", "tabs", "python", "markers", "fence", "fence", "french"],
)
def test_looser_text_reads_the_same(text):
    assert parse_spec(text) == WANTED


def test_another_code_page_is_refused_at_its_line():
    assert "line 1 is in neither UTF-8" in error_of("# für\ntarget: onnx".encode("cp1252"))
    assert "line 2 is in neither UTF-8" in error_of("cache: no\nname: für".encode("cp1252"))


@pytest.mark.parametrize(
    "shape",
    ["1x3x224", "1,3,224", "1, 3, 224", "[1, 3, 224]", "(1, 3, 224)", "1 X 3 X 224", "1 3 224",
     "torch.Size([1, 3, 224])", "['1', '3', 224.0]"],
)  # fmt: skip
def test_a_shape_in_any_form(shape):
    (item,) = parse_spec(one_input(f"shape: {shape}; max_shape: {shape}")).inputs
    assert item.shape == item.max_shape == [1, 3, 224]


@pytest.mark.parametrize(
    ("text", "shape"), [("5", [5]), ("(5,)", [5]), ("0x10", [0, 10]), ("scalar", []), ("[]", [])]
)
def test_short_shapes(text, shape):
    assert parse_spec(one_input(f"shape: {text}")).inputs[0].shape == shape


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [
        ("float32", "float fp32 FP32 torch.float32 torch.float np.float32 Float32"),
        ("float16", "half fp16 torch.half"),
        ("int64", "long torch.long INT64"),
        ("int32", "torch.int"),
    ],
)
def test_a_type_in_any_form(dtype, spellings):
    assert {Input(name="x", shape="1", dtype=text).dtype for text in spellings.split()} == {dtype}


def test_an_open_axis_with_a_range_is_tuned_for_its_greatest_size():
    text = one_input("shape: [-1, 3, null]; min_shape: 1x3x2; max_shape: 8x3x9")
    assert parse_spec(text).inputs[0].ranges() == [(1, 8, 8), (3, 3, 3), (2, 9, 9)]


def test_yaml_words_mean_what_their_field_takes():
    spec = parse_spec("""
        inputs: [{name: no, shape: 2x2, axes: [n, null]}, "1:5:long"]
        name: 1.10
        labels: {build: 010, at: 1:30, on: yes, day: 2026-01-02, 7: true}
        output_names: [y, 0]
        constants: {eps: 1e-3, k: 5, by: 2., flag: False, axis: y, word: "no", nothing: ~, name: 3}
        cache: no
        require_validation: On
        repairs: None
        target: TensorRT
        precision: FP32
        opset: "17"
        tolerance: {rtol: 1E-2, atol: .5}
    """)
    assert [(i.name, i.axes, i.dtype) for i in spec.inputs] == [
        ("no", ["n", None], None),
        ("1", None, "int64"),
    ]
    assert (spec.name, spec.output_names) == ("1.10", ["y", "0"])
    assert spec.labels == {
        "build": "010",
        "at": "1:30",
        "on": "yes",
        "day": "2026-01-02",
        "7": "true",
    }
    assert json.dumps(list(spec.constants.values())) == '[0.001, 5, 2.0, false, "y", "no", null, 3]'
    assert (spec.cache, spec.require_validation, spec.repairs) == (False, True, "none")
    assert (spec.target, spec.precision, spec.opset) == ("tensorrt", "fp32", 17)
    assert (spec.tolerance.rtol, spec.tolerance.atol) == (0.01, 0.5)


def test_anchors_merges_and_empty_sections():
    spec = parse_spec("inputs:\n- &a {name: a, shape: 2x3}\n- name: b\n  <<: *a\nconstants:\n")
    assert [(item.name, item.shape) for item in spec.inputs] == [("a", [2, 3]), ("b", [2, 3])]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (one_input("shape: -1x3"), "shape[0]: -1 makes the axis dynamic but gives no range"),
        (one_input("shape: 1x?; max_shape: 1x4"), "gives no range"),
        (one_input("shape: 1x3; max_shape: -1x3"), "max_shape[0]: -1 is not a size"),
        (one_input("shape: -1x3; min_shap: 1x3; max_shape: 2x3"), "did you mean 'min_shape'"),
        (one_input("shape: [batch, 3]"), "'batch' is a name, not a size"),
        (one_input("shape: 1,024"), "leading zero"),
        (one_input("shape: [010]"), "leading zero"),
        (one_input("shape: 1x3x"), "lacks a size"),
        (one_input("shape: 1,3x4"), "'3x4' is not a size"),
        *((one_input(f"shape: {shape}"), "is not a size; write the shape as 1x3x224x224")
          for shape in ("1*3", "1\xd73", "[1x3]", "\u22121x3")),
        (one_input("shape: 2x2; axes: [n, None]"), "line 4: write null, not Python's None"),
        (one_input("shape: !!python/tuple [1]"), "tag '!!python/tuple'"),
        *((f"constants:\n{line}", "line 2 has a no-break space")
          for line in ("  \xa0a: b", "  a\xa0: b", "  a: \xa0b", "  a:\xa0b", "  - \xa0b")),
        ('{\n\xa0"cache": true}', "line 2 column 1: remove the invisible character U+00A0"),
        ('{"cache": true}\x1a', "invisible character U+001A"),
        ("cache: no\n---\n", "a second document"),
        (one_input("shape: [1.5]"), "integer"),
        (one_input("shape: 1; dtype: int"), "int32 in torch and int64 in NumPy"),
        (one_input("shape: 1; low: 0; high: 0,5"), "has a comma"),
        (one_input("shape: 1; low: 0; high: 1:30"), "inputs[0].high"),
        (one_input("shape: 1; shape: 2"), "line 4: the key 'shape' appears twice"),
        ("inputs: [{name: x, shape: 1,3}]", "a comma ends a value"),
        ("inputs:\n  x: 1x3", "must be a list"),
        ("opset: 017", "leading zero"),
        *((f"constants:\n  a: {word}", "more than one way")
          for word in ("no", "010", "1:30", "0x1F", "1_000", "0,5", "None", ".nan", "(1, 2)")),
        ("inputs:\n\t- name: x", "line 2 column 1: YAML takes no tab"),
        ("cache: no\n---\ncache: yes", "line 3: a second document"),
        ("name: !!python/object/apply:os.getcwd []", "tag '!!python/object/apply:os.getcwd'"),
        ("name: \x07", "control character"),
        ("# nothing", "is empty"),
        ("spec.yaml", "-F spec=@PATH"),
        ('{"constants": {"a": [1 2]}}', "JSON: line 1 column 24"),
        ('{"constants": {"a": [1,,]}}', "JSON: line 1"),
        ('{"cache": True}', "not Python's words"),
        ("{“cache”: true}", "straight double quotes"),
        ('{"constants": {"a": NaN}}', "it has NaN"),
        ('{"cache": true', "ends before"),
    ],
)  # fmt: skip
def test_what_is_ambiguous_or_broken_names_the_cause(text, says):
    assert says in error_of(text)


def laughs(first, item):
    levels = (f"  a{n + 1}: &a{n + 1} {item.replace('@', f'*a{n}')}" for n in range(40))
    return f"constants:\n  a0: &a0 {first}\n" + "\n".join(levels)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (laughs("[a]", "[@, @]"), "aliases"),
        (laughs("{a: b}", "{<<: [@, @]}"), "aliases"),
        (laughs("a" * 100_000, "[@, @]"), "aliases"),
        ("constants: &a {a: *a}", "nested too deeply"),
        ("a: b\n" * 60_000, "limit"),
        ('{"' + '\\"' * 400_000, "JSON"),
        ('{"a": 1' + "/*" * 400_000, "JSON"),
    ],
    ids=["lists", "merges", "text", "cycle", "long", "quotes", "comments"],
)
def test_text_that_would_take_long_is_refused_at_once(text, says):
    start = time.process_time()
    assert says in error_of(text)
    assert time.process_time() - start < 3


PIECES = [
    *"{}[],:-#&*!|>?'\"\t\n\\%@",
    " ",
    ": ",
    "\n  ",
    "<<",
    "a",
    "1",
    "!!int ",
    "\\U9",
    "inputs",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.binary())
def test_any_text_is_read_or_refused(text):
    try:
        parse_spec(text)
    except SpecError as error:
        str(error).encode()


class Scales(torch.nn.Module):
    def forward(self, x: torch.Tensor, by: float) -> torch.Tensor:
        return x * by


def test_a_constant_is_a_number_only_without_quotes(convert):
    def converted(number):
        spec = parse_spec(f"inputs: [x:1]\nconstants: {{by: {number}}}\ntarget: onnx")
        return convert(Scales(), **spec.model_dump())

    assert converted("5e-1").run(x=torch.ones(1))["output"].tolist() == [0.5]
    assert "'5e-1'" in converted("'5e-1'").report.failure.cause


def flags(text):
    return spec_from(parser().parse_args(["convert", "m", "--out", "o", *text.split()]))


def test_trtexecs_flags_give_the_range():
    spec = flags(
        "--minShapes=b:1,'a:0':1x3 --optShapes='a:0':2x3,b:2 --maxShapes=a:0:4,3,b:4 "
        "--shapes=a:0:3x3,c:7 --repairs none"
    )
    assert [(item.name, item.ranges()) for item in spec.inputs] == [
        ("a:0", [(1, 2, 4), (3, 3, 3)]),
        ("b", [(1, 2, 4)]),
        ("c", [(7, 7, 7)]),
    ]
    assert spec.repairs == "none"


def test_the_flags_add_to_inputs_by_name(tmp_path):
    (tmp_path / "s").write_text(one_input("shape: -1x3; dtype: long") + "repairs: all", "utf-16")
    for first in ("--input x:-1,3:torch.int64 --repairs all", f"--spec {tmp_path / 's'}"):
        spec = flags(f"{first} --minShapes x:1x3 --optShapes x:2x3 --maxShapes x:4x3")
        (item,) = spec.inputs
        assert (item.dtype, item.ranges()[0], spec.repairs) == ("int64", (1, 2, 4), "all")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("--input x:-1x3", "add --minShapes"),
        ("--input 1x3", "is not NAME:SHAPE"),
        ("--shapes x:-1x3", "--shapes has -1"),
        ("--shapes x:1,x:2", "two shapes"),
        ("--shapes *:1", "wildcard"),
        ("--maxShapes x:4", "only one end"),
        ("--input x:1 --maxShapes y:4", "the inputs are 'x'"),
        ("--input x:1 --optShapes x:4", "both [1] and [4]"),
        ("--optShapes x:4 --maxShapes x:2", "max_shape: axis 0 is 2"),
        ("--repairs some", "'safe', 'all' or 'none'"),
    ],
)
def test_wrong_flags_exit_2(capsys, linear, tmp_path, text, says):
    try:
        status = main(["convert", str(linear), "--out", str(tmp_path), *text.split()])
    except SystemExit as stop:
        status = stop.code
    assert status == 2
    assert says in capsys.readouterr().err


def test_the_service_reads_a_spec_wherever_it_takes_one(service):
    saved = YAML.replace("\n", "\r\n").encode("utf-16")
    as_form = {"Content-Type": "application/x-www-form-urlencoded"}
    first = service.api.post("/v1/jobs", files={"model": b"none", "spec": ("s.yaml", saved)}).json()
    retry = f"/v1/jobs/{first['id']}/retry"
    encoded = "spec=" + "".join(f"%{byte:02X}" for byte in saved)
    jobs = [first] + [
        service.api.post(retry, **request).json()
        for request in (
            {"content": saved},
            {"content": saved, "headers": as_form},
            {"content": encoded, "headers": as_form},
            {"data": {"spec": YAML}},
            {"files": {"spec": (None, YAML)}},
            {"json": {"spec": YAML}},
        )
    ]
    assert [Spec.model_validate(job["spec"]) for job in jobs] == [WANTED] * 7
    joined = service.api.post(retry, content="cache: no # whytarget: onnx", headers=as_form)
    assert "--data-binary" in joined.json()["detail"]
