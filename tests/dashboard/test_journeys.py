"""What people do, in Chromium, against the real service and worker."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from modelkiln import Spec
from tests import making
from tests.dashboard.browsing import signed_in
from tests.running import KEY, ROOT
from tests.small_transformers import saved
from tests.spec_text import parse_spec

DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    const options = { dataTransfer, bubbles: true, cancelable: true };
    document.getElementById("drop").dispatchEvent(new DragEvent("drop", options));
}"""


def job_of(page, service):
    page.wait_for_url(re.compile(r"/jobs/\w+$"))
    return service.wait(page.url.rpartition("/")[2])


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def test_sign_in_drop_a_model_and_download_its_engine(open_tab, service, linear, tensorrt):
    page = open_tab(service, sign_in=False).page
    page.goto(service.new_link())
    page.get_by_role("navigation").get_by_role("link", name="New job").click()
    page.wait_for_url("/new")
    page.evaluate(DROP, ["my net.pt", list(linear.read_bytes())])

    expect(page.get_by_label("Usual shape")).to_have_value("2x4")
    expect(page.get_by_text("TorchScript, traced")).to_be_visible()
    expect(page.get_by_text("(input: Tensor) → Tensor")).to_be_visible()
    page.get_by_label("Minimum shape").fill("1,4")
    page.get_by_label("Maximum shape").fill("8x4")
    expect(page.locator("#curl")).to_contain_text('"max_shape": [8, 4]')
    press(page, "Convert")

    expect(page.get_by_role("heading", name="Converted and verified")).to_be_visible()
    report = job_of(page, service)["report"]
    assert report["inputs"][0]["min_shape"] == [1, 4]
    ran = "ran on" if report["engine"]["executed"] else "built, but not run on a GPU"
    expect(page.locator("#outcome")).to_contain_text(ran)
    expect(page.locator(".plot").first.locator("circle")).to_have_count(
        len(report["checks"][0]["trials"])
    )
    with page.expect_download() as download:
        page.get_by_role("link", name="Download model.engine").click()
    digests = {artifact["name"]: artifact["sha256"] for artifact in report["artifacts"]}
    content = download.value.path().read_bytes()
    assert hashlib.sha256(content).hexdigest() == digests[download.value.suggested_filename]


def test_a_running_job_is_watched_live_and_cancelled(open_tab, service, endless):
    page = open_tab(service).page
    spec = {"inputs": [{"name": "x", "shape": [2]}], "target": "onnx"}
    first, second = (service.queue(endless, **spec) for _ in range(2))
    try:
        page.goto(f"/jobs/{second}")
        expect(page.get_by_role("heading", name="Waiting for a worker")).to_be_visible()
        page.evaluate("window.neverReloaded = true")
        service.api.post(f"/v1/jobs/{first}/cancel")
        expect(page.get_by_role("heading", name="Converting: inspect")).to_be_visible()
        expect(page.get_by_label("Log of inspect")).to_be_visible()
        expect(page.get_by_label("Log of inspect")).to_contain_text("looping now")
        assert page.evaluate("window.neverReloaded")
        press(page, "Cancel")
        expect(page.get_by_role("heading", name="Cancelled during inspect")).to_be_visible()
    finally:
        for job in (first, second):
            service.api.post(f"/v1/jobs/{job}/cancel")


def test_fail_see_the_line_change_the_spec_succeed_and_compare(open_tab, service, head):
    page = open_tab(service).page
    page.goto("/new")
    page.locator("input[type=file]").set_input_files(head)
    expect(page.get_by_label("Argument", exact=True)).to_have_value("scale")
    page.get_by_label("Usual shape").fill("2x5")
    page.get_by_label("Value", exact=True).fill("0.5")
    page.get_by_label("Target").select_option("onnx")
    page.get_by_label("Usual shape").press("Enter")

    expect(page.get_by_role("heading", name="Failed at inspect")).to_be_visible()
    failed = job_of(page, service)
    lines = (ROOT / "tests/dashboard/conftest.py").read_text().split("\n")
    number = lines.index("        return torch.relu(x @ self.weight) * scale") + 1
    expect(page.locator("#outcome figcaption").first).to_contain_text(f"conftest.py:{number}")
    expect(page.locator("#outcome .at mark").first).to_contain_text("x @ self.weight")

    page.get_by_role("link", name="Edit the spec and retry").click()
    expect(page.get_by_label("Usual shape")).to_have_value("2x5")
    page.get_by_label("Usual shape").fill("2x6")
    press(page, "Convert")
    expect(page.get_by_role("heading", name="Converted and verified")).to_be_visible()
    mended = job_of(page, service)
    assert (mended["retry_of"], mended["upload_id"]) == (failed["id"], failed["upload_id"])
    assert mended["spec"]["constants"] == {"scale": 0.5}

    page.goto("/jobs?name=head.pt")
    for job in (failed, mended):
        page.locator(f"#pick-{job['id']}").check()
    press(page, "Compare the two selected")
    expect(page.locator("#spec .changed tbody :is(th, td)")).to_have_text(
        ["inputs[0].shape", "[2, 5]", "[2, 6]"]
    )
    expect(page.locator("#outcome")).to_contain_text("model-rejects-input, at inspect")
    expect(page.locator("#operators h2")).to_have_text("Operators the same")
    expect(page.locator("#errors")).to_contain_text("verify: largest error")


