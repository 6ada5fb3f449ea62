"""A real `modelkiln serve` on a free loopback port, for tests and benchmarks."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil

from app.settings import Settings
from app.storage.backend import Backend

ROOT = Path(__file__).parent.parent
MODELKILN = Path(sys.executable).with_name("modelkiln")
KEY = "key-for-tests"
_AT_THE_START = dict(os.environ)


def environment(**settings):
    """As in a new shell: without what the jobs in this process have set since it started."""
    ours = ("MODELKILN_", "AWS_")
    kept = {name: value for name, value in _AT_THE_START.items() if not name.startswith(ours)}
    kept["AWS_EC2_METADATA_DISABLED"] = "true"
    return kept | {f"MODELKILN_{name.upper()}": str(value) for name, value in settings.items()}


def eventually(look, seconds=120):
    """The first true value that `look` gives. The limit only keeps a fault from hanging the run."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Worker:
    """`modelkiln worker`, with the service's settings. See tests/stand_in.py for `stand_in`."""

    def __init__(self, service, *flags, data=None, stand_in=None, **settings):
        folder = Path(tempfile.mkdtemp(prefix="worker-", dir=service.data.parent))
        self.log = folder / "worker.log"
        self.data = data or (folder / "data" if service.is_production else service.data)
        program = [MODELKILN, "worker"]
        if stand_in is not None:
            program = [sys.executable, "-P", ROOT / "tests/stand_in.py", json.dumps(stand_in)]
        command = [*program, "--data-dir", self.data, "--json", *flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=environment(**service.settings | settings), stderr=log
            )

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, self.log.read_text()
            return "is ready" in self.log.read_text()

        eventually(is_ready)
        return self

    def said(self):
        """Its log so far, as records."""
        lines = self.log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def times_said(self, words):
        return sum(words in record["message"] for record in self.said())

    def model_processes(self):
        return [c for warm in psutil.Process(self.process.pid).children() for c in warm.children()]

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(60)


class Service:
    def __init__(self, folder, *flags, program=MODELKILN, cwd=None, port=0, **settings):
        folder.mkdir(exist_ok=True)
        self.data, self.log = folder / "data", folder / "serve.log"
        self._command = [program, "serve", "--port", str(port), "--data-dir", self.data, "--json"]
        self._flags, self._cwd = flags, cwd
        self.settings, self.workers = {"admin_key": KEY, **settings}, []
        self.environment = environment(**self.settings)
        self.is_production = "storage_url" in settings

    def __enter__(self):
        return self.start(*self._flags)

    def __exit__(self, *_):
        for worker in self.workers:
            worker.stop(signal.SIGKILL)
        self.stop()

    def add_worker(self, *flags, **settings):
        """On the production set, it has an empty data directory of its own."""
        self.workers.append(worker := Worker(self, *flags, **settings))
        return worker

    def backend(self, **settings):
        """The service's own servers, opened in this process."""
        return Backend(Settings(data_dir=self.data, **self.settings | settings))

    def stored(self):
        """The SHA-256 of each blob that is in the store itself."""
        if not self.is_production:
            return {file.name for file in self.data.glob("blobs/??/*")}
        with self.backend() as backend:
            store = backend.blobs.store
            at = store._at("")
            found = store._client.list_objects_v2(Bucket=at["Bucket"], Prefix=at["Key"])
        names = (item["Key"].rpartition("/")[2] for item in found.get("Contents", []))
        return {name for name in names if len(name) == 64}

    def start(self, *flags):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*self._command, *flags], env=self.environment, stderr=log, cwd=self._cwd
            )
        self.url = eventually(lambda: self._announced("url"))
        headers = {"Authorization": f"Bearer {KEY}"}
        self.api = httpx.Client(base_url=self.url, headers=headers, timeout=900, trust_env=False)
        self.api.get("/healthz").raise_for_status()
        return self

    def new_link(self):
        command = [self._command[0], "login-link", "--data-dir", self.data]
        return subprocess.check_output(command, env=self.environment, text=True).strip()

    def _announced(self, field):
        assert self.process.poll() is None, self.log.read_text()
        lines = [line for line in self.log.read_text().split("\n")[:-1] if f'"{field}"' in line]
        return lines and json.loads(lines[0])[field]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def model_processes(self):
        """The children of the warm parent."""
        worker = psutil.Process(self.process.pid).children()
        worker += [psutil.Process(w.process.pid) for w in self.workers if w.process.poll() is None]
        return [child for w in worker for warm in w.children() for child in warm.children()]

    def stop(self, how=signal.SIGTERM):
        self.api.close()
        self.process.send_signal(how)
        return self.process.wait(60)

    def submit(self, model, samples=None, headers=None, **spec):
        paths = {"model": model, "samples": samples}
        with ExitStack() as stack:
            files = {name: stack.enter_context(p.open("rb")) for name, p in paths.items() if p}
            data = {"spec": json.dumps(spec)}
            return self.api.post("/v1/jobs", files=files, data=data, headers=headers)

    def queue(self, model, **spec):
        return self.submit(model, **spec).raise_for_status().json()["id"]

    def job(self, job_id, wait=0):
        return self.api.get(f"/v1/jobs/{job_id}", params={"wait": wait}).raise_for_status().json()

    def wait(self, job_id):
        return self.job(job_id, wait=800)

    def convert(self, model, **spec):
        return self.wait(self.queue(model, **spec))

    def log_of(self, job_id, stage, **params):
        return self.api.get(f"/v1/jobs/{job_id}/stages/{stage}/log", params=params).text
