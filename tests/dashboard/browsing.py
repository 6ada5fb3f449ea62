"""Debian's Chromium, and a signed-in HTTP client, for tests and benchmarks."""

import re
import shutil
from contextlib import contextmanager

import httpx
from playwright.sync_api import expect, sync_playwright

from tests.running import KEY

INSTALL = "apt-get install chromium"
# The limit only keeps a fault from hanging the run.
PATIENCE_MS = 120_000


def program():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program())
        yield browser
        browser.close()


def csrf_in(page):
    return re.search(r'name="csrf" value="(\w+)"', page)[1]


def stranger(service):
    return httpx.Client(base_url=service.url, timeout=120, trust_env=False)


@contextmanager
def signed_in(service, key=KEY):
    with stranger(service) as client:
        form = {"key": key, "csrf": csrf_in(client.get("/login").text)}
        assert client.post("/login", data=form).status_code == 303
        yield client


class Tab:
    """A page that notes each console error, and each request to another host."""

    def __init__(self, browser, service, *, sign_in=True, **options):
        # With no GPU, a turning spinner keeps a core busy.
        self.context = browser.new_context(base_url=service.url, reduced_motion="reduce", **options)
        self.context.set_default_timeout(PATIENCE_MS)
        self._own = (f"{service.url}/", f"blob:{service.url}/", "data:")
        self._faults, self._expected = [], []
        self.context.on("request", self._on_request)
        self.context.on("console", self._on_console)
        self.context.on("weberror", lambda error: self._faults.append(str(error.error)))
        if sign_in:
            with signed_in(service) as client:
                cookies = client.cookies.items()
            self.context.add_cookies(
                [{"name": n, "value": v, "url": f"{service.url}/"} for n, v in cookies]
            )
        self.page, self._url = self.context.new_page(), service.url

    def goto(self, path):
        """Also under a prefix, which Playwright's own base URL would lose."""
        return self.page.goto(self._url + path)

    def allow(self, pattern):
        """Chromium logs each refusal as an error, even that of a page which was asked for."""
        self._expected.append(pattern)

    @property
    def faults(self):
        return [f for f in self._faults if not any(re.search(p, f) for p in self._expected)]

    def _on_request(self, request):
        if not request.url.startswith(self._own):
            self._faults.append(f"a request to {request.url}")

    def _on_console(self, message):
        if message.type == "error":
            self._faults.append(f"{message.text} ({message.location['url']})")
