"""Making a key in the browser, using it, and ending it."""

from playwright.sync_api import expect

from tests.dashboard.auditing import MARKUP, faults_of
from tests.dashboard.staging import join


def test_a_key_is_made_used_and_revoked(open_tab, idle, worker):
    admin = open_tab(idle).page
    admin.goto("/keys")
    admin.get_by_label("Name").fill(MARKUP)
    admin.get_by_label("Project").fill("speech")
    admin.get_by_label("Role").select_option("read")
    admin.get_by_role("button", name="Make the key").click()
    key, faults = admin.locator("#issued").text_content(), faults_of(admin)

    worker.queue("theirs.pt", project="speech")
    join(worker.backend, "desk", gpu=MARKUP, confined=False, not_confined_because=MARKUP)
    reader = open_tab(idle, sign_in=False).page
    reader.goto("/")
    reader.get_by_label("API key").fill(key)
    reader.get_by_role("button", name="Sign in").click()
    expect(reader.locator("td.name")).to_have_text(["theirs.pt"])
    expect(reader.get_by_role("link", name="New job")).to_have_count(0)
    reader.get_by_role("link", name="Workers").click()
    expect(reader.locator("#pool-desk")).to_contain_text(MARKUP)
    faults += faults_of(reader)
    reader.goto("/codes")

    admin.goto("/keys")
    assert key not in admin.content()
    row = admin.get_by_role("row").filter(has_text="speech")
    row.get_by_text("Revoke", exact=True).click()
    row.get_by_role("button", name="Revoke for good").click()
    expect(row).to_contain_text("revoked")
    admin.get_by_role("link", name="Audit log").click()
    expect(admin.get_by_role("row").filter(has_text="key.revoke").first).to_contain_text(MARKUP)
    reader.goto("/jobs")
    expect(reader.get_by_role("heading", name="Sign in")).to_be_visible()
    assert faults + faults_of(admin) == []
