"""A wrong setting stops the start with one line, and a right one starts from nothing."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import quote

import pytest
import redis

from app import settings
from app.settings import Settings, SettingsError
from app.storage.backend import Backend
from app.uploads import service as uploads
from tests.running import MODELKILN, Service, environment
from tests.servers import PASSWORD, free_port

ODD = "s3cret@:/?#%;&+ []é'\\"
# What to replace in a URL that works, with what, and what the line must then say.
MISTAKES = [
    ("database", "postgresql://", "mysql://", "must look like postgresql://"),
    ("database", "postgresql://", "", "must look like postgresql://"),
    ("database", ":{port}", ":port", "must look like"),
    ("database", ":{port}", ":{closed}", "Connection refused"),
    ("database", PASSWORD, "s3cret-wrong", "password authentication failed"),
    ("database", "/kiln_", "/none_", "does not exist"),
    ("database", "/kiln_", "/x?colour=", "colour"),
    ("broker", "redis://", "amqp://", "must look like redis://"),
    ("broker", ":{port}/", ":{port}/db", "must look like"),
    ("broker", ":{port}", ":{closed}", "Connection refused"),
    ("broker", PASSWORD, "s3cret-wrong", "invalid username-password"),
    ("broker", PASSWORD, "s3cret;wrong", "invalid username-password"),
    ("broker", f":{PASSWORD}@", "", "uthenticat"),
    ("broker", ":{port}/", ":{port}/9999", "out of range"),
    ("storage", "s3://", "gs://", "must look like s3://"),
    ("storage", "endpoint=http://", "endpoint=", "must look like"),
    ("storage", "endpoint=", "host=", "only the options"),
    ("storage", ":{port}", ":{closed}", "Could not connect"),
    ("storage", PASSWORD, "s3cret-wrong", "SignatureDoesNotMatch"),
    ("storage", "@kiln/", "@none/", "NoSuchBucket"),
    *[
        (server, PASSWORD, password, "percent-encode")
        for server in ("database", "broker", "storage")
        for password in ("s3cret/s3cret", "s3cret#s3cret", "73?s3cret=s3cret", "s3cret s3cret")
    ],
    ("database", PASSWORD, "s3cret@s3cret", "percent-encode"),
]


@pytest.fixture(scope="module")
def right(servers):
    return servers.fresh()


def mistaken(servers, right, server, old, new):
    port = {"database": servers.database, "broker": servers.broker, "storage": servers.store}
    ports, name = {"port": port[server].port, "closed": free_port()}, f"{server}_url"
    assert old.format(**ports) in right[name]
    return right | {name: right[name].replace(old.format(**ports), new.format(**ports), 1)}


def start(folder, urls):
    with Backend(settings.load(Settings, data_dir=folder, **urls)) as backend:
        backend.check_for_serving()


@pytest.mark.parametrize(("server", "old", "new", "words"), MISTAKES)
def test_a_wrong_url_is_named_without_its_password(
    servers, right, tmp_path, server, old, new, words
):
    with pytest.raises(SettingsError) as raised:
        start(tmp_path, mistaken(servers, right, server, old, new))
    [line] = str(raised.value).splitlines()
    assert f"{server}_url" in line.lower()
    assert words in line
    assert "s3cret" not in line


@pytest.mark.long
@pytest.mark.parametrize("command", [["serve", "--port", "0"], ["worker"]], ids=lambda c: c[0])
@pytest.mark.parametrize("server", ["database", "broker", "storage"])
def test_a_command_stops_with_that_line_and_no_other(servers, right, tmp_path, command, server):
    urls = mistaken(servers, right, server, PASSWORD, "s3cret-wrong")
    options = {"env": environment(**urls), "capture_output": True, "text": True, "timeout": 120}
    ended = subprocess.run([MODELKILN, *command, "--data-dir", tmp_path], check=False, **options)
    [line] = (ended.stdout + ended.stderr).splitlines()
    assert ended.returncode == 2
    assert f"MODELKILN_{server.upper()}_URL" in line
    assert "s3cret" not in line


def test_a_password_of_any_signs_works_once_it_is_encoded(servers, tmp_path):
    urls, escaped = servers.fresh(), ODD.replace("'", "''")
    servers.database.run(f"CREATE ROLE odd LOGIN PASSWORD '{escaped}' IN ROLE kiln")
    everything = {"keys": ["*"], "commands": ["+@all"], "channels": ["*"]}
    with redis.Redis.from_url(urls["broker_url"]) as client:
        client.acl_setuser("odd", enabled=True, passwords=[f"+{ODD}"], **everything)
    for name, user in (("database_url", "kiln"), ("broker_url", "")):
        urls[name] = urls[name].replace(f"{user}:{PASSWORD}", f"odd:{quote(ODD, safe='')}")
        assert "odd:" in urls[name]
    start(tmp_path, urls)


@pytest.mark.long
def test_several_apis_start_at_once_on_an_empty_database(servers, tmp_path):
    urls = servers.fresh()
    apis = [Service(tmp_path / str(number), "--no-worker", **urls) for number in range(3)]
    (model := tmp_path / "model.pt").write_text("model")
    with ExitStack() as stack:
        with ThreadPoolExecutor(len(apis)) as threads:
            list(threads.map(stack.enter_context, apis))
        job = apis[0].queue(model)
        assert [api.job(job)["status"] for api in apis] == ["queued"] * 3


def test_an_api_refuses_a_store_that_has_none_of_the_files(backend, model, tmp_path):
    backend.announce("http://127.0.0.1")
    uploads.create(backend, "default", model)
    (empty := tmp_path / "empty").mkdir()
    with Backend(Settings(**dict(backend.settings) | {"storage_url": empty.as_uri()})) as other:
        with pytest.raises(SettingsError, match="does not have this database's files") as raised:
            other.announce("http://127.0.0.1")
        (empty / str(raised.value).split()[-3]).touch()  # as the message says
        key = backend.secret_key()
        (empty / f"secret-{key.fingerprint}.key").write_text(key.text)
        other.announce("http://127.0.0.1")


@pytest.fixture(scope="module")
def api(servers, tmp_path_factory):
    with Service(tmp_path_factory.mktemp("api"), "--no-worker", **servers.fresh()) as service:
        yield service


def refusal_of(worker):
    assert worker.process.wait(120) == 2
    [line] = worker.log.read_text().splitlines()
    return json.loads(line)["message"]


@pytest.mark.long
def test_a_worker_whose_store_is_not_the_apis_refuses_to_start(api, servers):
    for store in (servers.store.fresh(), ""):  # another prefix, and a folder of its own
        assert "its store is not the API's" in refusal_of(api.add_worker(storage_url=store))


@pytest.mark.long
def test_a_worker_on_redis_that_cannot_confine_needs_the_operators_word(api):
    unable = {"stand_in": {"confined": False}}
    assert "MODELKILN_ALLOW_UNCONFINED" in refusal_of(api.add_worker(**unable))
    allowed = api.add_worker(**unable, allow_unconfined=1).wait_until_ready()
    assert allowed.times_said("cannot be confined") == 1
