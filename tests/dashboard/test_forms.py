"""Every form in Chromium: errors, Back, a reload and a double click. It runs behind nginx."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from uuid import uuid4

import pytest
from playwright.sync_api import expect

from tests.dashboard.browsing import csrf_in, signed_in, stranger
from tests.dashboard.proxied import behind_nginx
from tests.dashboard.staging import checkpoint, full_failure, standing_in
from tests.running import KEY, Service
from tests.serving import new_secret, signed

SAMPLES = {"name": "real.npz", "mimeType": "application/zip", "buffer": b"some samples"}
SUGGESTED = {"inputs": [{"name": "image", "shape": None, "dtype": "float32"}]}


@pytest.fixture(scope="module", params=["nginx", pytest.param("direct", marks=pytest.mark.long)])
def site(request, tmp_path_factory, need):
    need("nginx")
    start = behind_nginx if request.param == "nginx" else Service
    with start(tmp_path_factory.mktemp("forms"), "--no-worker", max_upload="1MB") as running:
        running.api.post("/v1/keys", json={"project": "speech", "role": "read"})
        yield running


@pytest.fixture(scope="module")
def worker(site):
    with standing_in(site) as stand_in:
        yield stand_in


@pytest.fixture
def tab(open_tab, site):
    (opened := open_tab(site)).allow("status of 422")
    return opened


def listed(site, what, **wanted):
    return site.api.get(f"/v1/{what}", params=wanted).json()["items"]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, label):
    return page.get_by_label(label, exact=True)


def fill(page, typed):
    for label, text in typed.items():
        is_menu = field(page, label).evaluate("(element) => element.tagName") == "SELECT"
        field(page, label).select_option(text) if is_menu else field(page, label).fill(text)


def holds(page, typed):
    for label, text in typed.items():
        expect(field(page, label)).to_have_value(text)


def click_twice(page, name):
    """A double click, and then two presses that the browser does not know for one."""
    with page.expect_navigation():
        button(page, name).evaluate(
            """(element) => {
                for (const detail of [1, 2, 1]) {
                    const options = { detail, bubbles: true, cancelable: true };
                    element.dispatchEvent(new MouseEvent("click", options));
                }
            }"""
        )


def leave_and_come_back(page):
    page.get_by_role("link", name="Codes").click()
    page.wait_for_url(re.compile("/codes$"))
    page.go_back()


def new_job(site, worker, **found):
    model = full_failure()["model"]
    return f"/uploads/{worker.upload(model=model, **{'suggested_spec': SUGGESTED} | found)}"


def job_of(site, page):
    page.wait_for_url(re.compile(r"/jobs/\w+$"))
    return site.api.get(f"/v1/jobs/{page.url.rpartition('/')[2]}").json()


@dataclass
class Case:
    address: str
    button: str
    listing: str
    typed: dict
    secrets: dict
    mistake: tuple
    """A label, a wrong text for it, and what the page then says."""


SECRET = new_secret()
CASES = {
    "hook": Case(
        "/hooks/new",
        "Create the hook",
        "hooks",
        {"Project": "speech", "Kind": "mlflow", "Endpoint": "https://key.invalid/callback"}
        | {"Default spec": f"callback: {{url: 'https://a.invalid/?key=1', secret: {SECRET}}}"},
        {"Secret": SECRET, "Token": "a-token"},
        ("Other settings", "ranges: {batch: [1, 2, 3]}", "must be an axis's number"),
    ),
    "subscription": Case(
        "/subscriptions/new",
        "Subscribe",
        "subscriptions",
        {
            "Project": "speech",
            "URL": "https://ci.invalid/callback?key=1",
            "For jobs that have": "failed",
        },
        {"Secret": SECRET},
        ("Secret", "short", "Secret: must be whsec_"),
    ),
    "key": Case(
        "/keys",
        "Make the key",
        "keys",
        {"Name": "token key", "Project": "speech", "Role": "admin", "Expires": "never"},
        {},
        ("Project", "my team", "Project: must be up to 64 letters"),
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_form_loses_nothing_and_makes_one_thing(site, tab, case):
    page, before, (label, wrong, says) = tab.page, listed(site, case.listing), case.mistake
    page.set_viewport_size({"width": 390, "height": 500})
    tab.goto(case.address)
    fill(page, case.typed | case.secrets | {label: wrong})
    button(page, case.button).click()
    expect(page.locator("#errors")).to_contain_text(says)
    expect(page.locator("#errors")).to_be_in_viewport()
    holds(page, case.typed | case.secrets | {label: wrong})

    fill(page, {label: ""} | case.typed)
    for interrupt in (page.reload, lambda: leave_and_come_back(page)):
        interrupt()
        holds(page, case.typed)
    assert "a-token" not in page.evaluate("JSON.stringify(sessionStorage)")
    fill(page, case.secrets)
    click_twice(page, case.button)
    expect(page.locator("#notice, #made")).to_be_in_viewport()
    made, shown = page.url, page.locator("#issued").all_text_contents()
    page.reload()
    assert page.locator("#issued").all_text_contents() == shown

    page.go_back()
    holds(page, case.typed)
    expect(page.locator("input:invalid")).to_have_count(len(case.secrets))
    fill(page, case.secrets)
    click_twice(page, case.button)
    expect(page.locator("#notice")).to_contain_text("nothing was done twice")
    new, *others = listed(site, case.listing)
    assert (page.url, new["project"], others) == (made, "speech", before)


def test_the_spec_form_keeps_its_rows_and_its_samples_through_everything(site, worker, tab):
    page, name = tab.page, uuid4().hex
    typed = {"Usual shape": "2x4", "Maximum shape": "1x4", "Type": "int64", "Job name": name}
    typed |= {"Precision": "int8", "Minimum top-1 agreement": "0.9"}
    tab.goto(new_job(site, worker))
    page.get_by_label("Samples").set_input_files(SAMPLES)
    fill(page, typed)
    page.get_by_text("More options").click()
    button(page, "Add a label").dblclick()
    expect(field(page, "Label")).to_be_focused()
    fill(page, more := {"Label": "run", "Value": "7", "Other settings": "pad_rows: 3"})
    button(page, "Convert").click()
    expect(page.locator("#errors")).to_contain_text("Other settings: at pad_rows: unknown field")
    fill(page, more := more | {"Other settings": "io_precision: fp16"})
    button(page, "Convert").click()
    says = "Input 1, Maximum shape: axis 0 is 1, below the usual shape's 2"
    expect(page.locator("#errors")).to_contain_text(says)
    expect(page.locator("#errors")).to_be_in_viewport()
    page.locator("#errors a").click()
    fill(page, typed := typed | {"Maximum shape": "8x4"})

    def is_whole():
        holds(page, typed | more)
        expect(page.locator("#samples")).to_have_text("real.npz")
        for part in ('"max_shape": [8, 4]', '"labels": {"run": "7"}', "samples=@real.npz"):
            expect(page.locator("#curl")).to_contain_text(part)

    for interrupt in (lambda: None, page.reload, lambda: leave_and_come_back(page)):
        interrupt()
        is_whole()
    assert f"{site.url}/v1/jobs" in page.locator("#curl").text_content()
    click_twice(page, "Convert")
    job = job_of(site, page)
    expect(page.locator("#samples")).to_have_text("real.npz")
    assert (job["spec"]["io_precision"], job["spec"]["inputs"][0]["dtype"]) == ("fp16", "int64")
    page.go_back()
    is_whole()
    click_twice(page, "Convert")
    expect(page.locator("#notice")).to_contain_text("nothing was done twice")
    assert [found["id"] for found in listed(site, "jobs", name=name)] == [job["id"]]

    click_twice(page, "Cancel")
    page.get_by_role("link", name="Run again").click()
    expect(page.get_by_label("Convert again")).to_be_checked()
    button(page, "Remove this file").click()
    expect(page.locator("#samples")).to_have_count(0)
    page.reload()
    expect(page.locator("#samples")).to_have_count(0)
    button(page, "Convert").click()
    again = job_of(site, page)
    assert (again["samples_name"], again["spec"]) == (None, job["spec"] | {"cache": False})


def test_samples_that_are_refused_make_no_job_without_them(site, worker, tab):
    tab.allow("ERR_FAILED")
    tab.goto(new_job(site, worker))
    page, before, held = tab.page, listed(site, "jobs"), []
    page.get_by_label("Samples").set_input_files(SAMPLES | {"buffer": bytes(1_000_001)})
    expect(page.locator("#notice")).to_contain_text(
        "real.npz will not be used. It is past the limit"
    )
    fill(page, {"Usual shape": "2x4"})
    expect(page.locator("#curl")).to_contain_text("[2, 4]")

    page.route("**/uploads/*", lambda route: held.append(route), times=1)
    page.get_by_label("Samples").set_input_files(SAMPLES)
    button(page, "Convert").click()
    expect(page.locator("#spec[inert]")).to_have_count(1)
    [upload] = held
    upload.abort()
    expect(page.locator("#notice")).to_contain_text("could not be reached")
    expect(page.locator("#spec[inert]")).to_have_count(0)
    assert listed(site, "jobs") == before


@pytest.mark.parametrize("kind", ["hooks", "subscriptions"])
def test_a_rotation_says_what_it_did_and_a_deletion_too(site, tab, kind):
    fields = {"kind": "standard"} if kind == "hooks" else {"url": "https://ci.invalid"}
    own = f"/{kind}/" + site.api.post(f"/v1/{kind}", json=fields | {"secret": SECRET}).json()["id"]
    page, overlap = tab.page, "The old one stays valid"
    page.set_viewport_size({"width": 390, "height": 500})
    tab.goto(own)
    fill(page, typed := {"New secret": "short", overlap: "0"})
    button(page, "Rotate").click()
    expect(page.locator("#errors")).to_be_in_viewport()
    holds(page, typed)
    leave_and_come_back(page)
    holds(page, {overlap: "0"})
    fill(page, {"New secret": new_secret(), overlap: "3600"})
    click_twice(page, "Rotate")
    expect(page.locator("#notice")).to_have_text(re.compile("rotated.*for an hour.$"))
    expect(page.locator("#notice")).to_be_in_viewport()

    fill(page, {"New secret": new_secret(), overlap: "0"})
    button(page, "Rotate").click()
    expect(page.locator("#errors")).to_contain_text("would end that at once")
    expect(page.locator("#notice")).to_have_count(0)
    field(page, "End the earlier overlap now").check()
    click_twice(page, "Rotate")
    expect(page.locator("#notice")).to_contain_text("no longer valid")
    page.reload()
    expect(page.locator("#notice, #overlap")).to_have_count(0)

    page.get_by_text("Delete", exact=True).click()
    click_twice(page, f"Delete the {kind[:-1]}")
    expect(page.locator("#notice")).to_contain_text("has been deleted")
    tab.allow("status of 404")
    page.go_back()
    expect(page.locator("h1")).to_have_text(f"This {kind[:-1]} was deleted")
    actions = [entry["action"] for entry in listed(site, "audit", subject=own.rpartition("/")[2])]
    assert [action.partition(".")[2] for action in actions] == [
        "delete",
        "rotate",
        "rotate",
        "create",
    ]


@pytest.fixture
def delivered(site):
    """A delivery, its job which was cancelled, and the callback that says so."""
    hook = site.api.post("/v1/hooks", json={"kind": "standard", "secret": SECRET}).json()
    body = {
        "url": "https://a.invalid/m.pt",
        "callback": {"url": "https://b.invalid", "secret": SECRET},
    }
    with stranger(site) as sender:
        receipt = sender.post(hook["url"], **signed(SECRET, body)).json()
    site.api.post(f"/v1/jobs/{(job := receipt['jobs'][0])}/cancel")
    return {
        "deliveries": receipt["id"],
        "jobs": job,
        "callbacks": listed(site, "callbacks", job=job)[0]["id"],
    }


def test_each_button_acts_once(site, tab, delivered):
    def entries(**wanted):
        return len(listed(site, "audit", **wanted))

    page, uploads = tab.page, entries(action="upload.create")
    for kind in ("deliveries", "callbacks"):
        tab.goto(f"/{kind}/{delivered[kind]}")
        with page.expect_navigation():
            button(page, "Send again").dblclick(delay=100)
        expect(page.locator("#notice")).to_contain_text("again")
        page.reload()
        assert entries(subject=delivered[kind]) == 1

    tab.goto(f"/jobs/{delivered['jobs']}/delete")
    click_twice(page, "Delete the job")
    expect(page.locator("#notice")).to_have_text("The job has been deleted.")
    tab.allow("status of 404")
    page.go_back()
    expect(page.locator("main")).to_contain_text("m.pt was deleted on")

    tab.goto("/keys")
    page.get_by_text("Revoke", exact=True).last.click()
    click_twice(page, "Revoke for good")
    expect(page.locator("#notice")).to_have_text("The key has been revoked.")

    tab.goto("/new")
    click_twice(page, "Try the example model")
    page.go_back()
    page.locator("input[type=file]").set_input_files(SAMPLES | {"name": "net.pt"})
    expect(page.get_by_role("heading", name="Reading net.pt")).to_be_visible()
    page.reload()
    assert entries(action="upload.create") == uploads + 2

    signed_in_before = entries(action="dashboard.sign_in", limit=500)
    click_twice(page, "Sign out")
    tab.allow("status of 401")
    tab.goto("/keys")
    fill(page, {"API key": "wrong"})
    button(page, "Sign in").click()
    expect(page.locator("#errors")).to_contain_text("not valid")
    fill(page, {"API key": KEY})
    click_twice(page, "Sign in")
    page.reload()
    assert page.url == f"{site.url}/keys"
    assert entries(action="dashboard.sign_in", limit=500) == signed_in_before + 1


def test_a_form_outlasts_its_session_and_a_lost_connection(site, tab):
    tab.allow("status of 401|ERR_INTERNET_DISCONNECTED")
    tab.goto("/keys")
    fill(page := tab.page, typed := {"Name": "kept", "Role": "read"})
    tab.context.set_offline(True)
    button(page, "Make the key").click()
    expect(page.locator("#notice")).to_contain_text("could not be reached")
    tab.context.set_offline(False)
    tab.context.clear_cookies()
    button(page, "Make the key").click()
    expect(page.locator("#notice")).to_contain_text("You are signed out.")
    (other := tab.context.new_page()).goto(f"{site.url}/login")
    fill(other, {"API key": KEY})
    click_twice(other, "Sign in")
    page.reload()
    holds(page, typed)


def test_after_back_each_filter_agrees_with_what_is_shown(site, worker, tab):
    job = worker.start(worker.queue())
    for stage in ("export", "optimize"):
        worker.dump(job, stage, f"the graph of {stage}\n")
    first, second = (f"{job}/{stage}/1/onnx.txt" for stage in ("export", "optimize"))
    for address, label, before, after, name in [
        ("/jobs?status=running", "Status", "running", "failed", "Filter"),
        ("/audit", "Action", "", "key.create", "Filter"),
        (f"/diff?left={first}&right={second}", "Before", first, second, "Show"),
        (f"/jobs/{job}/stages/export/dumps/onnx.txt", "Search the whole text", "", "of", "Search"),
    ]:
        tab.goto(address)
        fill(page := tab.page, {label: after})
        click_twice(page, name)
        page.reload()
        holds(page, {label: after})
        page.go_back()
        assert page.url == site.url + address
        holds(page, {label: before})


def test_without_javascript_nothing_is_lost_or_done_twice(site, worker, delivered, open_tab):
    (tab := open_tab(site, java_script_enabled=False)).allow("status of 422")
    tab.goto(new_job(site, worker))
    (page := tab.page).get_by_label("Samples").set_input_files(SAMPLES)
    for name in ("Add an input", "Remove input 2"):
        with page.expect_navigation():
            button(page, name).click()
    button(page, "Convert").click()
    job = job_of(site, page)
    assert (job["samples_name"], job["spec"]["inputs"]) == ("real.npz", None)

    posts = {
        "/keys": {"role": "read", "days": "30"},
        "/hooks/new": {"kind": "standard", "secret": SECRET},
        "/subscriptions/new": {"url": "https://ci.invalid", "secret": SECRET},
        "/example": {},
        f"/deliveries/{delivered['deliveries']}/retry": {},
        f"/callbacks/{delivered['callbacks']}/retry": {},
        f"/jobs/{job['id']}/delete": {},
    }
    with signed_in(site) as web, ThreadPoolExecutor(4) as threads:
        own = {"csrf": csrf_in(web.get("/new").text), "once": "a"}
        for path, fields in posts.items():
            last = listed(site, "audit")[0]
            replies = [threads.submit(web.post, path, data=own | fields) for _ in range(4)]
            assert len({reply.result().headers["Location"] for reply in replies}) == 1
            assert listed(site, "audit")[1] == last, path


def test_every_address_keeps_within_the_public_url(site, worker, delivered, tab):
    jobs = [checkpoint(worker, "walked", works, labels={"run": "1"}) for works in (True, False)]
    worker.dump(running := worker.start(worker.queue()), "export", "a graph\n")
    root, seen = re.sub("^http://[^/]*", "", site.url), {}
    todo = ["/", new_job(site, worker), f"/jobs/{running}"]
    todo += [f"/{kind}/{row}" for kind, row in delivered.items()]
    todo += [f"/jobs/{job}" for job in jobs]
    with signed_in(site) as web:
        while todo:
            path = todo.pop()
            kind = re.sub(r"[0-9a-f]{24}|(?<=/codes/).*|\?.*", "", path)
            if path not in (paths := seen.setdefault(kind, set())) and len(paths) < 4:
                paths.add(path)
                text = (reply := web.get(path)).text
                assert reply.is_success or "deleted" in text, path
                addresses = re.findall(r'(?:href|src|action|data-events)="(/[^"#]*)', text)
                assert [a for a in addresses if not a.startswith(f"{root}/")] == [], path
                if "html" in reply.headers["Content-Type"]:
                    links = re.findall(r'<(?:a|iframe) [^>]*(?:href|src)="(/[^"#]*)', text)
                    todo += [link.removeprefix(root).replace("&amp;", "&") for link in links]
        assert web.get("/jobs/").headers["Location"] == f"{site.url}/jobs"
    assert {"/history", "/audit", "/netron/.html", "/hooks/", "/compare", "/docs"} <= seen.keys()

    tab.goto(f"/jobs/{running}")
    worker.log(running, "export", "a line that comes later\n")
    expect(tab.page.locator("#log-export")).to_contain_text("comes later")
    assert site.api.get(f"{root}/healthz").is_success  # as a proxy asks that strips nothing
    queued = site.api.post("/v1/jobs", files={"model": b"a"}, data={"spec": json.dumps({})})
    assert queued.headers["Location"].startswith(f"{root}/v1/jobs/")
