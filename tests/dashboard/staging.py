"""Stands in for the worker, to put jobs in states that no model can be held in."""

import hashlib
from contextlib import contextmanager

from sqlalchemy import insert

from app.jobs import attempts, history
from app.jobs import service as jobs
from app.storage.blobs import Staging
from app.storage.clock import now
from app.storage.tables import Job, Label, Project, new_id
from app.uploads import inspections
from app.uploads import service as uploads
from app.web.forms import Received
from modelkiln import Report, Spec
from modelkiln.contracts.events import Dumped, Logged, StageEnded, StageStarted
from modelkiln.contracts.machine import Machine
from modelkiln.contracts.report import Inspection
from workers.presence import Presence


def claim_next(backend, fitting=Job.pool == "default", identity=None):
    """With no identity, each claim is by a new kind of worker, so no job waits for a twin."""
    return attempts.claim_next(backend, "default", "stand-in", fitting, identity or new_id())


def claim_job(backend, job_id):
    """Takes that very job, as a worker takes the next."""
    return claim_next(backend, Job.id == job_id)


class StandIn:
    def __init__(self, backend):
        self.backend, self._leases = backend, {}

    def _staged(self, content):
        staging = Staging(self.backend.scratch.path)
        staging.write(content)
        return staging.finish()

    def upload(self, filename="net.pt", project="default", **found):
        with self.backend.database.writing() as session:
            session.merge(Project(name=project))
        model = Received(filename, self._staged(filename.encode()))
        upload = uploads.create(self.backend, project, model, standalone=False)
        if found:
            with self.backend.database.writing() as session:
                inspections.end(uploads.find(session, upload.id), Inspection(**found))
        return upload.id

    def queue(self, filename="net.pt", project="default", **spec):
        submission = jobs.Submission(project, self.upload(filename, project), Spec(**spec))
        return jobs.submit(self.backend, submission).id

    def start(self, job_id):
        self._leases[job_id] = claim_job(self.backend, job_id).lease
        return job_id

    def _emit(self, job_id, event):
        with self._leases[job_id].fenced() as (session, job):
            history.add_event(session, job, event)

    def begin(self, job_id, stage):
        self._emit(job_id, StageStarted(stage=stage, round=1))

    def end(self, job_id, stage):
        self._emit(job_id, StageEnded(stage=stage, round=1, status="succeeded", seconds=1.5))

    def log(self, job_id, stage, text):
        self._emit(job_id, Logged(stage=stage, round=1, text=text))

    def dump(self, job_id, stage, text, name="onnx.txt"):
        self._emit(job_id, Dumped(stage=stage, round=1, name=name, text=text))

    def hand_back(self, job_id):
        with self._leases[job_id].fenced() as (session, job):
            attempts.give_up(session, job, None)

    def finish(self, job_id, files=(), **fields):
        files = dict(files)
        artifacts = [
            {"name": name, "bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            for name, content in files.items()
        ]
        report = Report(**{"status": "succeeded", "artifacts": artifacts, **fields})
        if report.failure:
            report = report.failed(report.failure)
        staged = {name: self._staged(content) for name, content in files.items()}
        attempts.finish(self._leases[job_id], report, staged)
        return job_id

    def fill(self, rows, **labels):
        """Adds ended jobs in bulk. Each row gives the columns that matter."""
        usual = {
            "project": "default",
            "upload_id": self.upload(),
            "spec": {},
            "status": "succeeded",
            "target": "tensorrt",
            "failure_code": None,
            "request_digest": "",
            "report": Report(status="succeeded").model_dump(mode="json"),
            "started_at": now(),
            "ended_at": now(),
        }
        first = new_id()[:14]
        rows = [usual | {"id": f"{first}{index:010x}"} | row for index, row in enumerate(rows)]
        with self.backend.database.writing() as session:
            session.execute(insert(Job), rows)
            for key, value in labels.items():
                label = {"project": "default", "key": key, "value": value}
                session.execute(insert(Label), [label | {"job_id": row["id"]} for row in rows])


@contextmanager
def standing_in(service):
    with service.backend(lease_seconds=3600) as backend:
        yield StandIn(backend)


def checkpoint(worker, name, works, size=1, project="default", **spec):
    """An ended job whose figures grow with `size`. One that fails has one more operator."""
    job, fields = (
        worker.start(worker.queue(f"{name}.pt", project, name=name, **spec)),
        full_failure(),
    )
    if not works:
        model = fields["model"] | {"operators": fields["model"]["operators"] | {"aten::nonzero": 1}}
        return worker.finish(job, **fields | {"model": model})
    trial = {"label": "noise", "shapes": {}, "max_error": size / 1e6, "tolerance_used": 0.1}
    timing = {"label": "usual", "shapes": {}, "runs": 9, "runs_per_second": 1}
    timing |= dict.fromkeys(("p50_ms", "p90_ms", "p99_ms"), 1.5 * size)
    profiles = [{"scratch_bytes": 0, "timings": [timing]}]
    return worker.finish(
        job,
        {"model.onnx": b"a graph", "model.engine": bytes(100 * size), "checks.npz": b"checks"},
        model=fields["model"],
        outputs=fields["outputs"],
        checks=[{"stage": "verify", "runner": "onnxruntime", "tolerance": None, "trials": [trial]}],
        lowering={"precision": "fp16", "float32_bytes": 1, "kept_layers": size},
        measurements={"gpu": "NVIDIA L4", "gpu_bytes": 1, "profiles": profiles},
    )


def join(backend, pool, **machine):
    """A worker's row, with no process behind it."""
    fields = {
        "architecture": "aarch64",
        "targets": ["onnx", "tensorrt"],
        "confined": True,
    } | machine
    (presence := Presence(backend, pool, Machine(**fields))).renew()
    return presence


def full_failure(text=""):
    """A report's fields with each optional part there, and `text` in each that a user decides."""
    place = {
        "file": f"models/detector.py{text}",
        "line": 41,
        "module": f"head.filter{text}",
        "source": f"return boxes[scores > 0.7]{text}",
        "span": (7, 26),
        "node": f"node_nonzero{text}",
        "calls": [
            {"file": "models/detector.py", "line": 78, "source": f"return self.head(x){text}"},
            {"file": "models/detector.py", "line": 41, "source": "return boxes[scores > 0.7]"},
            {"file": f"torch/functional.py{text}", "line": 9, "library": True},
        ],
    }
    first = {
        "code": "data-dependent-shape",
        "stage": "build",
        "op": f"aten::index{text}",
        "cause": f"The number of rows depends on the data, and this TensorRT needs a bound.{text}",
        "hints": [
            f"Use `topk`:{text}\n    best = scores.topk(100)\n\n    use(best){text}",
            'Set "target": "onnx" if the ONNX file is all that you need.',
        ],
    }
    second = {
        "code": "tensorrt-unsupported",
        "stage": "build",
        "op": "torchvision::roi_align",
        "cause": f"This TensorRT has no RoiAlign.{text}",
        "hints": [f"Use grid_sample.{text}"],
        "limit_of": "installed-tensorrt",
        "locations": [
            {"file": "code/pool.py", "line": 7, "source": "_0 = roi_align(x)", "archived": True},
            {"node": f"RoiAlign_3{text}"},
        ],
    }
    divergence = {
        "shapes": {f"image{text}": [1, 3, 65, 64]},
        "output": f"boxes{text}",
        "max_error": 0.25,
        "node": f"Resize_2{text}",
        "op": "Resize",
        "difference": f"Its last row differs.{text}",
    }
    return {
        "failure": first
        | {
            "location": place,
            "detail": f"UNSUPPORTED_NODE: NonZero{text}",
            "divergence": divergence,
            "reproducer": "reproducer.zip",
        },
        "blockers": [first | {"locations": [place], "limit_of": "unknown"}, second],
        "reproducer": {"nodes": 2, "real_weights": True, "exhaustive": False},
        "repairs": [{"code": "wide-topk", "summary": f"Split a topk.{text}", "location": place}],
        "warnings": [{"code": "weak-check", "summary": f"An output is constant.{text}"}],
        "attempts": [
            {"round": 1, "route": "lifter", "optimized": True, "lost": f"It differed.{text}"},
            {"round": 2, "route": "lifter", "optimized": False},
        ],
        "model": {
            "kind": "torchscript",
            "signature": [{"name": f"image{text}", "type": "Tensor"}],
            "returns": f"Tensor{text}",
            "parameters": 1234567,
            "operators": {f"aten::conv2d{text}": 12},
        },
        "inputs": [{"name": f"image{text}", "shape": [1, 3, 64, 64]}],
        "outputs": [{"name": f"boxes{text}", "dtype": "float32", "shape": [5, 4]}],
        "files": {"model.onnx": b"a graph", "reproducer.zip": b"a reproducer"},
    }
