"""A service behind nginx, under a path."""

from contextlib import contextmanager
from types import SimpleNamespace

from tests.running import ROOT, Service
from tests.servers import Nginx


@contextmanager
def behind_nginx(folder, *flags, **settings):
    """With the configuration that the manual gives. Its `url` is the one that browsers use."""
    manual = (ROOT / "docs/reference/operations.md").read_text()
    location = manual.partition("```nginx\n")[2].partition("```")[0]
    with Nginx() as nginx:
        url = f"http://127.0.0.1:{nginx.port}/kiln"
        with Service(folder, *flags, public_url=url, **settings) as service:
            nginx.start(location.replace("http://127.0.0.1:8000", service.url))
            yield SimpleNamespace(url=url, api=service.api, backend=service.backend, direct=service)
