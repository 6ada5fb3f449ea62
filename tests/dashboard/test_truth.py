"""The pages show what the files hold and what has happened."""

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from app.dashboard import diffs
from tests import making
from tests.dashboard.auditing import MARKUP, faults_of
from tests.dashboard.staging import checkpoint, full_failure
from tests.dashboard.test_journeys import job_of, press
from tests.dashboard.test_pages import text_of
from tests.serving import new_secret, signed


class Deep(nn.Module):
    def __init__(self, first: nn.Module) -> None:
        super().__init__()
        self.first = first
        layers = [(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.MaxPool2d(2, 1)) for _ in range(4)]
        self.body = nn.Sequential(*(layer for block in layers for layer in block))

    def forward(self, x):
        return self.body(self.first(x)).mean((2, 3)) * 2


def test_a_free_batch_that_is_left_at_1_is_warned_of_and_a_padded_output_has_its_size(
    open_tab, service, tmp_path, tensorrt
):
    text = """g (float[batch, 100] x) => (float[n] y) <float zero = {0}, int64[1] all = {-1}> {
        flat = Reshape(x, all)
        kept = Greater(flat, zero)
        y = Compress(flat, kept)
    }"""
    page = open_tab(service).page
    page.goto("/new")
    page.locator("input[type=file]").set_input_files(making.onnx_file(text, tmp_path / "m.onnx"))
    expect(page.locator(".warnings")).to_contain_text("fixed at 1. Give “Minimum shape” and")
    page.get_by_label("Repairs").select_option("all")
    press(page, "Convert")
    report = job_of(page, service)["report"]
    assert "free-axis-fixed" in [warning["code"] for warning in report["warnings"]]
    rows = page.locator(".tensors tbody tr")
    expect(rows.nth(1)).to_contain_text("100 padded with zeros")
    expect(rows.nth(2)).to_have_text("outy_countint64 scalar how much of axis 0 of y is valid")
    expect(page.locator("#outcome .actions a")).to_have_text(
        ["Download model.engine", "Download model.onnx"]
    )


def test_a_diff_of_two_jobs_shows_a_new_layer_and_nothing_else(service, tmp_path):
    def dumps(first):
        torch.manual_seed(0)
        model = making.scripted(Deep(first).eval(), tmp_path / "deep.pt")
        job = service.convert(model, inputs=["x:1x16x16x16"], target="onnx")
        names = (
            "inspect/dumps/torchscript.txt",
            "export/dumps/onnx.txt",
            "optimize/dumps/onnx.txt",
        )
        return [service.api.get(f"/v1/jobs/{job['id']}/stages/{name}").text for name in names]

    for before, after in zip(dumps(nn.Identity()), dumps(nn.Sigmoid()), strict=True):
        found = diffs.diff(before, after, 1)
        added = [str(row.right.html) for row in found.rows if row.kind == "changed" and row.right]
        assert any("igmoid" in line for line in added)
        assert found.added <= 3 and found.removed <= 2, added  # noqa: PT018


@pytest.mark.parametrize(
    ("after", "changed"),
    [
        (['%"t7" ⬅️ ::Relu(%"x")', '%"t8" ⬅️ ::Add(%"t7", %"x") {b=(1, 1), a=2}'], 0),
        (['%"t7" ⬅️ ::Relu(%"x")', '%"t8" ⬅️ ::Add(%"t7", %"x") {b=(1, 2), a=2}'], 1),
        (['%"t7" ⬅️ ::Relu(%"x")', '%"t8" ⬅️ ::Add(%"t3", %"x") {a=2, b=(1, 1)}'], 1),
        (['%"t7" ⬅️ ::Relu(%"x")', '%"t8" ⬅️ ::Add(%"t7", %"y") {a=2, b=(1, 1)}'], 1),
    ],
)
def test_a_diff_passes_over_numbers_and_order_but_not_over_wiring(after, changed):
    before = ['%"t0" ⬅️ ::Relu(%"x")', '%"t1" ⬅️ ::Add(%"t0", %"x") {a=2, b=(1, 1)}']
    assert diffs.diff("\n".join(before), "\n".join(after), 1).added == changed