def test_relations_and_kinds_of_values_reach_the_page_and_outlast_a_retry(
    open_tab, service, tmp_path
):
    text = """g (float[n] rows, int64[k] at) => (float[k] y) { y = Gather(rows, at) }"""
    page = open_tab(service).page
    page.goto("/new")
    page.locator("input[type=file]").set_input_files(making.onnx_file(text, tmp_path / "m.onnx"))
    typed = {
        "Usual shape": ("8", "9"),
        "Minimum shape": ("4", "5"),
        "Maximum shape": ("16", "17"),
        "Names of axes": ("n", "n + 1"),
        "Multiples of": ("4", ""),
        "Within the axis": ("", "n"),
    }
    for label, texts in typed.items():
        for index, text in enumerate(texts):
            page.get_by_label(label).nth(index).fill(text)
    page.get_by_label("Kind of values").last.select_option("indices")
    page.get_by_label("Target").select_option("onnx")
    press(page, "Convert")
    expect(page.get_by_role("heading", name="Converted and verified")).to_be_visible()
    rows = page.locator(".tensors tbody tr")
    expect(rows.nth(0)).to_contain_text("axes (n), axis 0 a multiple of 4")
    expect(rows.nth(0)).to_contain_text("from -1024 to 1024, since the spec gives no bounds")
    expect(rows.nth(1)).to_contain_text("axes (n + 1)")
    expect(rows.nth(1)).to_contain_text("indices, within the axis 'n', from 0 to 15")
    first = job_of(page, service)
    page.goto(f"/jobs/{first['id']}/retry")
    press(page, "Convert")
    assert job_of(page, service)["spec"]["inputs"] == first["spec"]["inputs"]


def test_open_the_graph_a_diff_and_a_line(open_tab, service, converted):
    page = open_tab(service).page
    page.goto(f"/jobs/{converted['id']}")
    page.get_by_role("link", name="View the graph").click()
    graph = page.frame_locator("iframe")
    graph.locator(".node-item-type", has_text="Softmax").click()
    expect(graph.locator("#sidebar")).to_contain_text("name: scores")
    expect(graph.locator("#sidebar")).to_contain_text("torch.softmax(logits, 1)")

    page.go_back()
    page.get_by_role("link", name="Diff two dumps").click()
    expect(page.get_by_label("Before").locator(":checked")).to_have_text("export: onnx.txt")
    page.get_by_label("Before").select_option(label="inspect: torchscript.txt")
    press(page, "Show")
    expect(page.locator("del", has_text="aten::softmax")).to_have_count(1)
    page.locator(".ins", has_text="::Softmax").get_by_role("link").click()
    expect(page.locator(":target .t-call")).to_have_text("::Softmax")

    page.get_by_role("searchbox").fill("::CONV")
    press(page, "Search")
    expect(page.locator(".listing mark")).to_have_text(["::Conv"])


def test_the_example_converts_without_javascript(open_tab, service, tensorrt):
    page = open_tab(service, sign_in=False, java_script_enabled=False).page
    page.goto("/new")
    page.get_by_label("API key").fill(KEY)
    press(page, "Sign in")
    press(page, "Try the example model")
    service.api.get(f"/v1/uploads/{page.url.rpartition('/')[2]}?wait=120")
    page.reload()
    press(page, "Convert")
    job = job_of(page, service)
    page.reload()
    expect(page.get_by_role("heading", name="Converted and verified")).to_be_visible()
    assert Spec(**job["spec"]) == parse_spec((ROOT / "examples/spec.json").read_text())
    page.locator("#summary-export").click()
    expect(page.get_by_label("Log of export")).to_contain_text("nodes at opset")


