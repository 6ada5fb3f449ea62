"""Records what a release stores, for every later release to open.

    python -m tests.released.record PATH/TO/THAT/RELEASES/bin/modelkiln NAME

It writes NAME-sqlite.tar.xz and NAME-postgresql.tar.xz beside this file. Each holds a data
directory, a backup, what the API served, and for PostgreSQL a dump of the database.
"""

import json
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

import torch

from tests.app.hook import Hook
from tests.running import Service, eventually
from tests.servers import Postgres, program
from tests.serving import Server, new_secret, reply, signed

HERE = Path(__file__).parent
RECEIVER = ("127.71.54.5", 9471)
"""Stored URLs name it, so it is fixed, at a loopback address that nothing else is likely to use."""
SETTINGS = {"allowed_hosts": RECEIVER[0], "public_url": "http://kiln.test"}
X = {"name": "x", "shape": [2, 4]}
# An overlap and a pause are times, which must not run out while the recording is in use.
_AGELESS = [
    "UPDATE hooks SET old_secret_until = '2999-01-01 00:00:00' WHERE old_secret IS NOT NULL",
    "UPDATE subscriptions SET old_secret_until = '2999-01-01 00:00:00'",
    "UPDATE sign_ins SET expires_at = '2999-01-01 00:00:00'",
    "UPDATE workers SET host = 'desk'",
]


def lasting(api):
    """What the API shows of its rows, by path. None of it changes while no worker runs."""
    paths = ["/v1/jobs", "/v1/keys", "/v1/audit", "/v1/hooks", "/v1/subscriptions"]
    paths += ["/v1/deliveries", "/v1/callbacks"]
    shown = {path: api.get(path).raise_for_status().json() for path in paths}
    for job in shown["/v1/jobs"]["items"]:
        del job["waiting"]
        own = f"/v1/jobs/{job['id']}"
        shown[own] = {"report": api.get(own).json()["report"]}
        if report := shown[own]["report"]:
            shown[f"{own}/events"] = api.get(f"{own}/events").raise_for_status().text
            for artifact in report["artifacts"]:
                path = f"{own}/artifacts/{artifact['name']}"
                shown[path] = api.get(path).raise_for_status().content.hex()
            for stage in report["stages"]:
                at = f"{own}/stages/{stage['name']}"
                for path in (f"{at}/log", *(f"{at}/dumps/{name}" for name in stage["dumps"])):
                    shown[path] = api.get(path).raise_for_status().text
    for delivery in shown["/v1/deliveries"]["items"]:
        path = f"/v1/deliveries/{delivery['id']}"
        shown[path] = api.get(path).raise_for_status().json()
    return shown


@cache
def _model():
    """Made from text, so that it names no file."""
    module = torch.jit.script(torch.nn.Module())
    module.define("def forward(self, x):\n    return (x * 2 + 1).relu()\n")
    return module.save_to_buffer()


def _finished_work(service, server, model):
    secrets = {name: new_secret() for name in ("subscription", "old subscription", "callback")}
    secrets["token"] = "token-of-the-sender"
    wanted = {"url": server.on("/all?k=in-a-query", reply()), "secret": secrets["old subscription"]}
    made = service.api.post("/v1/subscriptions", json=wanted).raise_for_status().json()
    rotation = {"secret": secrets["subscription"]}
    service.api.post(f"/v1/subscriptions/{made['id']}/secret", json=rotation).raise_for_status()
    callback = {"url": server.on("/one", reply()), "secret": secrets["callback"]}
    spec = {"target": "onnx", "inputs": [X], "callback": callback}
    hook = Hook(service, spec=spec, endpoint=server.url, token=secrets["token"], name="nightly")
    hook.url = f"{hook.own}/deliveries"
    secrets["old hook"], hook.secret = hook.secret, new_secret()
    secrets["hook"] = hook.secret
    service.api.post(f"{hook.own}/secret", json={"secret": hook.secret}).raise_for_status()
    url = server.on("/net.pt?signature=in-a-query", reply(200, model.read_bytes()))
    jobs = [
        service.convert(model, **spec, labels={"team": "vision"}),
        service.convert(model, target="onnx", inputs=[X, X | {"name": "y"}]),
        *hook.jobs(hook.send({"url": url, "name": "epoch 1"})),
    ]
    assert [job["status"] for job in jobs] == ["succeeded", "failed", "succeeded"]
    eventually(lambda: not any(c["due_at"] for c in lasting(service.api)["/v1/callbacks"]["items"]))
    return secrets, spec, hook, url


def _waiting_work(service, model, spec, hook, url):
    keys = {
        role: service.api.post("/v1/keys", json={"project": "team", "role": role}).json()
        for role in ("submit", "read")
    }
    service.api.delete(f"/v1/keys/{keys['read']['id']}").raise_for_status()
    theirs = {"Authorization": f"Bearer {keys['submit']['key']}"}
    delivery = service.api.post(hook.url, **signed(hook.secret, {"url": url, "name": "epoch 2"}))
    queued = {
        "operator": service.queue(model, **spec, cache=False),
        "key": service.queue(model, headers=theirs, target="onnx", inputs=[X]),
        "hook": delivery.json()["jobs"][0],
    }
    service.api.post(f"/v1/jobs/{service.queue(model, **spec)}/cancel").raise_for_status()
    return {"key": keys["submit"]["key"], "revoked key": keys["read"]["key"], "queued": queued}


def _record(modelkiln, folder, postgres):
    urls = {"database_url": postgres.fresh()} if postgres else {}
    service = Service(folder, program=modelkiln, **SETTINGS, **urls)
    (model := folder / "net.pt").write_bytes(_model())
    with Server(address=RECEIVER) as server, service:
        secrets, spec, hook, url = _finished_work(service, server, model)
        service.stop()
        service.start("--no-worker")
        facts = _waiting_work(service, model, spec, hook, url)
        for statement in _AGELESS:
            if postgres:
                postgres.run(statement, urls["database_url"])
            else:
                with closing(sqlite3.connect(service.data / "modelkiln.db")) as file, file:
                    file.execute(statement)
        facts |= {"secrets": secrets, "hook": hook.url, "url": url, "shown": lasting(service.api)}
        backup = [modelkiln, "backup", folder / "backup", "--data-dir", service.data]
        subprocess.run(backup, env=service.environment, check=True)
    (folder / "facts.json").write_text(json.dumps(facts))
    if postgres:
        flags = ["--no-owner", "--no-privileges", "--inserts", "--file", folder / "dump.sql"]
        subprocess.run([program("pg_dump"), *flags, urls["database_url"]], check=True)
    service.log.unlink()
    for message in service.data.glob("queue/*.msg"):
        message.write_text(message.read_text().replace(f"@{socket.gethostname()}", "@desk"))


def main(modelkiln, name):
    with Postgres() as postgres:
        for kind, server in (("sqlite", None), ("postgresql", postgres)):
            with tempfile.TemporaryDirectory() as folder:
                _record(modelkiln, Path(folder), server)
                with tarfile.open(HERE / f"{name}-{kind}.tar.xz", "w:xz") as archive:
                    for path in sorted(Path(folder).iterdir()):
                        archive.add(path, path.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