def test_a_dump_is_diffed_only_with_the_same_graph(web, worker):
    job = worker.start(worker.queue())
    for stage, name in [("inspect", "code.py"), ("export", "onnx.txt"), ("optimize", "onnx.txt")]:
        worker.dump(job, stage, "a", name)
    for stage in ("optimize", "build"):
        worker.dump(job, stage, "a", "lowered.txt")
    for dump, partner in {
        "inspect/dumps/code.py": None,
        "build/dumps/lowered.txt": None,
        "export/dumps/onnx.txt": "optimize: onnx.txt",
        "optimize/dumps/onnx.txt": "export: onnx.txt",
        "optimize/dumps/lowered.txt": "optimize: onnx.txt",
    }.items():
        text = text_of(web.get(f"/jobs/{job}/stages/{dump}"))
        assert f"Diff with {partner}" in text if partner else "Diff" not in text


def test_what_a_job_never_reached_is_not_shown_as_removed(open_tab, idle, worker):
    early = {"code": "damaged-file", "stage": "inspect", "cause": "It is cut short.", "hints": []}
    whole = worker.finish(worker.start(worker.queue()), **full_failure())
    short = worker.finish(worker.start(worker.queue()), failure=early)
    (page := open_tab(idle).page).goto(f"/compare?job={whole}&job={short}")
    for section in ("model", "operators", "repairs", "warnings", "blockers", "tools"):
        expect(page.locator(f"#{section} .changed")).to_have_count(0)
    expect(page.locator("#operators h2")).to_contain_text("one job did not get this far")
    expect(page.locator("#operators .unreached td")).to_have_text(["12", "not reached"])
    expect(page.locator("#outcome .changed")).to_contain_text("damaged-file")


def test_a_history_shows_its_plots_and_what_changed_in_the_job_that_broke(open_tab, idle, worker):
    labels = {"trained": MARKUP}
    for epoch, works in enumerate([True, True, False, False, True], 1):
        last = checkpoint(
            worker, f"{MARKUP} {epoch}", works, epoch, labels=labels, precision="fp16"
        )
    (page := open_tab(idle).page).goto(f"/jobs?name={last}")
    expect(page.locator(".jobs tbody tr")).to_contain_text(["fp16"])
    expect(page.locator(".jobs .tag")).to_contain_text(["trained="])
    page.locator("td.name a").first.click()
    page.get_by_role("link", name="Jobs labelled").click()
    expect(page.locator("#break h2")).to_have_text(f"It broke at {MARKUP} 3, and has recovered")
    expect(page.locator("#break .changed tbody")).to_have_text("aten::nonzero none1")
    for figure, points in {
        "outcome": 5,
        "error": 5,
        "bytes": 3,
        "kept_layers": 3,
        "latency_ms": 3,
    }.items():
        expect(page.locator(f"#trend-{figure} circle")).to_have_count(points)
    heights = page.locator("#trend-latency_ms circle").evaluate_all(
        "(all) => all.map((c) => c.getAttribute('cy'))"
    )
    assert heights == ["81.25%", "62.5%", "6.25%"]
    assert (page.locator("#injected").count(), faults_of(page)) == (0, [])


def test_refused_deliveries_and_the_audit_log_say_what_they_are_about(open_tab, idle):
    fields = {"kind": "standard", "secret": new_secret(), "name": "Nächtlich"}
    hook = idle.api.post("/v1/hooks", json=fields).json()
    for _ in range(2):
        idle.api.post(hook["url"], **signed(new_secret(), {}))
    page = open_tab(idle).page
    for address in (f"/hooks/{hook['id']}", f"/deliveries?hook={hook['id']}"):
        page.goto(address)
        expect(page.locator("#refused")).to_contain_text("2 deliveries refused")
        expect(page.locator("#refused")).to_contain_text("does not match the hook's secret")
    page.goto("/audit")
    page.get_by_label("Subject", exact=True).fill("NÄCHT")
    page.get_by_label("Who").select_option("operator")
    press(page, "Filter")
    expect(page.locator("tbody tr")).to_contain_text(["hook.create"])
    page.get_by_role("link", name="Nächtlich").click()
    expect(page.locator("main .meta")).to_contain_text("project default")


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        ('%"/Add_output_0" ⬅️ ::Relu(%"input.4")', '%"/Add_3_output_0" ⬅️ ::Relu(%"input.8")', 0),
        ("# File: net.py:10 in forward, code: x", "# File: net.py:12 in forward, code: x", 0),
        (
            "relu_1 = torch.ops.aten.relu.default(add)",
            "relu_2 = torch.ops.aten.relu.default(add_1)",
            0,
        ),
        ("_0 = self.head_1", "_1 = self.head_2", 1),
        ('%a = prim::GetAttr[name="head_1"](%s)', '%a = prim::GetAttr[name="head_2"](%s)', 1),
    ],
)
def test_a_diff_tells_a_generated_name_from_the_users(before, after, changed):
    assert diffs.diff(before, after, 1).added == changed
