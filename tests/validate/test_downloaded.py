import json
import shutil
from contextlib import nullcontext

import pytest
from torch import nn

from app import cli
from app.cli import validate as command
from modelkiln import Converter, Report
from modelkiln.pipeline import revalidation
from modelkiln.render.assurances import of_results
from modelkiln.runners.gpu import find_gpu
from modelkiln.targets.tensorrt import flavour, timing_cache
from modelkiln.verify.rejections import EMPTY
from tests.making import FREE_X
from tests.validate.graphs import (  # fmt: skip
    FIRST,
    KEPT,
    RELU,
    SAMPLES,
    SCORES,
    TWO_PROFILES,
    X10,
    N,
    two_layers,
)


@pytest.fixture
def validate(converter, monkeypatch, capsys):
    """The command, on the shared warm parent. Gives its status and what it printed."""
    monkeypatch.setattr(command, "Converter", lambda *_, **__: nullcontext(converter))

    def run(*arguments):
        capsys.readouterr()
        status = cli.main(["validate", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def here(monkeypatch):
    """The child's work is done in this process, where the stand-in is."""

    def run(self, request, *_):
        return revalidation.validate(request, lambda message: None)

    monkeypatch.setattr(Converter, "_run", run)


@pytest.fixture
def unchecked(gpu, job, monkeypatch):
    """A job from a worker with no GPU."""

    def run(*arguments, **spec):
        with monkeypatch.context() as patch:
            patch.setattr(flavour.Flavour, "why_not_on", lambda *_: "There is no GPU.")
            return job(*arguments, **spec)

    return run


@pytest.mark.parametrize(
    ("model", "inputs", "spec", "fault", "stores"),
    [
        (lambda: RELU, [FREE_X], {}, "Relu", False),
        (lambda: RELU, [FREE_X], {"engine": TWO_PROFILES}, "Relu", True),
        (lambda: FIRST, [X10, N], {"bundles": ["device"]}, "Relu", False),
        pytest.param(
            *(two_layers, [FREE_X], {"precision": "int8", "samples": SAMPLES}, "Tanh", True),
            marks=pytest.mark.long,
        ),
    ],
    ids=["plain", "profiles", "a device bundle", "int8"],
)
def test_a_downloaded_engine_is_checked_in_full(
    gpu, here, unchecked, validate, model, inputs, spec, fault, stores
):
    sound = unchecked(model(), *inputs, **spec)
    assert (sound.folder / "checks.npz").exists() == stores
    status, said = validate(sound.folder, "--json")
    report = json.loads(said)
    assert (status, report["engine"]["executed"], report["failure"]) == (0, True, None)
    assert len(report["measurements"]["profiles"]) == (2 if "engine" in spec else 1)
    assert ("model.onnx" in report["checks"][1]["runner"]) == (not spec)
    assert "engine-not-run" not in said
    assured = " ".join(of_results(Report.model_validate(report)))
    assert ("agreed with that file" in assured) == (not spec)
    gpu.faults = {fault: "Sigmoid"}
    status, said = validate(unchecked(model(), *inputs, **spec).folder)
    assert (status, "The check failed." in said) == (1, True)
    assert f"The first to go wrong is the {fault} node" in said


class Squashing(nn.Module):
    def forward(self, x):
        x = x.sin()
        return x.tanh()


def test_a_line_is_named_where_the_folder_has_the_dump(gpu, here, unchecked, validate, tmp_path):
    gpu.faults = {"Tanh": "Sigmoid"}
    job = unchecked(Squashing(), FREE_X)
    (folder := tmp_path / "download").mkdir()
    for name in ("report.json", *(artifact.name for artifact in job.report.artifacts)):
        shutil.copy(job.folder / name, folder)

    def location():
        report, _ = json.JSONDecoder().raw_decode(validate(folder, "--json")[1])  # the log follows
        return report["failure"]["location"]

    assert ((bare := location())["source"], "Tanh" in bare["node"]) == (None, True)
    (folder / "dumps").mkdir()
    (folder / "dumps/verify-1-origins.jsonl").write_text(table := job.dumps["origins.jsonl"])
    of_another_file = table.replace('bytes": ', 'bytes": 1').replace("x.tanh()", "stale")
    (folder / "dumps/verify-2-origins.jsonl").write_text(of_another_file)
    assert location()["source"] == "return x.tanh()"


def test_a_report_with_no_domain_takes_its_shared_axes_from_the_graph(
    gpu, here, unchecked, validate
):
    text = "g (float[N,4] x, float[N,4] z) => (float[N,8] y) { y = Concat<axis=1>(x, z) }"
    folder = unchecked(text, FREE_X, FREE_X | {"name": "z"}, engine=TWO_PROFILES).folder
    report = json.loads((folder / "report.json").read_text())
    del report["domain"]
    report["inputs"] = [item | {"axes": None} for item in report["inputs"]]
    (folder / "report.json").write_text(json.dumps(report))
    status, said = validate(folder, "--json")
    assert (status, len(json.loads(said)["measurements"]["profiles"])) == (0, 2)


def test_inputs_that_are_drawn_anew_include_empty_results(gpu, here, job, validate):
    status, said = validate(job(KEPT, SCORES, target="onnx").folder, "--json")
    trials = json.loads(said)["checks"][-1]["trials"]
    assert (status, {t["shapes"]["x"][0] for t in trials if t["label"] == EMPTY}) == (
        0,
        {5, 20, 60},
    )


def test_an_engine_for_another_gpu_fails_and_can_be_rebuilt(gpu, here, unchecked, validate):
    gpu.loads = False
    folder, gpu.loads = unchecked(RELU, FREE_X).folder, True
    status, said = validate(folder)
    assert (status, "another GPU" in said, "--rebuild FILE" in said) == (1, True, True)
    gpu.faults = {"Relu": "Abs"}
    new = folder / "new.engine"
    assert validate(folder, "--rebuild", new)[0] == 1
    assert not new.exists()
    gpu.faults = {}
    status, said = validate(folder, "--rebuild", new)
    assert (status, f"{new} passed on this machine." in said, new.is_file()) == (0, True, True)
    listed = json.loads(validate(folder, "--rebuild", new, "--json")[1])["artifacts"]
    assert [artifact["name"] for artifact in listed] == ["model.onnx"]
    assert validate(folder, "--rebuild", folder / "model.engine")[0] == 2


def test_a_build_here_needs_no_timing_cache(gpu, here, job, validate, monkeypatch):
    def engine(order):
        timing_cache.folder_for(
            flavour.installed()[-1], order.options.timing_cache, order.timing_cache
        )
        return build(order)

    build, spec = gpu.engine, {"bundles": ["device"], "engine": {"timing_cache": True}}
    monkeypatch.setattr(gpu, "engine", engine)
    assert validate(job(RELU, FREE_X, target="onnx", **spec).folder)[0] == 0


def test_with_nothing_to_compare_with_nothing_is_claimed(gpu, here, job, validate):
    status, said = validate(job(two_layers(), FREE_X, target="onnx", precision="fp16").folder)
    assert (status, "no results to compare with" in said) == (3, True)


def test_without_a_gpu_it_does_not_pass_what_another_machine_passed(gpu, job, validate):
    if find_gpu():
        return
    passed = job(RELU, FREE_X)
    assert passed.report.engine.executed
    status, said = validate(passed.folder)
    assert (status, "No engine was checked. This machine has no NVIDIA GPU." in said) == (3, True)


@pytest.mark.parametrize(
    ("name", "change", "status", "says"),
    [
        ("model.onnx", None, 1, "model.onnx is missing"),
        ("model.onnx", lambda data: data[:-1], 1, "bytes, and the report gives"),
        ("model.onnx", lambda data: data[::-1], 1, "another SHA-256"),
        ("report.json", None, 2, "there is no"),
        ("report.json", lambda data: data[:-9], 2, "is not a job's report"),
        ("report.json", lambda data: data.replace(b"succeeded", b"failed"), 2, "that succeeded"),
        ("report.json", lambda data: data.replace(b"triton.zip", b"../x"), 2, "no job makes"),
    ],
)
def test_a_folder_that_is_not_the_jobs_is_refused(job, validate, name, change, status, says):
    file = job(RELU, FREE_X, target="onnx", bundles=["triton"]).folder / name
    if change:
        file.write_bytes(change(file.read_bytes()))
    else:
        file.unlink()
    found, said = validate(file.parent)
    assert (found, says in said) == (status, True), said


@pytest.mark.gpu
def test_on_a_gpu_a_converted_folder_validates(tensorrt, convert, validate):
    if reason := flavour.installed()[-1].why_not_on(find_gpu()):
        pytest.skip(reason)
    result = convert(two_layers(), FREE_X, target="tensorrt")
    (result.out / "report.json").write_text(result.report.model_dump_json())
    assert validate(result.out)[0] == 0
    assert validate(result.out, "--rebuild", result.out / "new.engine")[0] == 0
