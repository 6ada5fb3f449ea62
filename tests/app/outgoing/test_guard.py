"""Addresses are only values here: whatever is asked for, the connector reaches our own server."""

import ssl
import time
from ipaddress import ip_address

import httpcore
import pytest
import trustme

from app.outgoing import authorities, urls
from app.outgoing.failures import RequestFailed
from app.outgoing.guard import Guard
from app.outgoing.policy import Policy, is_public
from app.settings import Settings, SettingsError, load
from tests.serving import Server, reply

PUBLIC = "93.184.215.14"
NOT_PUBLIC = [
    *("127.0.0.1", "127.8.9.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.7.7"),
    *("100.64.0.1", "192.0.0.9", "224.0.0.1", "255.255.255.255", "::1", "::", "fe80::1", "fd00::1"),
    *("fec0::1", "ff0e::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
]


class Connector(httpcore.NetworkBackend):
    def __init__(self, server):
        self._port, self.asked = server.port, []

    def connect_tcp(self, host, port, *_):
        self.asked.append((host, port))
        return httpcore.SyncBackend().connect_tcp("127.0.0.1", self._port)


def guarded(server, allowed="", stall=60, proxies=None, **names):
    """Each name gives its answers in turn."""
    answers = {f"{name}.test": list(turns) for name, turns in names.items()}

    def resolver(host):
        if host not in answers:
            raise OSError("unknown")
        turn = answers[host].pop(0) if len(answers[host]) > 1 else answers[host][0]
        return [ip_address(address) for address in turn.split()]

    connector = Connector(server)
    return Guard(Policy(allowed), stall, resolver, connector, proxies=proxies), connector.asked


def get(guard, url, seconds=60, **options):
    with guard.open(url, seconds=seconds, **options) as answer:
        answer.require_success()
        return answer.whole(1000)


@pytest.fixture
def secure(monkeypatch):
    """A server with a certificate for a.test and b.test, which the guard trusts."""
    authority, own = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("a.test", "b.test").configure_cert(own)
    authority.configure_trust(trusting := ssl.create_default_context())
    monkeypatch.setattr(authorities, "context", lambda _: trusting)
    with Server(own) as running:
        running.on("/", reply(200, "hello"))
        yield running


def test_no_connection_is_made_to_an_address_that_is_not_public(server):
    for address in NOT_PUBLIC:
        guard, asked = guarded(server, a=[address])
        for host in ("a.test", f"[{address}]" if ":" in address else address):
            with pytest.raises(RequestFailed, match="loopback, private or link-local") as caught:
                get(guard, f"https://{host}/")
            assert (asked, caught.value.transient) == ([], False)


@pytest.mark.parametrize(
    "address", [PUBLIC, f"::ffff:{PUBLIC}", "2606:4700::1", "64:ff9b::808:808"]
)
def test_public_addresses_are_known_in_each_form(address):
    assert is_public(ip_address(address))


def test_the_checked_address_is_the_one_connected_to(secure):
    guard, asked = guarded(secure, a=[f"10.0.0.1 {PUBLIC}", "10.0.0.2"])
    assert get(guard, "https://a.test/") == b"hello"
    assert (asked, secure.seen[0].headers["Host"]) == ([(PUBLIC, 443)], "a.test")
    with pytest.raises(RequestFailed, match="private"):
        get(guard, "https://a.test/")


def test_the_certificate_must_be_for_the_name(secure):
    guard, asked = guarded(secure, c=[f"{PUBLIC} 2606:4700::1"])
    with pytest.raises(RequestFailed, match=r"certificate of c\.test is not trusted"):
        get(guard, "https://c.test/")
    assert asked == [(PUBLIC, 443)]


@pytest.mark.parametrize(
    ("allowed", "reached"),
    [
        *((entry, True) for entry in ("a.test", " x, A.test.", "*.test", "a.test:81")),
        *((entry, True) for entry in ("10.0.0.5", "10.0.0.0/8", "[::1]:80,10.0.0.5:81")),
        *((entry, False) for entry in ("", "test", "*.a.test", "a.test:80", "10.0.1.0/24", "::1")),
    ],
)
def test_the_operator_can_list_private_hosts(server, allowed, reached):
    server.on("/", reply(200, "hello"))
    guard, asked = guarded(server, allowed, a=["10.0.0.5"])
    if reached:
        assert get(guard, "http://a.test:81/") == b"hello"
    else:
        with pytest.raises(RequestFailed):
            get(guard, "http://a.test:81/")
    assert asked == [("10.0.0.5", 81)] * reached


def test_a_wrong_list_stops_the_start(monkeypatch):
    monkeypatch.setenv("MODELKILN_ALLOWED_HOSTS", "https://a.test/")
    with pytest.raises(SettingsError, match=r"MODELKILN_ALLOWED_HOSTS: .* is not a host"):
        load(Settings)


@pytest.mark.parametrize(
    ("location", "says"),
    [
        ("https://inner.test/", "private"),
        ("https://10.0.0.1/", "private"),
        ("http://b.test/", "only with https"),
        ("ftp://b.test/", "not a plain HTTP"),
        ("https://user:password@b.test/", "not a plain HTTP"),
        ("https://unknown.test/", "does not resolve"),
        ("/moved", "more than 5 redirects"),
    ],
)
def test_each_redirect_is_checked(secure, location, says):
    secure.on("/moved", reply(302, location=location))
    guard, asked = guarded(secure, a=[PUBLIC], b=[PUBLIC], inner=["192.168.0.1"])
    with pytest.raises(RequestFailed, match=says):
        get(guard, "https://a.test/moved")
    assert set(asked) == {(PUBLIC, 443)}


@pytest.mark.parametrize("other", ["https://b.test", "https://a.test:8443"])
def test_credentials_stay_with_their_origin(secure, other):
    secure.on("/1", reply(307, location="/2"))
    secure.on("/2", reply(302, location=f"{other}/3"))
    secure.on("/3", reply(302, location="https://a.test/"))
    guard, _ = guarded(secure, a=[PUBLIC], b=[PUBLIC])
    assert get(guard, "https://a.test/1", headers={"Authorization": "t"}) == b"hello"
    assert [seen.headers["Authorization"] for seen in secure.seen] == ["t", "t", None, None]


def test_a_post_follows_no_redirect(server):
    url = server.on("/moved", reply(307, location="/"))
    with pytest.raises(RequestFailed, match="answered 307"):
        get(guarded(server, "127.0.0.1")[0], url, body=b"{}")
    assert len(server.seen) == 1


def test_a_server_that_stalls_or_drips_is_given_up(server):
    def drip():
        while not server.closing.is_set():
            time.sleep(0.05)
            yield b"."

    with pytest.raises(RequestFailed, match="stalled") as caught:
        get(guarded(server, "127.0.0.1", stall=0.2)[0], server.on("/hang", server.hang))
    assert caught.value.transient
    with pytest.raises(RequestFailed, match=r"did not finish its reply in 0\.3 s"):
        get(guarded(server, "127.0.0.1")[0], server.on("/drip", reply(200, drip)), seconds=0.3)


def test_a_url_is_shown_without_its_query():
    assert urls.shown("https://a.test/m.pt?signature=abc#part") == "https://a.test/m.pt?…"


def test_a_server_that_is_slow_to_start_may_still_not_stall(server):
    def late(_seen):
        time.sleep(0.5)
        return reply(200, "hello")

    def stalling():
        yield b"."
        server.closing.wait()

    guard, calls = guarded(server, "127.0.0.1", stall=0.2)[0], []
    assert get(guard, server.on("/late", late), while_waiting=lambda: calls.append(1)) == b"hello"
    assert calls
    with pytest.raises(RequestFailed, match="stalled"):
        get(guard, server.on("/stalls", reply(200, stalling)), while_waiting=list)


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"ratelimit": '"api";r=0;t=217'}, 217),
        (429, {"ratelimit": '"resolvers"; r=0; t=9', "retry_after": 30}, 30),
        (503, {"ratelimit": '"api";r=499;t=217'}, 0),
    ],
)
def test_a_rate_limit_says_how_long_to_wait(server, status, headers, seconds):
    with pytest.raises(RequestFailed) as caught:
        get(guarded(server, "127.0.0.1")[0], server.on("/", reply(status, **headers)))
    assert (caught.value.transient, caught.value.retry_after) == (True, seconds)


