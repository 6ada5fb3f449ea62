"""The operator's commands and the API, in this process."""

import gc
import hashlib
import io
import os
import re
import subprocess
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest.mock import patch

from fastapi.testclient import TestClient

from app.api import create_app
from app.cli import main
from app.settings import Settings
from app.storage.backend import Backend
from tests.dashboard.staging import StandIn
from tests.running import KEY, environment
from tests.servers import PASSWORD, program

STAGES = ("inspect", "export", "optimize", "verify", "build", "validate")


_shared = {}

gc.freeze()  # each new engine would otherwise have the collector walk through all of torch


def _api_of(backend):
    """Making the routes takes most of a second, so every service borrows those of the first."""
    if not _shared:
        _shared["app"] = create_app(backend, KEY)
    with patch("app.api.FastAPI.include_router"), patch("app.api.add_schemas"):
        state = create_app(backend, KEY).state

    async def answer(scope, receive, send):
        _shared["app"].state = state
        await _shared["app"](scope, receive, send)

    return answer


@dataclass
class Done:
    status: int
    out: str
    err: str


class Site:
    """The settings of one service, which need not be running."""

    def __init__(self, data_dir, **settings):
        self.data, self.settings = data_dir, {"data_dir": data_dir} | settings

    def run(self, *arguments, **settings):
        with (
            patch.dict(os.environ, environment(**self.settings | settings), clear=True),
            redirect_stdout(io.StringIO()) as out,
            redirect_stderr(io.StringIO()) as err,
        ):
            done = Done(main(list(map(str, arguments))), out.getvalue(), err.getvalue())
        assert PASSWORD not in done.out + done.err
        return done

    def database_bytes(self):
        """What someone gets who has the database's files, or a dump of it."""
        if "database_url" not in self.settings:
            return b"".join(file.read_bytes() for file in self.data.glob("modelkiln.db*"))
        dump = subprocess.check_output([program("pg_dump"), self.settings["database_url"]])
        binary = re.findall(rb"\\x([0-9a-f]+)", dump)
        return dump + b"".join(bytes.fromhex(found.decode()) for found in binary)

    @contextmanager
    def serving(self):
        """Gives a client of its API, and a stand-in for its worker."""
        with Backend(Settings(**self.settings)) as backend:
            backend.announce("http://127.0.0.1:8000")
            headers = {"Authorization": f"Bearer {KEY}"}
            yield TestClient(_api_of(backend), headers=headers), StandIn(backend)


def database_only(urls):
    """For tests that are not about the store: each client of S3 takes a while to make."""
    return {name: url for name, url in urls().items() if name == "database_url"}


def staged_job(worker, name, **fields):
    job = worker.start(worker.queue(f"{name}.pt", labels={"model": name}))
    worker.begin(job, "export")
    worker.log(job, "export", f"exporting {name} \0 ☃\n")
    worker.dump(job, "export", f"the graph of {name}")
    worker.end(job, "export")
    return worker.finish(job, **{"files": {"model.onnx": name.encode()}} | fields)


def served(api, *ids):
    """All that the API gives of these jobs, or else of every job that has ended."""

    def get(path, **params):
        return api.get(f"/v1/jobs{path}", params=params).raise_for_status()

    def all_of(job_id):
        job = get(f"/{job_id}").json()
        found = {"job": job, "events": get(f"/{job_id}/events").text}
        for artifact in job["report"]["artifacts"]:
            content = get(f"/{job_id}/artifacts/{artifact['name']}").content
            assert hashlib.sha256(content).hexdigest() == artifact["sha256"]
            found[artifact["name"]] = content
        for attempt in range(1, job["attempt"] + 1):
            for stage in (stage for stage in STAGES if f'"{stage}"' in found["events"]):
                at = f"/{job_id}/stages/{stage}"
                found[attempt, stage] = get(f"{at}/log", attempt=attempt).text
                for dump in get(f"{at}/dumps", attempt=attempt).json():
                    which = {"attempt": attempt, "round": dump["round"]}
                    text = get(f"{at}/dumps/{dump['name']}", **which).text
                    found[attempt, stage, dump["round"], dump["name"]] = text
        return found

    ids = ids or [job["id"] for job in get("").json()["items"] if job["ended_at"]]
    return {job_id: all_of(job_id) for job_id in ids}
