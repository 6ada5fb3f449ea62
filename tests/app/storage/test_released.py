"""What each release stored opens whole. tests/released/record.py makes the recordings."""

import json
import subprocess
import tarfile

import pytest

from app.jobs import service as jobs
from tests.app.sites import Site
from tests.released.record import HERE, RECEIVER, SETTINGS, lasting
from tests.running import Service
from tests.serving import Server, reply, signed

RECORDINGS = sorted(file.name.removesuffix(".tar.xz") for file in HERE.glob("*.tar.xz"))


@pytest.fixture(params=RECORDINGS)
def recorded(request, tmp_path):
    with tarfile.open(HERE / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    return json.loads((tmp_path / "facts.json").read_text())


@pytest.fixture
def database(recorded, tmp_path, request):
    """The settings of an empty database of the recording's kind."""
    if not (tmp_path / "dump.sql").exists():
        return {}
    return {"database_url": request.getfixturevalue("servers").database.fresh()}


def assert_holds(new, old, at=""):
    """A later release may add fields."""
    if isinstance(old, dict):
        for name, value in old.items():
            assert_holds(new[name], value, f"{at} {name}")
    elif isinstance(old, list):
        assert len(new) == len(old), at
        for index, (ours, theirs) in enumerate(zip(new, old, strict=True)):
            assert_holds(ours, theirs, f"{at} {index}")
    else:
        assert new == old, at


def assert_whole(site, recorded):
    with site.serving() as (api, _):
        assert_holds(lasting(api), recorded["shown"])
        for name, status in (("key", 200), ("revoked key", 401)):
            theirs = {"Authorization": f"Bearer {recorded[name]}"}
            assert api.get("/v1/jobs", headers=theirs).status_code == status
        for name in ("hook", "old hook"):
            event = signed(recorded["secrets"][name], {"type": "run.finished"})
            assert api.post(recorded["hook"], **event).json()["status"] == "ignored"
        wrong = signed(recorded["secrets"]["callback"], {"type": "run.finished"})
        assert api.post(recorded["hook"], **wrong).status_code == 401
    stored = site.database_bytes()
    for secret in (*recorded["secrets"].values(), "in-a-query"):
        assert secret.encode() not in stored


def assert_the_queue_is_worked_off(folder, recorded, database):
    secrets, model = recorded["secrets"], "a model"
    with Server(address=RECEIVER) as server:
        server.on("/net.pt?signature=in-a-query", reply(200, model))
        for target in ("/one", "/all?k=in-a-query"):
            server.on(target, reply())
        with Service(folder, "--no-worker", **SETTINGS, **database) as service:
            service.add_worker(stand_in={})
            for job in recorded["queued"].values():
                assert service.wait(job)["status"] == "succeeded"
            own, everyones = server.requests("/one", 3), server.requests("/all", 3)
    [download] = server.requests("/net.pt")
    assert download.headers["Authorization"] == f"Bearer {secrets['token']}"
    told = {seen.verified(secrets["callback"])["data"]["id"] for seen in own}
    assert {recorded["queued"]["operator"], recorded["queued"]["hook"]} < told
    for name in ("subscription", "old subscription"):
        assert {seen.verified(secrets[name])["data"]["id"] for seen in everyones} == told


def test_the_data_directory_opens_whole_and_its_work_goes_on(recorded, database, tmp_path, need):
    if database:
        load = ["--quiet", "--set", "ON_ERROR_STOP=1", "--file", tmp_path / "dump.sql"]
        subprocess.run([need("psql"), *load, database["database_url"]], check=True)
    site = Site(tmp_path / "data", **SETTINGS, **database)
    assert_whole(site, recorded)
    assert_the_queue_is_worked_off(tmp_path, recorded, database)


def test_the_backup_is_restored_whole(recorded, database, tmp_path):
    site = Site(tmp_path / "new", **SETTINGS, **database)
    done = site.run("restore", tmp_path / "backup")
    assert done.status == 0, done.err
    assert_whole(site, recorded)


@pytest.mark.parametrize("recorded", ["7154ab5-sqlite"], indirect=True)
def test_an_upgrade_knows_the_operators_jobs_and_closes_the_files(recorded, tmp_path):
    with Site(data := tmp_path / "data").serving() as (_, worker):
        theirs = {name: jobs.get(worker.backend, id) for name, id in recorded["queued"].items()}
        assert [name for name, job in theirs.items() if job.by_operator] == ["operator"]
        private = [*data.glob("modelkiln.db*"), *data.glob("blobs/??")]
        assert [path.stat().st_mode & 0o077 for path in private] == [0] * 5


@pytest.mark.parametrize("recorded", ["7154ab5-sqlite"], indirect=True)
def test_an_upgrade_puts_the_new_key_in_no_other_store(recorded, tmp_path):
    (other := tmp_path / "other").mkdir()
    done = Site(tmp_path / "data", storage_url=other.as_uri()).run("migrate")
    assert (done.status, list(other.iterdir())) == (2, [])
    assert "does not have this database's files" in done.err
    assert_whole(Site(tmp_path / "data", **SETTINGS), recorded)
