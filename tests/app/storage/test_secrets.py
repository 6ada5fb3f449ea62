"""Secrets are encrypted under a key that is not in the database, and our files are private."""

import re
import subprocess
from datetime import timedelta

import pytest
from sqlalchemy import select

from app.settings import SettingsError
from app.storage.clock import now
from app.storage.tables import SignIn
from tests.app.sites import Site, database_only, served, staged_job
from tests.running import MODELKILN, Service, environment, eventually
from tests.serving import new_secret, signed

GIVEN = "a key of the operator's own, long enough"
EVENT = {"type": "run.finished"}


class Hooked:
    """Gives a service one of everything that holds a secret."""

    def __init__(self, api, worker):
        self.secret, *others = (new_secret() for _ in range(4))
        self.hidden = [self.secret, *others, "a-bearer-token", "an-s3-secret", "in-a-query"]
        url = "https://ci.example/?in-a-query"
        callback = {"url": url, "secret": others[0]}
        settings = {
            "spec": {"callback": callback},
            **{"endpoint": "https://files.example", "token": "a-bearer-token"},
            "s3": {"access_key_id": "id", "secret_access_key": "an-s3-secret"},
        }
        made = api.post("/v1/hooks", json={"kind": "standard", "secret": others[1], **settings})
        self.own = f"/v1/hooks/{made.raise_for_status().json()['id']}"
        api.post(f"{self.own}/secret", json={"secret": self.secret}).raise_for_status()
        api.post("/v1/subscriptions", json={"url": url, "secret": others[2]}).raise_for_status()
        self.ended, self.waiting = (
            self.send(api, {"url": url, "callback": callback}).json()["jobs"][0] for _ in range(2)
        )
        api.post(f"/v1/jobs/{self.ended}/cancel").raise_for_status()
        assert len(api.get("/v1/callbacks").json()["items"]) == 2
        self.plain = staged_job(worker, "plain")

    def send(self, api, body=EVENT, secret=None):
        return api.post(f"{self.own}/deliveries", **signed(secret or self.secret, body))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "data")


@pytest.fixture
def hooked(site):
    with site.serving() as both:
        return Hooked(*both)


def key_files(site):
    return list(site.data.glob("blobs/secret-*.key"))


def test_neither_the_database_nor_a_backup_holds_a_secret_or_the_key(tmp_path, urls):
    with (site := Site(tmp_path / "data", **database_only(urls))).serving() as (api, worker):
        hooked = Hooked(api, worker)
        assert hooked.send(api).status_code == 202
    assert "modelkiln secret-key" in site.run("backup", tmp_path / "backup").out
    saved = b"".join(f.read_bytes() for f in (tmp_path / "backup").rglob("*") if f.is_file())
    stored = site.database_bytes()
    assert hooked.plain.encode() in stored
    assert hooked.plain.encode() in saved
    for secret in (*hooked.hidden, site.run("secret-key").out.strip()):
        assert secret.encode() not in stored + saved


def test_a_backup_is_restored_with_its_key_and_gets_a_new_one(site, hooked, tmp_path, urls):
    site.run("backup", backup := tmp_path / "backup")
    new, file = Site(tmp_path / "new", **database_only(urls)), tmp_path / "kiln.key"
    done = new.run("restore", backup)
    assert (done.status, "their key was not given" in done.err) == (1, True)
    file.write_text("another")
    assert "is not their key" in new.run("restore", backup, "--secret-key", file).err
    file.write_text(old_key := site.run("secret-key").out, encoding="utf-8-sig", newline="\r\n")
    assert new.run("restore", backup, "--secret-key", file).status == 0
    with new.serving() as (api, _):
        assert hooked.send(api).status_code == 202
    assert new.run("secret-key").out != old_key


def assert_only_the_webhooks_are_gone(site, hooked):
    with site.serving() as (api, worker):
        ended = {id: found["job"]["status"] for id, found in served(api).items()}
        cancelled = dict.fromkeys((hooked.ended, hooked.waiting), "cancelled")
        assert ended == cancelled | {hooked.plain: "succeeded"}
        assert api.get("/v1/hooks").json()["items"] == []
        assert Hooked(api, worker).send(api).status_code == 202


def test_a_backup_whose_key_is_lost_gives_all_but_the_webhooks(site, hooked, tmp_path):
    site.run("backup", tmp_path / "backup")
    new = Site(tmp_path / "new")
    assert new.run("restore", tmp_path / "backup", "--forget-secrets").status == 0
    assert_only_the_webhooks_are_gone(new, hooked)


