"""The pages of hooks, subscriptions, and deliveries in both directions."""

from functools import partial

import pytest
from playwright.sync_api import expect

from app.callbacks import tasks
from app.hooks import downloads
from app.settings import Settings
from app.storage import background_tasks
from app.storage.backend import Backend
from app.storage.outages import outlast
from app.storage.tables import Callback, Download
from tests.dashboard.auditing import MARKUP, faults_of
from tests.dashboard.browsing import csrf_in, signed_in
from tests.running import Service
from tests.serving import Server, new_secret, reply, signed

SECRET = new_secret()


@pytest.fixture(scope="module")
def kiln(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hooks")
    with Service(folder, "--no-worker", allowed_hosts="127.0.0.1") as service:
        yield service


def run_one(kiln, table, work):
    with Backend(Settings(data_dir=kiln.data, allowed_hosts="127.0.0.1")) as backend:
        work(background_tasks.claim(backend, table))


def test_from_the_forms_to_a_callback_that_is_sent_again(open_tab, kiln):
    page, faults = open_tab(kiln).page, []

    def examine(text):
        expect(page.locator("main")).to_contain_text(text)
        assert page.locator("#injected").count() == 0
        assert [s for s in (SECRET[6:], "private") if s in page.content()] == []
        faults.extend(faults_of(page))

    with Server() as server:
        done = server.on("/done", reply(500, MARKUP), reply(200, "thanks"))
        page.goto("/subscriptions/new")
        page.get_by_label("URL").fill(f"{done}?key=private-key")
        page.get_by_label("Secret").fill(SECRET)
        page.get_by_role("button", name="Subscribe").click()
        examine("/done?…")
        page.goto("/hooks/new")
        examine("New hook")
        page.get_by_label("Name").fill(MARKUP)
        page.get_by_label("Secret").fill(SECRET)
        page.get_by_label("Default spec").fill("inputs: [image:1x3x224x224]")
        page.get_by_role("button", name="Create the hook").click()
        examine("Its URL")

        body = {"url": f"{server.url}/m.pt?key=private-key", "name": MARKUP}
        receipt = kiln.api.post(page.locator("#url").text_content(), **signed(SECRET, body)).json()
        page.goto(f"/jobs/{receipt['jobs'][0]}")
        expect(page.get_by_role("heading", name="Waiting for the model")).to_be_visible()
        page.get_by_role("link", name="from a hook").click()
        run_one(kiln, Download, partial(downloads.download, outlast=outlast))
        examine("answered 404")
        expect(page.locator(".heading .status")).to_have_text("failed")
        run_one(kiln, Callback, tasks.send)
        for address in ("/hooks", "/deliveries", "/callbacks"):
            page.goto(address)
            examine(MARKUP)
        page.locator("td.name a").click()
        expect(page.locator(".findings pre")).to_have_text(MARKUP)
        with page.expect_navigation():
            page.get_by_role("button", name="Send again").click()
        run_one(kiln, Callback, tasks.send)
        examine("thanks")
    assert faults == []


def test_a_wrong_form_keeps_what_was_typed_except_secrets(kiln):
    with signed_in(kiln) as web:
        token = {"csrf": csrf_in(web.get("/hooks/new").text)}
        typed = token | {"kind": "mlflow", "name": "kept", "secret": SECRET, "token": "private"}
        wrong = web.post("/hooks/new", data=typed | {"spec": f"callback: {{secret: {SECRET}"})
        assert (wrong.status_code, 'id="e-spec"' in wrong.text) == (422, True)
        assert ['"kept"' in wrong.text, "private" in wrong.text] == [True, False]
        assert SECRET[6:20] not in wrong.text
        own = {"url": "https://ci.invalid/callback?key=1", "spec": "labels: {key: pad_token}"}
        assert own["url"] in web.post("/subscriptions/new", data=token | own).text
        assert own["spec"] in web.post("/hooks/new", data=typed | own).text
        assert 'id="e-endpoint"' in web.post("/hooks/new", data=typed).text
        assert 'id="e-url"' in web.post("/subscriptions/new", data=token).text

        own = web.post("/hooks/new", data=token | {"kind": "standard", "secret": SECRET})
        own = own.headers["Location"]
        assert 'id="e-secret"' in web.post(f"{own}/secret", data=token | {"secret": "a"}).text
        web.post(f"{own}/secret", data=token | {"secret": (newer := new_secret())})
        sent = kiln.api.post(f"/v1{own}/deliveries", **signed(newer, {"type": "ping"})).json()
        web.post(f"/deliveries/{sent['id']}/retry", data=token)
        assert kiln.api.get(f"/v1/deliveries/{sent['id']}").json()["status"] == "queued"
        web.post(f"{own}/delete", data=token)
        assert web.get(own).status_code == 404