def test_a_wrong_file_is_named_before_any_form(open_tab, service):
    page = open_tab(service).page
    page.goto("/new")
    page.evaluate(DROP, ["empty.pt", []])
    expect(page.get_by_role("link", name="Choose another file")).to_be_visible()
    expect(page.locator(".cause")).to_contain_text("empty")
    expect(page.get_by_role("button", name="Convert")).to_be_hidden()


def test_the_curl_command_makes_the_same_job(open_tab, service, linear, tmp_path, need):
    need("curl")
    file = tmp_path / "it's; a, $net.pt"
    file.write_bytes(linear.read_bytes())
    page = open_tab(service).page
    page.goto("/new")
    page.locator("input[type=file]").set_input_files(file)
    page.get_by_label("Target").select_option("onnx")
    page.get_by_label("Job name").fill("it's;type=a `b` $c é")
    expect(page.locator("#curl")).to_contain_text("$c é")
    command = page.locator("#curl").text_content()
    variables = {"PATH": os.environ["PATH"], "MODELKILN_KEY": KEY}
    by_curl = json.loads(
        subprocess.check_output(["sh", "-c", command], cwd=tmp_path, env=variables)
    )
    press(page, "Convert")
    by_form = job_of(page, service)
    assert by_curl["spec"] == by_form["spec"]
    assert service.wait(by_curl["id"])["report"]["inputs"] == by_form["report"]["inputs"]


def test_samples_stand_for_the_shapes_and_outlast_a_retry(open_tab, service, head, tmp_path):
    np.savez(tmp_path / "real.npz", x=np.ones((7, 6), "float32"))
    page = open_tab(service).page
    page.goto("/new")
    page.locator("input[type=file]").set_input_files(head)
    page.get_by_label("Value", exact=True).fill("2.0")
    page.get_by_label("Target").select_option("onnx")
    page.get_by_label("Samples").set_input_files(tmp_path / "real.npz")
    press(page, "Convert")
    first = job_of(page, service)
    page.get_by_role("link", name="Run again").click()
    expect(page.get_by_label("Usual shape")).to_have_value("7x6")
    press(page, "Convert")
    for job in (first, job_of(page, service)):
        assert any("sample" in trial["label"] for trial in job["report"]["checks"][0]["trials"])


def test_the_snippet_loads_the_result(open_tab, service, converted, tmp_path):
    page = open_tab(service, permissions=["clipboard-read", "clipboard-write"]).page
    page.goto(f"/jobs/{converted['id']}")
    page.locator("summary", has_text="model.onnx").click()
    page.locator('[data-copies="load-model.onnx"]').click()
    code = page.evaluate("navigator.clipboard.readText()")
    content = page.request.get(f"/jobs/{converted['id']}/artifacts/model.onnx").body()
    (tmp_path / "model.onnx").write_bytes(content)
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed == "logits (1, 10)\nscores (1, 10)\n"


@pytest.mark.parametrize(("name", "form"), [("report.md", "markdown"), ("report.json", "json")])
def test_the_report_is_offered_as_the_api_gives_it(service, converted, name, form):
    with signed_in(service) as web:
        assert f'href="/jobs/{converted["id"]}/{name}"' in web.get(f"/jobs/{converted['id']}").text
        ours = web.get(f"/jobs/{converted['id']}/{name}")
    theirs = service.api.get(f"/v1/jobs/{converted['id']}/report?format={form}").raise_for_status()
    assert ours.json() == theirs.json() if form == "json" else ours.text == theirs.text


@pytest.mark.long
def test_a_hugging_face_model_needs_no_inputs_and_offers_its_axes(open_tab, service, tmp_path):
    archive = shutil.make_archive(tmp_path / "bert", "zip", saved("BertModel", tmp_path / "bert"))
    page = open_tab(service).page
    page.goto("/new")
    page.evaluate(DROP, ["bert.zip", list(Path(archive).read_bytes())])
    expect(page.get_by_text("Hugging Face model, BertModel")).to_be_visible(timeout=60_000)
    page.get_by_role("group", name="Range 2").get_by_label("Value").fill("2:9")
    press(page, "Convert")
    job = job_of(page, service)
    assert (job["status"], job["report"]["inputs"][0]["max_shape"][1]) == ("succeeded", 9)
    expect(page.get_by_role("heading", name="Converted and verified")).to_be_visible()