def test_a_lost_key_stops_the_start_until_its_secrets_are_given_up(site, hooked):
    assert "nothing was deleted" in site.run("secret-key", "--forget-secrets").err
    [file] = key_files(site)
    file.unlink()
    with pytest.raises(SettingsError, match=file.name), site.serving():
        pass
    assert file.name in site.run("doctor", "--skip-machine").out
    assert site.run("secret-key", "--forget-secrets").status == 0
    assert_only_the_webhooks_are_gone(site, hooked)


def test_the_operators_own_key_is_stored_nowhere(tmp_path):
    with (site := Site(tmp_path / "data", secret_key=GIVEN)).serving() as both:
        hooked = Hooked(*both)
    assert (key_files(site), GIVEN.encode() in site.database_bytes()) == ([], False)
    assert "is not the key" in site.run("secret-key", secret_key=GIVEN.upper()).err
    assert "MODELKILN_SECRET_KEY" in site.run("secret-key", secret_key="short").err
    site.run("backup", tmp_path / "backup")
    new = Site(tmp_path / "new", secret_key=GIVEN)
    assert new.run("restore", tmp_path / "backup").status == 0
    with new.serving() as (api, _):
        assert hooked.send(api).status_code == 202


@pytest.mark.parametrize("owner", ["hooks", "subscriptions"])
def test_sending_the_current_secret_again_never_lengthens_the_old_ones_life(site, hooked, owner):
    with site.serving() as (api, _):
        own = f"/v1/{owner}/{api.get(f'/v1/{owner}').json()['items'][0]['id']}"
        newest = {"secret": new_secret()}
        for overlap in (60, 0):
            first = api.post(f"{own}/secret", json=newest | {"overlap_seconds": overlap}).json()
            again = api.post(f"{own}/secret", json=newest).json()
            assert again["old_secret_until"] == first["old_secret_until"]
        assert hooked.send(api).status_code == (401 if owner == "hooks" else 202)


@pytest.mark.parametrize("url", ["https://kiln.example", "http://kiln.example"])
def test_the_cookie_is_secure_under_an_https_public_url(tmp_path, url):
    with (site := Site(tmp_path, public_url=url, admin_key="key-for-tests")).serving() as (api, _):

        def is_secure(path):
            cookie = api.get(path, follow_redirects=False).headers["Set-Cookie"]
            return "Secure" in cookie.split("; ")

        assert is_secure("/login") == url.startswith("https")
        link = site.run("login-link").out.strip()
        assert link.startswith(f"{url}/login?token=")
        assert is_secure(link.removeprefix(url)) == url.startswith("https")


def test_no_link_is_made_without_the_operators_key(site):
    assert "holds no service" in site.run("login-link").err
    with site.serving():
        assert "MODELKILN_ADMIN_KEY" in site.run("login-link").err


@pytest.mark.parametrize(
    ("flags", "settings", "links"), [([], {}, 1), (["--json"], {}, 0), ([], {"admin_key": "k"}, 0)]
)
def test_a_start_logs_a_link_only_for_a_person_who_has_no_key(site, flags, settings, links):
    command = [MODELKILN, "serve", "--no-worker", "--port", "0", "--data-dir", site.data, *flags]
    with (
        (log := site.data.with_name("log")).open("w") as file,
        subprocess.Popen(command, env=environment(**settings), stderr=file) as process,
    ):
        try:
            eventually(lambda: re.search("one-time link|login-link", log.read_text()))
        finally:
            process.terminate()
    assert len(re.findall(r"/login\?token=", log.read_text())) == links
    with site.serving() as (_, worker), worker.backend.database.reading() as session:
        ends = session.scalars(select(SignIn.expires_at)).all()
    assert [end < now() + timedelta(hours=1) for end in ends] == [True] * links


def test_our_files_are_private_in_a_folder_that_is_not(tmp_path):
    (data := tmp_path / "data").mkdir()
    data.chmod(0o755)
    (model := tmp_path / "model.pt").write_text("model")
    with Service(tmp_path, "--no-worker") as service:
        worker = service.add_worker(stand_in={})
        assert service.convert(model)["status"] == "succeeded"
        worker.stop()
        modes = {path.name: path.stat().st_mode for path in data.rglob("*")}
    assert {"modelkiln.db", "modelkiln.db-wal", "blobs", "queue"} < modes.keys()
    assert [name for name, mode in modes.items() if mode & 0o077] == []
    assert data.stat().st_mode & 0o777 == 0o755
