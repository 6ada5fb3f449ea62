"""Pages that change while they are open."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.dashboard.staging import standing_in
from tests.running import Service


@pytest.mark.long
def test_a_log_goes_on_after_a_restart_with_no_line_lost_or_repeated(open_tab, tmp_path):
    with Service(tmp_path, "--no-worker") as service, standing_in(service) as worker:
        tab = open_tab(service)
        tab.allow("net::ERR_")
        page = tab.page
        page.goto("/")
        expect(page.get_by_role("button", name="Try the example model")).to_be_visible()
        job = worker.start(worker.queue("first.pt"))
        worker.begin(job, "export")
        worker.log(job, "export", "\none\n")
        page.get_by_role("link", name="first.pt").click()
        page.wait_for_url(f"/jobs/{job}")
        page.evaluate("window.neverReloaded = true")
        log = page.get_by_label("Log of export")
        worker.log(job, "export", "two\n")
        expect(log).to_contain_text("two")

        service.stop()
        try:
            expect(page.locator("#connection")).to_contain_text("The connection was lost")
            worker.log(job, "export", "three\n")
        finally:
            service.start("--no-worker", "--port", str(httpx.URL(service.url).port))
        worker.log(job, "export", "four\n")
        worker.finish(job)
        expect(log).to_contain_text("four")
        expect(page.locator("#heading .status")).to_have_text("succeeded")
        assert log.text_content() == "\none\ntwo\nthree\nfour\n"
        expect(page.locator("#connection")).to_be_empty()
        assert page.evaluate("window.neverReloaded")


def test_a_flood_keeps_its_tail_and_a_new_attempt_starts_afresh(open_tab, idle, worker):
    job = worker.start(worker.queue())
    page = open_tab(idle).page
    page.goto(f"/jobs/{job}")
    log = page.get_by_label("Log of build")
    worker.begin(job, "build")
    worker.log(job, "build", "".join(f"<b>{n}</b>\n" for n in range(5000)))
    expect(log).to_contain_text("<b>4999</b>")
    assert log.text_content().split() == [f"<b>{n}</b>" for n in range(4800, 5000)]

    worker.hand_back(job)
    worker.log(worker.start(job), "build", "again\n")
    expect(log).to_have_text("again")
    page.locator("#links-build").get_by_role("link", name="Attempt 1").click()
    expect(page.locator("#extent")).to_contain_text("Lines 1 to 1,000 of 5,000.")


def test_the_list_follows_its_jobs_and_keeps_the_selection_and_focus(open_tab, idle, worker):
    job = worker.queue("followed.pt")
    page = open_tab(idle).page
    page.goto("/jobs")
    page.get_by_label("Search", exact=True).fill("FOLLOWED")
    page.keyboard.press("Enter")
    page.wait_for_url("/jobs?name=FOLLOWED")
    box = page.get_by_label("Compare followed.pt")
    box.check()
    worker.finish(worker.start(job))
    expect(page.locator("tbody .status")).to_have_text(["succeeded"])
    expect(box).to_be_checked()
    expect(box).to_be_focused()


def test_an_upload_shows_its_progress_and_can_be_cancelled(open_tab, idle):
    tab = open_tab(idle)
    page = tab.page
    page.goto("/new")
    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 150_000}
    tab.context.new_cdp_session(page).send("Network.emulateNetworkConditions", slow)
    file = {"name": "big.pt", "mimeType": "application/zip", "buffer": bytes(4_000_000)}
    page.locator("input[type=file]").set_input_files(file)
    expect(page.locator("#sent")).to_have_text(re.compile(r"big.pt: [1-9]\d?% of 4 MB"))
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("progressbar")).to_be_hidden()

    page.locator("input[type=file]").set_input_files(file | {"buffer": bytes(6_000_000)})
    expect(page.get_by_role("alert")).to_have_text("big.pt is 6 MB; the limit is 5 MB.")


def test_an_open_page_leaves_when_its_job_is_deleted(open_tab, idle, worker):
    job = worker.queue()
    tab = open_tab(idle)
    tab.allow("status of 404")
    tab.page.goto(f"/jobs/{job}")
    idle.api.delete(f"/v1/jobs/{job}").raise_for_status()
    expect(tab.page.get_by_text("This job was deleted")).to_be_visible()
