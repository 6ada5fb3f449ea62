"""A company's network on loopback: a forward proxy, a private authority, and a strict store."""

import os
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from app.settings import Settings, SettingsError, load
from app.storage.backend import store_of
from app.storage.outages import StoreUnavailable
from tests.app.hook import Hook
from tests.running import Service
from tests.servers import PASSWORD, Nginx, Tinyproxy
from tests.serving import Server, new_secret, reply

# As R2 and GCS do, it takes one write a second to a key. A large file's parts do not count.
ONE_WRITE_A_KEY = """
map $request_method$arg_partNumber $written { PUT $uri; default ""; }
limit_req_zone $written zone=writes:1m rate=1r/s;
"""


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    own = trustme.CA()
    own.file = tmp_path_factory.mktemp("authority") / "company.pem"
    own.cert_pem.write_to_path(own.file)
    return own


@pytest.fixture(scope="module")
def strict_store(servers, authority, need):
    """The URL of a real store behind TLS and that limit, and the limit's log."""
    need("nginx")
    with Nginx() as nginx:
        nginx.start(
            "client_max_body_size 0; keepalive_timeout 0;"
            "location / { limit_req zone=writes; limit_req_status 429;"
            f"proxy_pass {servers.store.endpoint}; proxy_set_header Host $http_host; }}",
            ONE_WRITE_A_KEY,
            authority.issue_cert("127.0.0.1"),
        )
        url = servers.store.fresh().replace(
            servers.store.endpoint, f"https://127.0.0.1:{nginx.port}"
        )
        yield url, nginx.folder / "access.log"


def test_a_download_and_a_callback_pass_a_real_proxy_and_the_guard(
    authority, strict_store, server, linear, tmp_path, need
):
    need("tinyproxy")
    authority.issue_cert("localhost").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    with Tinyproxy() as proxy, Server(tls) as secure, Server() as forbidden:
        allowed = f"127.0.0.1:{secure.port},127.0.0.1:{server.port}"
        settings = {
            "allowed_hosts": allowed,
            "ca_file": authority.file,
            "storage_url": strict_store[0],
        }
        kiln, base, secret = (
            Service(tmp_path, **settings),
            f"https://localhost:{secure.port}",
            new_secret(),
        )
        kiln.environment |= {
            "http_proxy": proxy.url,
            "https_proxy": proxy.url,
            "no_proxy": "a.test",
        }
        secure.on(
            "/m.pt", reply(302, location=server.on("/plain.pt", reply(200, linear.read_bytes())))
        )
        secure.on("/away.pt", reply(302, location=f"http://localhost:{forbidden.port}/"))
        secure.on("/done", reply(200))
        with kiln:
            hook, callback = Hook(kiln), {"url": f"{base}/done", "secret": secret}
            [job] = hook.jobs(hook.send({"url": f"{base}/m.pt", "callback": callback}))
            assert job["status"] == "succeeded", job["report"]["failure"]
            assert secure.requests("/done", 1)[0].verified(secret)["data"]["id"] == job["id"]
            for url, says in [
                (f"{base}/away.pt", "loopback, private or link-local"),
                (f"https://localhost:{forbidden.port}/", "loopback, private or link-local"),
                (
                    f"https://127.0.0.1:{secure.port}/m.pt",
                    "certificate of 127.0.0.1 is not trusted",
                ),
            ]:
                [job] = hook.jobs(hook.send({"url": url}))
                assert says in job["report"]["failure"]["cause"]
            assert PASSWORD not in hook.all_that_is_shown()
        passed = proxy.requests()
        assert passed.count(f"CONNECT 127.0.0.1:{secure.port}") == len(secure.seen) + 1 == 4
        assert f"GET {server.url}/plain.pt" in passed
        assert f"CONNECT {strict_store[0].partition('https://')[2]}" in passed
        assert (forbidden.seen, [r for r in passed if str(forbidden.port) in r]) == ([], [])


def test_the_store_needs_the_private_authority(strict_store):
    with pytest.raises(StoreUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
        store_of(Settings(storage_url=strict_store[0])).check()


def test_writes_at_once_keep_within_a_stores_limit_for_one_key(strict_store, authority, tmp_path):
    url, log = strict_store
    store = store_of(Settings(storage_url=url, ca_file=authority.file))
    (large := tmp_path / "large").write_bytes(os.urandom(9 * 1024**2))
    (small := tmp_path / "small").write_bytes(b"the same model")
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda n: store.put(f"large/{n}", large), range(6)))
        assert " 429 " not in log.read_text()
        list(threads.map(lambda _: store.check(), range(6)))
        list(threads.map(lambda _: store.put("same", small), range(6)))
    assert " 429 " in log.read_text()
    assert b"".join(store.read("same", 0, 14)) == small.read_bytes()
    assert all(store.has(f"large/{n}") for n in range(6))


@pytest.mark.parametrize(("content", "says"), [(None, "No such file"), (b"0\x82", "PEM format")])
def test_a_wrong_authority_stops_the_start(monkeypatch, tmp_path, content, says):
    if content:
        (tmp_path / "ca.crt").write_bytes(content)
    monkeypatch.setenv("MODELKILN_CA_FILE", str(tmp_path / "ca.crt"))
    with pytest.raises(SettingsError, match=f"MODELKILN_CA_FILE: .*{says}"):
        load(Settings)


def test_a_kubernetes_service_named_modelkiln_sets_no_port(monkeypatch):
    monkeypatch.setenv("MODELKILN_PORT", "tcp://10.96.0.7:80")
    monkeypatch.setenv("MODELKILN_SERVICE_HOST", "10.96.0.7")
    assert (load(Settings).port, load(Settings, port=81).port) == (8000, 81)
    monkeypatch.setenv("MODELKILN_PORT", "eighty")
    with pytest.raises(SettingsError, match="MODELKILN_PORT"):
        load(Settings)
