"""Every code has a page, and the examples on it do what it says."""

import platform
import re
import runpy
import shutil
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from app.jobs import service
from app.settings import Settings
from app.storage.backend import Backend
from app.storage.blobs import Staged
from app.storage.clock import now
from app.upkeep import sweeper
from app.web.forms import Received
from modelkiln import Converter, Report, Spec
from modelkiln.contracts import catalogue
from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.requests import ConvertRequest
from modelkiln.export.dynamo_exporter import DynamoExporter
from modelkiln.pipeline import job as job_module
from modelkiln.pipeline import loop
from modelkiln.runners.gpu import find_gpu
from modelkiln.targets.tensorrt import flavour
from tests import extending
from tests.dashboard.staging import claim_next
from tests.targets.tensorrt import classic
from tests.targets.tensorrt.classic_logs import with_a_full_gpu

CODES = [code.value for code in (*Code, *Caution)]
FAILING, FIXED = "Failing example", "Fixed"


def example(code, heading):
    section = catalogue.page(code).markdown.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    [block] = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    return block


def test_codes_and_pages_match_one_to_one():
    files = Path(catalogue.__file__).parent.glob("*.md")
    assert sorted(file.stem for file in files) == sorted(CODES)
    assert [page.code for page in catalogue.pages()] == CODES


@pytest.mark.parametrize("code", CODES)
def test_a_page_has_the_usual_form(code):
    page = catalogue.page(code)
    title, _summary, explanation, *_ = page.markdown.split("\n\n")
    assert title == f"# {code}"
    assert page.summary.endswith(".")
    assert ". " not in page.summary
    assert not explanation.startswith("#")
    assert re.findall(r"(?m)^## (.*)", page.markdown) == [FAILING, FIXED]


def test_a_code_is_found_as_people_type_it():
    page = catalogue.page(" WEAK_CHECK ")
    assert (page.code, page.kind) == ("weak-check", "warning")


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [("value-missmatch", "value-mismatch"), ("timeout", "timed-out"), ("../crashed", "crashed")],
)
def test_an_unknown_code_names_the_nearest(typed, nearest):
    with pytest.raises(catalogue.UnknownCode, match=f"Did you mean {nearest}"):
        catalogue.page(typed)


def plainly(converter, folder, spec, **options):
    return converter.convert(folder / "model.pt", folder / "out", spec, **options)


def without_the_extras(_converter, folder, spec):
    """In this process, where the packages can be hidden."""
    with pytest.MonkeyPatch.context() as patch:
        for package in ("tensorrt", "tensorrt_rtx", "executorch", "transformers"):
            patch.setitem(sys.modules, package, None)
        patch.setattr(flavour, "installed", flavour.installed.__wrapped__)
        return in_this_process(_converter, folder, spec)


def in_this_process(_converter, folder, spec):
    """This spares a job the import of transformers."""
    request = ConvertRequest(model=folder / "model.pt", folder=folder, spec=spec)
    return loop.convert(request, lambda message: None)


def by_torchs_exporter(_converter, folder, spec):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job_module, "routes_for", lambda source, **_: [DynamoExporter(source)])
        return in_this_process(_converter, folder, spec)


def with_silent_workers(_converter, folder, spec):
    with Backend(Settings(data_dir=folder / "data")) as backend:
        file = Path(shutil.copy(folder / "model.pt", backend.scratch.path))
        model = Received(file.name, Staged.from_file(file))
        job_id = service.submit(backend, service.Submission("default", model, spec)).id
        for _ in range(3):
            with claim_next(backend).lease.fenced() as (_, job):
                job.lease_ends_at = now() - timedelta(seconds=1)
            sweeper.recover_lost_workers(backend)
        return Report.model_validate(service.get(backend, job_id).report)


def with_the_scratch_folder_removed(converter, folder, spec):
    def remove(event):
        # The child can be one event ahead, and `verify` needs the folder.
        if event.type == "stage_started" and event.stage == "optimize":
            for scratch in folder.glob("out/.modelkiln-work-*/scratch"):
                shutil.rmtree(scratch)

    return plainly(converter, folder, spec, on_event=remove)


def unconfined(_converter, folder, spec):
    with Converter(confine=False) as converter:
        return plainly(converter, folder, spec)


