import json
import os
import subprocess

import pytest
import torch
from torch import Tensor, nn

from app.cli import inspect, main
from app.cli.description import description
from modelkiln.contracts.report import Inspection
from tests import making
from tests.running import MODELKILN, ROOT, environment
from tests.spec_text import parse_spec

MISH = ROOT / "tests/corpus/archives/mish_torch_1_12_1.pt"


class TwoMethods(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x

    @torch.jit.export
    def scale(self, image: Tensor, by: float, shift: float = 0.0) -> Tensor:
        return image * by + shift


@pytest.fixture
def run(monkeypatch, capsys, converter):
    """The command in this process, with the converter that is warm already."""
    monkeypatch.setattr(converter, "close", lambda: None)
    monkeypatch.setattr(inspect, "Converter", lambda limits, **_: converter)

    def command(*arguments):
        status = main(["inspect", *map(str, arguments)])
        return status, *capsys.readouterr()

    return command


def spec_in(text):
    return json.loads(text[text.index("\n{\n") :])


def test_the_command_explains_an_old_loaders_abort():
    command = [MODELKILN, "inspect", MISH]
    result = subprocess.run(command, capture_output=True, text=True, env=environment())
    assert (result.returncode, result.stderr) == (0, "")
    for text in (
        "forward(x: Tensor) -> Tensor",
        "torch 1.12 to 2.0",
        'Rejected by torch 1.8 or earlier (torch.jit.load), with "Expected Tuple but got String"',
        "version skew",
    ):
        assert text in result.stdout


def test_the_printed_spec_of_a_trace_is_complete(run, linear):
    status, out, _ = run(linear)
    assert status == 0
    assert list(parse_spec(json.dumps(spec_in(out))).inputs[0].shape) == [2, 4]


def test_the_spec_of_another_method_converts_once_it_is_filled_in(run, convert, tmp_path):
    path = making.scripted(TwoMethods().eval(), tmp_path / "two.pt")
    _, out, _ = run(path, "--method", "scale")
    assert "scale(image: Tensor, by: float, shift: float = ...) -> Tensor" in out
    spec = spec_in(out)
    assert spec["constants"] == {"by": None}
    spec["inputs"][0]["shape"], spec["constants"]["by"] = [1], 3.0
    (result,) = convert(path, **spec).run(image=torch.ones(1).numpy()).values()
    assert result.tolist() == [3.0]


def test_an_unknown_method_exits_1_with_those_that_exist(run, tmp_path):
    status, out, _ = run(making.scripted(TwoMethods(), tmp_path / "two.pt"), "--method", "scal")
    assert status == 1
    assert "error[spec-mismatch]" in out
    assert "scale" in out


def test_json_prints_only_the_inspection(run):
    status, out, err = run(MISH, "--json")
    found = Inspection.model_validate_json(out)
    assert (status, err) == (0, "")
    assert (found.archive.format_version, found.model.parameters) == (3, 108)


def test_a_file_that_does_not_load_exits_1_and_is_still_dated(run):
    status, out, _ = run(MISH.parent / "forms/small_torch_1_2_0.pt")
    assert status == 1
    assert "Written by        torch 1.2 or earlier" in out
    assert "error[unsupported-archive]" in out


def test_an_onnx_file_has_a_signature_and_no_archive(run, tmp_path):
    graph = "same (float[2] x) => (float[2] y) { y = Identity(x) }"
    status, out, _ = run(making.onnx_file(graph, tmp_path / "same.onnx"))
    assert (status, spec_in(out)["inputs"][0]["shape"]) == (0, [2])
    assert "ONNX, opset 18" in out
    assert "Archive" not in out


def test_a_file_that_is_no_model_does_not_wait_for_torch(monkeypatch, capsys, tmp_path):
    monkeypatch.delattr(inspect, "Converter")
    (tmp_path / "half.pt").write_bytes(MISH.read_bytes()[:3000])
    assert main(["inspect", str(tmp_path / "half.pt"), "--json"]) == 1
    assert "cut short" in json.loads(capsys.readouterr().out)["failure"]["cause"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["absent.pt"], "cannot read absent.pt"),
        (["."], "has no Hugging Face config.json"),
        (["pipe"], "not a regular file"),
        ([MISH, "--method", ""], "method"),
    ],
)
def test_a_wrong_call_exits_2(run, monkeypatch, tmp_path, arguments, says):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert says in err


def test_text_from_the_model_cannot_steer_the_terminal(converter, linear):
    found = converter.inspect(linear)
    model = found.model.model_copy(update={"returns": "\x1b[2Jgone"})
    assert "\\x1b[2Jgone" in description(found.model_copy(update={"model": model}), "forward")
