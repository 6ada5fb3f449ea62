"""The form offers what the chosen target takes."""

from playwright.sync_api import expect
from sqlalchemy import delete

from app.storage.tables import Worker
from tests.dashboard.staging import join


def test_the_form_follows_the_target_and_shows_one_that_no_worker_has(open_tab, idle, worker):
    presence = join(worker.backend, "default")
    try:
        page = (tab := open_tab(idle)).page
        page.goto(f"/uploads/{worker.upload()}?anyway")
        budget, bundle = page.get_by_label("Minimum top-1"), page.get_by_label("triton bundle")
        expect(budget).to_be_hidden()
        page.get_by_label("Precision").select_option("int8")
        budget.fill("0.9")
        bundle.check()
        expect(page.locator("#curl")).to_contain_text('"accuracy": {"top1": 0.9}')
        expect(page.locator("#curl")).to_contain_text('"bundles": ["triton"]')

        page.get_by_label("Target").select_option("dlc")
        tab.allow("422")
        page.get_by_role("button", name="Convert", exact=True).click()
        expect(page.locator("#e-precision")).to_contain_text("int8 is for")
        page.get_by_label("Precision").select_option("fp32")
        budget.clear()
        bundle.uncheck()
        page.get_by_label("Job name").fill("for a phone")
        expect(budget.or_(bundle).locator("visible=true")).to_have_count(0)
        page.get_by_role("button", name="Convert", exact=True).click()
        expect(page.locator("#e-target")).to_contain_text("Its workers have onnx, tensorrt.")
    finally:
        with worker.backend.database.writing() as session:
            session.execute(delete(Worker).filter_by(id=presence.id))