def on_a_driver(**facts):
    driver = classic.Driver(**facts)
    return lambda _, folder, spec: classic.run("11.4", classic.convert, folder, spec, driver=driver)


# What no model can provoke alone. Each of these pages names its circumstance.
CIRCUMSTANCES = {
    ("target-missing", FAILING): without_the_extras,
    ("tensorrt-missing", FAILING): without_the_extras,
    ("tensorrt-missing", FIXED): without_the_extras,
    **{
        (code, heading): on_a_driver(**facts)
        for code, facts in {
            "driver-too-old": {"cuda": 12040},
            "driver-mismatch": {"fails": {"cuInit": 803}},
            "gpu-unavailable": {"fails": {"cuInit": 100}},
        }.items()
        for heading in (FAILING, FIXED)
    },
    ("transformers-missing", FAILING): without_the_extras,
    ("transformers-missing", FIXED): in_this_process,
    ("own-code-needed", FAILING): in_this_process,
    ("partly-converted", FAILING): in_this_process,
    ("partly-converted", FIXED): in_this_process,
    ("export-failed", FAILING): by_torchs_exporter,
    ("run-failed", FAILING): by_torchs_exporter,
    ("type-mismatch", FAILING): by_torchs_exporter,
    ("not-confined", FAILING): unconfined,
    ("worker-lost", FAILING): with_silent_workers,
    ("unclassified", FAILING): with_the_scratch_folder_removed,
    ("library-failed", FAILING): extending.with_a_broken_library,
    ("library-failed", FIXED): extending.with_a_broken_library,
    ("plugin-static-shapes", FAILING): extending.with_a_static_plugin,
    ("plugin-replaced", FAILING): extending.with_a_plugin_for_one_hot,
    ("needs-plugin", FAILING): extending.with_the_example_plugin,
    ("gpu-out-of-memory", FAILING): with_a_full_gpu,
}


def skip_on_another_machine(code):
    if code == "crashed" and platform.machine() != "x86_64":
        pytest.skip("Only x86 traps on this division.")
    if code in ("engine-not-run", "data-dependent-shape", "build-failed", "range-not-buildable"):
        chosen = flavour.choose(gpu := find_gpu())
        if code == "engine-not-run" and not chosen.why_not_on(gpu):
            pytest.skip("This machine runs engines.")
        if code != "engine-not-run" and chosen.runtime != "tensorrt-rtx":
            pytest.skip("The example shows a limit of TensorRT-RTX.")


@pytest.fixture
def run_example(converter, tmp_path, monkeypatch, tensorrt):
    def run(code, heading):
        (folder := tmp_path / heading.split()[0].lower()).mkdir()
        (script := folder / "example.py").write_text(example(code, heading))
        monkeypatch.chdir(folder)
        # torch keeps scripted classes by their qualified names, so no two may share a module's.
        names = runpy.run_path(str(script), run_name=f"{folder.name}_{code.replace('-', '_')}")
        options = {name: names[name] for name in ("samples", "limits") if name in names}
        convert = CIRCUMSTANCES.get((code, heading), plainly)
        return convert(converter, folder, Spec.model_validate(names["spec"]), **options)

    return run


@pytest.mark.long
@pytest.mark.parametrize("code", CODES)
def test_the_failing_example_gives_the_code_and_the_fixed_one_converts(run_example, code):
    skip_on_another_machine(code)
    failing = run_example(code, FAILING)
    if catalogue.page(code).kind == "failure":
        assert failing.failure, f"It converted, with {failing.warnings}"
        assert {blocker.code for blocker in failing.blockers} == {code}, failing.failure
        assert failing.failure.code == code
    else:
        assert (failing.status, failing.failure) == ("succeeded", None)
        assert warnings_of(failing, code) == {code}
    fixed = run_example(code, FIXED)
    assert (fixed.status, fixed.failure) == ("succeeded", None)
    assert warnings_of(fixed, code) == set()


def warnings_of(report, code):
    """Whether an engine runs is up to the machine, so that counts only on its own page."""
    return {warning.code for warning in report.warnings} - (
        {"engine-not-run", "not-a-device"} - {code}
    )
