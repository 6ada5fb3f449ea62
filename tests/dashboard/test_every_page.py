"""What holds on each page: accessibility, a phone's width, and text that stays text."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.auditing import MARKUP, faults_of
from tests.dashboard.staging import full_failure
from tests.running import Service


@pytest.fixture(scope="module")
def marked_up(worker):
    """The pages that show users' text, of jobs with markup in all of it."""
    fields = full_failure(MARKUP)
    spec = {"name": MARKUP, "labels": {MARKUP: MARKUP}, "output_names": [MARKUP]}
    job = worker.start(worker.queue(MARKUP, constants={MARKUP: MARKUP}, **spec))
    worker.log(job, "build", f"error: {MARKUP}\nwarning: {MARKUP}\n{MARKUP}\n")
    worker.dump(job, "inspect", f"def f(x):\n    return 1  # {MARKUP}\n", "code.py")
    worker.dump(job, "export", f"graph(\n  %a = ::Relu(%x) 2 # {MARKUP}\n{MARKUP}\n")
    worker.dump(job, "optimize", f"graph(\n  %a = ::Tanh(%x) 2 # {MARKUP}\n{MARKUP}\n")
    worker.finish(job, **fields)
    running = worker.start(worker.queue(MARKUP))
    worker.begin(running, "inspect")
    suggested = {"inputs": [{"name": MARKUP, "shape": None}], "constants": {MARKUP: None}}
    upload = worker.upload(MARKUP, model=fields["model"], suggested_spec=suggested)
    return [
        "/jobs?name=injected",
        f"/jobs/{job}",
        f"/jobs/{running}",
        f"/jobs/{job}/retry",
        f"/jobs/{job}/delete",
        f"/jobs/{job}/stages/build/log",
        f"/jobs/{job}/stages/inspect/dumps/code.py",
        f"/jobs/{job}/stages/export/dumps/onnx.txt#L2",
        f"/jobs/{job}/stages/export/dumps/onnx.txt?q=%3Cimg",
        f"/diff?left={job}/export/1/onnx.txt&right={job}/optimize/1/onnx.txt",
        f"/compare?job={job}&job={running}",
        f"/compare?job={job}",
        f"/uploads/{worker.upload(MARKUP)}",
        f"/uploads/{worker.upload(MARKUP, failure=fields['failure'])}",
        f"/uploads/{upload}",
    ]


def test_a_jobs_pages_are_accessible_and_show_markup_as_text(open_tab, idle, marked_up):
    tab, faults = open_tab(idle), []
    page = tab.page
    for address in marked_up:
        assert page.goto(address).ok
        assert page.locator("#injected").count() == 0, address
        assert MARKUP in page.locator("main").text_content(), address
        faults += faults_of(page)

    tab.allow("status of 422")
    page.get_by_label("Usual shape").fill(MARKUP)
    page.get_by_role("button", name="Convert").click()
    expect(page.locator("#errors")).to_be_focused()
    expect(page.get_by_label("Usual shape")).to_have_value(MARKUP)
    assert page.locator("#injected").count() == 0
    assert faults + faults_of(page) == []


@pytest.mark.long
def test_the_other_pages_are_accessible(open_tab, service, converted, tmp_path):
    job = f"/jobs/{converted['id']}"
    tab, faults = open_tab(service), []
    tab.allow(r"status of 404.*/jobs/none")
    pages = [job, f"{job}/graph", "/new", "/jobs/none", "/codes", "/codes/value-mismatch", "/docs"]
    for address in pages:
        assert tab.page.goto(address).status == (404 if address == "/jobs/none" else 200)
        faults += faults_of(tab.page)
    with Service(tmp_path, "--no-worker") as fresh:
        page = open_tab(fresh, sign_in=False).page
        for address, title in (
            ("/login", "Sign in"),
            (fresh.new_link(), "Convert your first model"),
        ):
            page.goto(address)
            expect(page.locator("h1")).to_have_text(title)
            faults += faults_of(page)
        page.close()
    assert faults == []


def test_a_failed_job_is_retried_by_keyboard_alone(open_tab, idle, failed):
    page = open_tab(idle).page

    def tab_to(wanted):
        for _ in range(40):
            page.keyboard.press("Tab")
            if wanted.evaluate("(element) => element === document.activeElement"):
                return
        pytest.fail("Tab does not reach it")

    page.goto(f"/jobs/{failed}")
    tab_to(page.get_by_role("link", name="Edit the spec and retry"))
    page.keyboard.press("Enter")
    page.wait_for_url(f"/jobs/{failed}/retry")
    tab_to(page.get_by_role("button", name="Add an input"))
    page.keyboard.press("Enter")
    expect(page.locator('[name="inputs[1].name"]')).to_be_focused()
    page.keyboard.type("mask")
    tab_to(page.locator('[name="inputs[1].shape"]'))
    page.keyboard.type("64,64\n")
    expect(page.get_by_role("heading", name="Waiting for a worker")).to_be_visible()
    inputs = idle.job(page.url.rpartition("/")[2])["spec"]["inputs"]
    assert [(i["name"], i["shape"]) for i in inputs] == [
        ("image", [1, 3, 64, 64]),
        ("mask", [64, 64]),
    ]