PROXIED = {"https": "proxy.test:3128"}


@pytest.mark.parametrize(
    ("allowed", "names", "asked_for"),
    [
        ("", {"a": [f"10.0.0.1 {PUBLIC} 2606:4700::1"]}, [f"{PUBLIC}:443", "[2606:4700::1]:443"]),
        ("10.0.0.0/8", {"a": ["10.0.0.1"]}, ["10.0.0.1:443"]),
        ("a.test", {"a": [PUBLIC]}, ["a.test:443"]),
        ("*.test", {}, ["a.test:443"]),
    ],
)
def test_a_proxy_is_asked_for_a_checked_address_unless_the_name_is_listed(
    server, allowed, names, asked_for
):
    guard, connections = guarded(server, allowed, proxies=PROXIED, **names)
    with pytest.raises(RequestFailed, match="The proxy answered 404") as caught:
        get(guard, "https://a.test/")
    assert caught.value.transient
    assert [seen.target for seen in server.seen] == asked_for
    assert set(connections) == {("proxy.test", 3128)}


@pytest.mark.parametrize(("names", "says"), [({"a": ["10.0.0.1"]}, "private"), ({}, "resolve")])
def test_a_proxy_is_not_asked_for_what_could_not_be_checked(server, names, says):
    guard, connections = guarded(server, proxies=PROXIED, **names)
    with pytest.raises(RequestFailed, match=says):
        get(guard, "https://a.test/")
    assert connections == []


@pytest.mark.parametrize("exempt", ["*", "x, .test", "a.test:443", "93.184.0.0/16"])
def test_no_proxy_takes_names_and_networks(secure, exempt):
    guard, connections = guarded(secure, proxies=PROXIED | {"no": exempt}, a=[PUBLIC])
    assert (get(guard, "https://a.test/"), connections) == (b"hello", [(PUBLIC, 443)])


def test_a_proxy_of_another_kind_is_named_without_its_password(server):
    guard, _ = guarded(server, proxies={"https": "socks5://me:private@proxy.test"}, a=[PUBLIC])
    with pytest.raises(RequestFailed, match=r"^HTTPS_PROXY does not name an HTTP proxy\.$"):
        get(guard, "https://a.test/")
